//! Certificates, keys and CRLs that change under a running listener.

use std::fs;

use crate::rig::{API_SERVER, FIRST, PEERS, Rig, SECOND, TERMINATED, ask_version, move_peer_port};
use lab::{self, Ca, Cert, CertSpec, Sourcepin, TlsClient, Version, certificates, eventually};

const EXPIRY: &str = "sourcepin_certificate_expiry_timestamp_seconds";

/// Also asserts that the listener is serving at all.
fn served(rig: &Rig, to: &str) -> Vec<u8> {
    let stream = rig.open(&rig.tls(&rig.etcd.client), to).unwrap();
    stream.conn.peer_certificates().unwrap()[0].to_vec()
}

fn der(cert: &Cert) -> Vec<u8> {
    certificates(&cert.cert)[0].to_vec()
}

#[test]
fn a_renewed_certificate_is_served_and_no_connection_drops() {
    lab::run(|lab| {
        let rig = Rig::started(lab);
        let _shim = rig.terminate();
        let mut established = Vec::new();
        for by_rename in [false, true] {
            established.push(rig.open(&rig.tls(&rig.etcd.client), TERMINATED).unwrap());
            let stem = rig.node.path(if by_rename { "pki/next" } else { "pki/nic2" });
            let renewed = rig.ca.issue(stem, CertSpec::new("node", &[SECOND]));
            let expected = der(&renewed);
            fs::rename(renewed.cert, &rig.serving.cert).unwrap();
            fs::rename(renewed.key, &rig.serving.key).unwrap();
            eventually("the renewed certificate is served", || {
                served(&rig, TERMINATED) == expected
            });
        }
        established.iter_mut().for_each(|stream| ask_version(stream).unwrap());
    });
}

#[test]
fn a_peers_listener_follows_etcd_s_own_certificate() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        move_peer_port(&mut rig.etcd).start_alone();
        let _shim = Sourcepin::start(&rig.node, &rig.peers_config(""));
        let mut established = rig.open(&rig.tls(&rig.etcd.client), PEERS).unwrap();
        let renewed = rig.ca.issue(rig.node.path("pki/peer"), CertSpec::node("node", FIRST));
        eventually("the renewed certificate is served", || served(&rig, PEERS) == der(&renewed));
        ask_version(&mut established).unwrap();
    });
}

#[test]
fn a_half_written_or_mismatched_pair_keeps_the_old_one_and_is_reported() {
    lab::run(|lab| {
        let rig = Rig::started(lab);
        let shim = rig.terminate();
        let old = der(&rig.serving);
        let next = rig.ca.issue("next", CertSpec::new("node", &[SECOND]));
        let [cert, key] = [&next.cert, &next.key].map(|path| fs::read(path).unwrap());

        for (path, contents, named) in [
            (&rig.serving.cert, &cert[..cert.len() / 2], "nic2.crt"),
            (&rig.serving.cert, &cert[..], "nic2.key"),
            (&rig.serving.key, &key[..key.len() / 2], "nic2.key"),
        ] {
            let reported = shim.stderr().len();
            lab::write(path, contents);
            eventually(&format!("{named} is reported"), || {
                shim.stderr()[reported..].contains(named)
            });
            assert_eq!(served(&rig, TERMINATED), old);
            assert_eq!(shim.get("/readyz").status, 200);
        }
        lab::write(&rig.serving.key, key);
        eventually("the finished pair is served", || served(&rig, TERMINATED) == der(&next));
    });
}

#[test]
fn a_new_crl_stops_a_client_that_could_resume_its_session() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        let doomed = rig.ca.issue("doomed", CertSpec::client(API_SERVER));
        let crl = rig.ca.revoke(&[]);
        rig.etcd.set("client-crl-file", &crl).start_alone();
        let shim = rig.terminate();
        let resuming = rustls::ALL_VERSIONS
            .iter()
            .map(|version| TlsClient::with_versions(&rig.ca.cert, Some(&doomed), &[version]));
        let resuming: Vec<_> = resuming.collect();
        assert!(resuming.iter().all(|tls| rig.admits(tls, TERMINATED)));
        let mut bystander = rig.open(&rig.tls(&rig.etcd.client), TERMINATED).unwrap();

        rig.ca.revoke(&[&doomed]);
        eventually("a new session is refused", || !rig.admits(&rig.tls(&doomed), TERMINATED));
        assert!(!resuming.iter().any(|tls| rig.admits(tls, TERMINATED)));
        ask_version(&mut bystander).unwrap();

        let reported = shim.stderr().len();
        lab::write(&crl, "half a CRL");
        eventually("the broken CRL is reported", || shim.stderr()[reported..].contains("ca.crl"));
        shim.record_where("the refusal", |record| record["outcome"] == "denied");
        let opened = || shim.records().iter().filter(|record| record["event"] == "open").count();
        let before = opened();
        assert!(!rig.admits(&rig.tls(&doomed), TERMINATED));
        assert_eq!(opened(), before);
    });
}

#[test]
fn a_ca_that_joins_the_bundle_is_trusted_until_it_leaves() {
    lab::run(|lab| {
        let rig = Rig::started(lab);
        let _shim = rig.terminate();
        let next = Ca::new("next");
        let tls = rig.tls(&next.issue("client", CertSpec::client(API_SERVER)));
        assert!(!rig.admits(&tls, TERMINATED));

        let [old, new] = [&rig.ca, &next].map(|ca| fs::read_to_string(&ca.cert).unwrap());
        rig.node.write("pki/ca.crt", format!("{old}{new}"));
        eventually("the new CA is trusted", || rig.admits(&tls, TERMINATED));
        rig.node.write("pki/ca.crt", old);
        eventually("it is not trusted any more", || !rig.admits(&tls, TERMINATED));
    });
}

#[test]
fn each_certificate_s_expiry_is_a_metric_that_follows_renewal() {
    lab::run(|lab| {
        let rig = Rig::new(lab, Version::V3_5);
        let shim = rig.terminate();
        let expiry = |file: &str| {
            shim.metric(&format!("{EXPIRY}{{file=\"{}\"}}", rig.node.path(file).display()))
        };
        for file in
            ["pki/ca.crt", "pki/peer.crt", "pki/server.crt", "pki/nic2.crt", "pki/client.crt"]
        {
            assert!(expiry(file).is_some(), "{file} in {}", shim.get("/metrics").body);
        }
        for (stem, spec) in
            [("nic2", CertSpec::new("node", &[SECOND])), ("client", CertSpec::client(API_SERVER))]
        {
            let spec = spec.valid_days(-1, 20);
            let expected = spec.params.not_after.unix_timestamp() as f64;
            rig.ca.issue(rig.node.path("pki").join(stem), spec);
            eventually("the metric follows", || {
                expiry(&format!("pki/{stem}.crt")) == Some(expected)
            });
        }
    });
}
