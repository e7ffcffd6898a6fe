//! kubeadm's configuration files.

use std::fs;

use serde_json::{Value, json};

use super::images::{ETCD_TAG, KUBERNETES_VERSION};
use crate::{VIP, tool};

/// The port on which haproxy serves the API, on every master.
pub(super) const API_PORT: u16 = 8443;
const API_VERSION: &str = "kubeadm.k8s.io/v1beta4";
const TOKEN: &str = "labtok.0123456789abcdef";
const CERTIFICATE_KEY: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";

/// For `kubeadm init` and its phases. `etcd` is added to `etcd.local`.
pub(super) fn init(address: &str, etcd: &Value) -> String {
    let init = json!({
        "apiVersion": API_VERSION,
        "kind": "InitConfiguration",
        "bootstrapTokens": [{"token": TOKEN}],
        "certificateKey": CERTIFICATE_KEY,
        "localAPIEndpoint": {"advertiseAddress": address},
        "nodeRegistration": registration(),
        "timeouts": timeouts(),
    });
    format!("---\n{init}\n---\n{}\n---\n{}\n", cluster(etcd), kubelet())
}

pub(super) fn join(address: &str) -> String {
    let join = json!({
        "apiVersion": API_VERSION,
        "kind": "JoinConfiguration",
        "controlPlane": {
            "certificateKey": CERTIFICATE_KEY,
            "localAPIEndpoint": {"advertiseAddress": address},
        },
        "discovery": {"bootstrapToken": {
            "apiServerEndpoint": format!("{VIP}:{API_PORT}"),
            "token": TOKEN,
            "unsafeSkipCAVerification": true,
        }},
        "nodeRegistration": registration(),
        "timeouts": timeouts(),
    });
    format!("---\n{join}\n")
}

fn registration() -> Value {
    json!({"criSocket": "unix:///run/containerd/containerd.sock", "imagePullPolicy": "Never"})
}

/// Longer than kubeadm's own, since tests share the machine.
fn timeouts() -> Value {
    json!({"etcdAPICall": "6m", "kubernetesAPICall": "4m", "controlPlaneComponentHealthCheck": "8m"})
}

fn cluster(etcd: &Value) -> Value {
    let kubeadm = fs::canonicalize(tool("kubeadm")).unwrap();
    let programs = json!({"extraVolumes": [{
        "name": "programs",
        "hostPath": kubeadm.parent(),
        "mountPath": "/usr/local/bin",
        "readOnly": true,
    }]});
    let mut local = etcd.clone();
    local["imageRepository"] = "localhost".into();
    local["imageTag"] = ETCD_TAG.into();
    json!({
        "apiVersion": API_VERSION,
        "kind": "ClusterConfiguration",
        // Without a version, kubeadm would ask the internet for one.
        "kubernetesVersion": KUBERNETES_VERSION,
        "controlPlaneEndpoint": format!("{VIP}:{API_PORT}"),
        "imageRepository": "localhost",
        "apiServer": programs,
        "controllerManager": programs,
        "scheduler": programs,
        "etcd": {"local": local},
        "dns": {"disabled": true},
        "proxy": {"disabled": true},
    })
}

/// A kubelet that leaves the machine's own settings alone.
fn kubelet() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "protectKernelDefaults": true,
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        // kubeadm drops an empty list.
        "enforceNodeAllocatable": ["none"],
        "failSwapOn": false,
        "failCgroupV1": false,
        "makeIPTablesUtilChains": false,
        "oomScoreAdj": 0,
        "maxOpenFiles": 20000,
        "resolvConf": "",
    })
}
