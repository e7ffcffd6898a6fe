//! The released image and manifests, run by a real kubelet on a node with no systemd.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::kubeadm::{ETCD_MANIFEST, Masters, PKI};
use crate::node::{ADMIN, CONFIG, MANIFEST, Node, ctr};
use crate::release::{assert_fails, repository, text};
use lab::{Run, Signal, VIP, eventually, eventually_some, tool};

const PEER_EXPIRY: &str =
    r#"sourcepin_certificate_expiry_timestamp_seconds{file="/etc/kubernetes/pki/etcd/peer.crt"}"#;
const NET_ADMIN: &str = "0000000000001000";
const NO_CAPABILITY: &str = "0000000000000000";

#[test]
fn one_command_protects_the_vip_holder_and_another_leaves_nothing() {
    lab::run(|lab| {
        let masters = Masters::running(lab);
        let node = &masters.node;
        let etcd = || node.container("etcd").map(|status| status["containerID"].clone());
        let etcd_before = eventually_some("kubelet reports etcd", etcd);
        let before = node.state();

        node.install("").run();
        assert_eq!(text(MANIFEST), text(repository("packaging/sourcepin.yaml")));
        masters.assert_protected();
        assert_confined(node, NET_ADMIN);
        let (container, installed) = (node.wait_ready("sourcepin"), node.state());

        assert!(node.install("").run().ends_with("nothing had to change\n"));
        assert_eq!(node.state(), installed);

        let listener =
            "listeners: [{name: client, listen: '127.0.0.1:12379', upstream: '127.0.0.1:2379'}]\n";
        let edited = text(CONFIG) + listener;
        fs::rename(lab::write("/etc/sourcepin/draft", &edited), CONFIG).unwrap();
        node.host.wait_listening(12379);

        let expiry = node.metric(PEER_EXPIRY).unwrap();
        masters.kubeadm("certs renew etcd-peer");
        node.sourcepin("refresh").run();
        eventually("the renewal is seen", || node.metric(PEER_EXPIRY) > Some(expiry));

        node.sourcepin("install").run();
        assert_eq!(text(CONFIG), edited);
        assert_eq!(node.wait_ready("sourcepin"), container, "the pod was restarted");

        // Stopped first, so that the redial surely falls in a time with no sourcepin.
        let rejections = masters.rejections();
        ctr(&format!("tasks kill --signal STOP {container}")).run();
        masters.assert_protected();
        ctr(&format!("tasks kill --signal KILL {container}")).run();
        masters.redial();
        eventually("kubelet restarts it", || node.wait_ready("sourcepin") != container);
        masters.wait_accepted();
        assert_eq!(masters.rejections(), rejections);

        assert!(node.sourcepin("uninstall").run().contains("--purge"));
        assert_eq!(text(CONFIG), edited);
        node.sourcepin("uninstall --purge").run();
        let unrenewed = |state: String| {
            state.lines().filter(|line| !line.contains("/peer.")).collect::<Vec<_>>().join("\n")
        };
        assert_eq!(unrenewed(node.state()), unrenewed(before));
        assert!(node.host.connect(ADMIN).is_err());
        assert_eq!(etcd(), Some(etcd_before), "etcd was restarted");
        masters.redial();
        masters.wait_rejected();
    });
}

#[test]
fn the_tunnel_needs_no_capability_and_stays_while_etcd_uses_it() {
    lab::run(|lab| {
        let masters = Masters::running(lab);
        let node = &masters.node;
        let rules = node.host.ip("rule");
        assert!(node.install("--mode tunnel").run().contains("etcd does not use the tunnel yet"));
        assert_eq!(text(MANIFEST), text(repository("packaging/sourcepin-tunnel.yaml")));
        assert_confined(node, NO_CAPABILITY);
        masters.wait_rejected();

        masters.write_etcd_manifest(None, Some(&repository("packaging/kubeadm/patches")));
        let patched = text(ETCD_MANIFEST);
        let settings: Value =
            serde_yaml::from_str(&text(repository("packaging/kubeadm/extra-envs.yaml"))).unwrap();
        masters.write_etcd_manifest(Some(&settings["etcd"]["local"]["extraEnvs"]), None);
        assert_eq!(text(ETCD_MANIFEST), patched, "the patch and extraEnvs disagree");
        masters.assert_protected();
        assert_eq!(node.host.ip("rule"), rules);

        let before = node.state();
        assert_fails(node.sourcepin("uninstall"), "through the tunnel");
        assert_eq!(node.state(), before);

        // A manifest that kubelet has not acted on yet.
        node.signal_kubelet(Signal::SIGSTOP);
        masters.write_etcd_manifest(None, None);
        assert_fails(node.sourcepin("uninstall"), "the running etcd still");
        assert!(Path::new(MANIFEST).exists());
    });
}

#[test]
fn an_install_or_upgrade_whose_pod_fails_is_rolled_back() {
    lab::run(|lab| {
        let masters = Masters::bare(lab);
        let node = &masters.node;
        masters.write_certificates();
        node.start_kubelet();
        let name = "localhost/sourcepin:broken";
        let archive = node.pack(name, &[format!("/sourcepin={}", tool("busybox").display())]);
        let install_broken = |more: &str| {
            let mut command = node.sourcepin(&format!("install --vip {VIP} --image {name} {more}"));
            command.arg("--image-archive").arg(&archive);
            command
        };
        let before = node.state();
        assert_fails(install_broken("--timeout 2s"), "the node is as it was");
        assert_eq!(node.state(), before);

        node.install(&format!("--vip {VIP}/22")).run();
        let before = node.state();
        let mut upgrade = install_broken("").background("the upgrade");
        eventually("kubelet stops the old pod", || node.host.connect(ADMIN).is_err());
        upgrade.signal(Signal::SIGINT);
        upgrade.wait_output("rolling back");
        eventually("the old pod is back", || node.host.connect(ADMIN).is_ok());
        assert_eq!(upgrade.wait_exit().code(), Some(1));
        assert!(upgrade.stderr().contains("the node is as it was"), "{}", upgrade.stderr());
        assert_eq!(node.state(), before);
    });
}

#[test]
fn an_upgrade_brings_the_mounts_and_the_probes_that_the_config_now_needs() {
    lab::run(|lab| {
        let masters = Masters::bare(lab);
        let node = &masters.node;
        masters.write_certificates();
        node.start_kubelet();
        node.install(&format!("--vip {VIP}")).run();
        let (container, rules) = (node.wait_ready("sourcepin"), node.host.ip("rule"));

        let elsewhere = lab::write("/var/lib/elsewhere/peer.crt", text(format!("{PKI}/peer.crt")));
        let certificate = format!("etcd:\n  peer_cert: {}\n", elsewhere.display());
        let config = text(CONFIG).replace("etcd:\n", &certificate);
        lab::write(CONFIG, config.replace("admin:\n", "admin: {listen: '127.0.0.1:2392'}\n"));
        let mut upgrade = node.sourcepin("install").background("the upgrade");
        eventually("the upgrade ends", || {
            assert_eq!(node.host.ip("rule"), rules, "the route did not outlast the pod");
            !upgrade.is_running()
        });
        assert!(upgrade.wait_exit().success());
        let metrics = node.host.get("127.0.0.1:2392", "/metrics").unwrap();
        assert!(metrics.body.contains("/var/lib/elsewhere/peer.crt"));
        eventually("the new probe passes", || node.wait_ready("sourcepin") != container);
    });
}

/// From inside the container: certificates but no key, no writing, and these capabilities alone.
#[track_caller]
fn assert_confined(node: &Node, capabilities: &str) {
    let script = format!(
        "cat /proc/1/status /proc/mounts; for file in {PKI}/ca.key {PKI}/peer.key {PKI}/peer.crt {ETCD_MANIFEST}; do
             cat $file >/dev/null 2>&1 && echo readable $file || echo hidden $file
         done"
    );
    let view = node.in_pod(&script);
    let expected = [
        format!("hidden {PKI}/ca.key"),
        format!("hidden {PKI}/peer.key"),
        format!("readable {PKI}/peer.crt"),
        format!("readable {ETCD_MANIFEST}"),
        format!("CapBnd:\t{capabilities}"),
        "Uid:\t65532\t65532".to_owned(),
        "NoNewPrivs:\t1".to_owned(),
        "Seccomp:\t2".to_owned(),
        " / overlay ro,".to_owned(),
    ];
    for line in expected {
        assert!(view.contains(&line), "no {line:?} in:\n{view}");
    }
}
