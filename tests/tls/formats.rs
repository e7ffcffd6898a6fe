//! Keys and certificates as the usual tools make them.

use std::fs;

use rustls::version::{TLS12, TLS13};
use serde_json::{Value, json};

use crate::rig::{API_SERVER, DIRECT, FIRST, Rig, SECOND, TERMINATED};
use lab::{Ca, Cert, CertSpec, KeyType, Run, Sourcepin, TlsClient, Version};

/// Runs openssl in the node's `pki` directory.
pub fn openssl(rig: &Rig, arguments: &str) {
    rig.node
        .tool("openssl")
        .current_dir(rig.node.path("pki"))
        .args(arguments.split_whitespace())
        .run();
}

/// Has openssl make `openssl-ca.crt`, and adds it to the bundle that etcd and sourcepin trust.
pub fn trust_an_openssl_ca(rig: &Rig) {
    openssl(
        rig,
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=openssl-ca -keyout openssl-ca.key -out openssl-ca.crt",
    );
    let read = |name: &str| fs::read_to_string(rig.node.path("pki").join(name)).unwrap();
    rig.node.write("pki/ca.crt", read("ca.crt") + &read("openssl-ca.crt"));
}

/// Signs `STEM.key` with `openssl x509 -req`. With no extensions, OpenSSL 3.0 makes a version 1 certificate.
pub fn openssl_sign(rig: &Rig, stem: &str, cn: &str, extensions: &str) -> Cert {
    openssl(rig, &format!("req -new -key {stem}.key -subj /CN={cn} -out {stem}.csr"));
    rig.node.write("pki/extensions", extensions);
    let extfile = if extensions.is_empty() { "" } else { "-extfile extensions" };
    let signer = "-CA openssl-ca.crt -CAkey openssl-ca.key -CAcreateserial";
    // `-text` puts prose before the PEM block, as `openssl ca` does.
    openssl(rig, &format!("x509 -req -in {stem}.csr {signer} {extfile} -text -out {stem}.crt"));
    let stem = rig.node.path("pki").join(stem);
    Cert { cert: stem.with_extension("crt"), key: stem.with_extension("key"), serial: 0.into() }
}

/// The client presents the certificate that sourcepin presents upstream, so each format is tried in all three roles.
fn assert_serves(rig: &Rig, case: &str) {
    let _shim = rig.terminate();
    for version in [&TLS12, &TLS13] {
        let tls = TlsClient::with_versions(&rig.etcd.ca, Some(&rig.etcd.client), &[version]);
        for to in [DIRECT, TERMINATED] {
            rig.open(&tls, to).unwrap_or_else(|error| panic!("{case}, {version:?}, {to}: {error}"));
        }
    }
    rig.etcd.etcdctl_from(&rig.client, &format!("https://{TERMINATED}"), "put from go").run();
}

#[test]
fn keys_and_certificates_from_openssl_work() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        trust_an_openssl_ca(&rig);
        rig.etcd.start_alone();
        for (generate, label, client_extensions) in [
            ("genrsa -traditional", "BEGIN RSA PRIVATE KEY", "extendedKeyUsage=clientAuth"),
            ("genpkey -algorithm RSA", "BEGIN PRIVATE KEY", ""),
            ("ecparam -genkey -name prime256v1", "BEGIN EC PARAMETERS", "basicConstraints=CA:TRUE"),
            ("ecparam -genkey -noout -name secp384r1", "BEGIN EC PRIVATE KEY", ""),
            (
                "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-521",
                "BEGIN PRIVATE KEY",
                "keyUsage=digitalSignature",
            ),
        ] {
            for stem in ["nic2", "client"] {
                openssl(&rig, &format!("{generate} -out {stem}.key"));
            }
            assert!(fs::read_to_string(&rig.serving.key).unwrap().contains(label), "{generate}");
            openssl_sign(&rig, "nic2", "node", &format!("subjectAltName=IP:{SECOND}"));
            openssl_sign(&rig, "client", API_SERVER, client_extensions);
            assert_serves(&rig, generate);
        }
    });
}

#[test]
fn keys_and_certificates_from_cfssl_work() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        let generate = |stem: &str, cn: &str, hosts: &[&str], signer: &[&str]| {
            let request = json!({"CN": cn, "hosts": hosts, "key": {"algo": "ecdsa", "size": 256}});
            let mut cfssl = rig.node.tool("cfssl");
            cfssl.current_dir(rig.node.path("pki")).arg("gencert").args(signer);
            let made = cfssl.arg(rig.node.write("request.json", request.to_string())).run();
            let made: Value = serde_json::from_str(&made).unwrap();
            for (field, extension) in [("cert", "crt"), ("key", "key")] {
                rig.node.write(&format!("pki/{stem}.{extension}"), made[field].as_str().unwrap());
            }
        };
        generate("ca", "cfssl-ca", &[], &["-initca"]);
        let signer = ["-ca=ca.crt", "-ca-key=ca.key"];
        generate("server", "node", &[FIRST, "127.0.0.1"], &signer);
        generate("nic2", "node", &[SECOND], &signer);
        // The usual recipe for a client gives it one empty host.
        generate("client", API_SERVER, &[""], &signer);
        rig.etcd.start_alone();
        assert_serves(&rig, "cfssl");
    });
}

#[test]
fn keys_and_certificates_from_kubeadm_work() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        let made = rig.node.path("kubeadm");
        let config = format!(
            "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nlocalAPIEndpoint: {{advertiseAddress: {FIRST}}}\n---\n\
             apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.34.0\n\
             certificatesDir: {}\netcd: {{local: {{peerCertSANs: [{SECOND}]}}}}\n",
            made.display()
        );
        let config = rig.node.write("kubeadm.yaml", config);
        for (phase, theirs, ours) in [
            ("etcd-ca", "etcd/ca", "ca"),
            ("etcd-server", "etcd/server", "server"),
            ("etcd-peer", "etcd/peer", "nic2"),
            ("apiserver-etcd-client", "apiserver-etcd-client", "client"),
        ] {
            rig.node
                .tool("kubeadm")
                .args(["init", "phase", "certs", phase, "--config"])
                .arg(&config)
                .run();
            for extension in ["crt", "key"] {
                fs::copy(
                    made.join(theirs).with_extension(extension),
                    rig.node.path(&format!("pki/{ours}.{extension}")),
                )
                .unwrap();
            }
        }
        rig.etcd.start_alone();
        assert_serves(&rig, "kubeadm");
    });
}

#[test]
fn rsa_and_ecdsa_chains_work_with_a_ca_bundle() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        let roots =
            [KeyType::Rsa, KeyType::Ecdsa].map(|keys| Ca::with_keys(&format!("{keys:?}"), keys));
        let bundle =
            [&rig.ca, &roots[0], &roots[1]].map(|ca| fs::read_to_string(&ca.cert).unwrap());
        rig.node.write("pki/ca.crt", bundle.join("# the next CA\n").replace('\n', "\r\n"));
        rig.etcd.start_alone();

        for root in &roots {
            let issuer = root.intermediate("upper").intermediate("lower");
            issuer.issue(rig.node.path("pki/server"), CertSpec::node("node", FIRST));
            issuer.issue(rig.node.path("pki/nic2"), CertSpec::new("node", &[SECOND]));
            issuer.issue(rig.node.path("pki/client"), CertSpec::client(API_SERVER));
            assert_serves(&rig, &root.cert.display().to_string());
        }
    });
}

#[test]
fn an_unusable_pair_is_refused_at_the_start_by_name() {
    lab::run(|lab| {
        let rig = Rig::new(lab, Version::V3_5);
        openssl(&rig, "pkcs8 -topk8 -in nic2.key -passout pass:secret -out encrypted.key");
        rig.node.write("pki/empty.key", "");
        for key in ["peer.key", "encrypted.key", "empty.key", "absent.key", "nic2.crt"] {
            let refusal = Sourcepin::once(
                &rig.node,
                "check",
                rig.terminate_config().replace("nic2.key", key),
            );
            assert!(!refusal.success() && refusal.stderr.contains(key), "{refusal:?}");
        }
    });
}
