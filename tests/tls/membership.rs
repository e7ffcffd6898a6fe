//! Who is admitted from `admit_from`.

use std::fs;

use serde_json::{Value, json};

use crate::rig::{CLIENT, FIRST, PEERS, Rig, move_peer_port};
use lab::{Ca, CertSpec, Lab, Run, Sourcepin, TlsClient, Version, check, eventually};

/// The client host plays the gateway, and this is the address that NAT hides.
const HIDDEN: &str = "10.80.2.10";
const FROM_THE_GATEWAY: &str = "admit_from: [192.168.126.20]";

fn started(lab: &Lab, version: Version) -> Rig {
    let mut rig = Rig::new(lab, version);
    move_peer_port(&mut rig.etcd).start_alone();
    rig
}

/// A learner that never starts leaves the quorum alone. Returns its id.
fn add_learner(rig: &Rig, host: &str) -> String {
    let added = rig
        .etcd
        .etcdctl(&format!("member add joiner --learner --peer-urls=https://{host}:2381 -w json"))
        .run();
    format!(
        "{:x}",
        serde_json::from_str::<Value>(&added).unwrap()["member"]["ID"].as_u64().unwrap()
    )
}

#[test]
fn a_certificate_is_admitted_only_while_it_is_a_member_s_even_on_a_resumed_session() {
    for version in Version::BOTH {
        lab::run(|lab| {
            let rig = started(lab, version);
            let shim = Sourcepin::start(&rig.node, &rig.peers_config(FROM_THE_GATEWAY));
            let cert = rig.ca.issue("member", CertSpec::node("member", HIDDEN));
            let resuming = rustls::ALL_VERSIONS
                .iter()
                .map(|version| TlsClient::with_versions(&rig.ca.cert, Some(&cert), &[version]));
            let resuming: Vec<_> = resuming.collect();
            let admitted = || resuming.iter().map(|tls| rig.admits(tls, PEERS)).collect::<Vec<_>>();
            assert_eq!(admitted(), [false, false], "a stranger");
            assert_eq!(
                check(&shim.record(json!({"outcome": "denied"})), "member_san")["verdict"],
                "fail"
            );

            let id = add_learner(&rig, HIDDEN);
            // A joining etcd asks once and gives up, so the first attempt must succeed.
            assert_eq!(admitted(), [true, true], "a member");
            let record = shim.record(json!({"event": "open", "path": "peers"}));
            let verdicts = ["original_source_san", "member_san", "source_san"]
                .map(|name| &check(&record, name)["verdict"]);
            assert_eq!(verdicts, ["fail", "pass", "pass"]);
            assert_eq!(
                [&check(&record, "member_san")["basis"], &record["client_cert"]["cn"]],
                ["observed", "member"]
            );

            rig.etcd.etcdctl(&format!("member remove {id}")).run();
            eventually("the removed member is refused", || !rig.admits(&rig.tls(&cert), PEERS));
            assert_eq!(admitted(), [false, false], "a removed member");
        });
    }
}

#[test]
fn membership_waives_the_source_check_and_nothing_else() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        let member = || CertSpec::node("node", HIDDEN);
        let revoked = rig.ca.issue("revoked", member());
        rig.etcd
            .set("peer-crl-file", rig.ca.revoke(&[&revoked]))
            .set("peer-cert-allowed-cn", "node");
        move_peer_port(&mut rig.etcd).start_alone();
        add_learner(&rig, HIDDEN);
        let _shim = Sourcepin::start(&rig.node, &rig.peers_config(FROM_THE_GATEWAY));

        let good = rig.tls(&rig.ca.issue("good", member()));
        assert!(rig.admits(&good, PEERS));
        rig.client.ip("address add 192.168.126.21 dev eth0");
        assert!(!rig.admits_from("192.168.126.21", &good, PEERS), "from outside admit_from");
        for cert in [
            revoked,
            rig.ca.issue("expired", member().valid_days(-9, -1)),
            rig.ca.issue("other-cn", CertSpec::node("other", HIDDEN)),
            Ca::new("other-ca").issue("forged", member()),
        ] {
            assert!(!rig.admits(&rig.tls(&cert), PEERS), "{cert:?}");
        }
    });
}

/// Every kubeadm certificate lists loopback, so such a member would let all of them in.
#[test]
fn a_member_on_loopback_vouches_for_nobody() {
    lab::run(|lab| {
        let rig = started(lab, Version::V3_5);
        let _shim = Sourcepin::start(&rig.node, &rig.peers_config(FROM_THE_GATEWAY));
        let stranger = rig.tls(&rig.ca.issue("stranger", CertSpec::node("member.test", HIDDEN)));
        for (host, admitted) in
            [("localhost", false), ("127.0.0.1", false), ("[::1]", false), ("member.test", true)]
        {
            let id = add_learner(&rig, host);
            assert_eq!(rig.admits(&stranger, PEERS), admitted, "{host}");
            rig.etcd.etcdctl(&format!("member remove {id}")).run();
        }
    });
}

#[test]
fn the_initial_cluster_stops_counting_once_etcd_has_answered() {
    lab::run(|lab| {
        let mut rig = started(lab, Version::V3_5);
        // etcd ignores this flag once it has data, so it can name a member that has left.
        rig.etcd.set("initial-cluster", format!("node=https://{PEERS},gone=https://{HIDDEN}:2380"));
        let shim = Sourcepin::start(&rig.node, &rig.peers_config(FROM_THE_GATEWAY));
        let gone = rig.tls(&rig.ca.issue("gone", CertSpec::node("gone", HIDDEN)));
        assert!(!rig.admits(&gone, PEERS));

        rig.etcd.stop();
        assert!(!rig.admits(&gone, PEERS));
        eventually("both are refused for who they are", || {
            shim.records().iter().filter(|record| record["outcome"] == "denied").count() == 2
        });
    });
}

#[test]
fn a_member_that_dials_from_the_vip_is_refused_and_recorded() {
    lab::run(|lab| {
        let rig = started(lab, Version::V3_5);
        add_learner(&rig, HIDDEN);
        let shim =
            Sourcepin::start(&rig.node, &format!("{}vips: [{CLIENT}]\n", rig.peers_config("")));
        assert!(
            !rig.admits(&rig.tls(&rig.ca.issue("member", CertSpec::node("member", HIDDEN))), PEERS)
        );
        let record = shim.record(json!({"outcome": "denied", "from_vip": true}));
        assert_eq!(check(&record, "original_source_san")["verdict"], "fail");
    });
}

#[test]
fn a_member_with_separate_peer_certificates_dials_etcd_with_the_client_one() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        rig.ca.issue(rig.node.path("pki/peer"), CertSpec::node("node", FIRST).server_only());
        let dialling = rig.ca.issue("dialling", CertSpec::node("node", FIRST).client_only());
        rig.etcd
            .set("peer-client-cert-file", dialling.cert)
            .set("peer-client-key-file", dialling.key);
        move_peer_port(&mut rig.etcd).start_alone();
        add_learner(&rig, HIDDEN);
        let _shim = Sourcepin::start(&rig.node, &rig.peers_config(FROM_THE_GATEWAY));
        assert!(
            rig.admits(&rig.tls(&rig.ca.issue("member", CertSpec::node("member", HIDDEN))), PEERS)
        );
    });
}

#[test]
fn admit_from_warns_of_a_vip_and_refuses_everywhere() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        move_peer_port(&mut rig.etcd);
        let warned = Sourcepin::once(
            &rig.node,
            "check",
            format!("{}vips: [{CLIENT}]\n", rig.peers_config(FROM_THE_GATEWAY)),
        );
        assert!(warned.success() && (warned.stdout + &warned.stderr).contains("stranded"));
        for everywhere in ["0.0.0.0/0", "::/0"] {
            let refusal = Sourcepin::once(
                &rig.node,
                "check",
                rig.peers_config(&format!("admit_from: ['{everywhere}']")),
            );
            assert!(
                refusal.code == Some(2) && refusal.stderr.contains("admit_from"),
                "{refusal:?}"
            );
        }
    });
}

#[test]
fn without_etcd_s_settings_a_peers_listener_says_so_and_uses_explicit_keys() {
    lab::run(|lab| {
        let rig = started(lab, Version::V3_5);
        let issue = |stem, cn| rig.ca.issue(stem, CertSpec::new(cn, &[CLIENT]));
        let [good, revoked, other] =
            [issue("good", "peer"), issue("revoked", "peer"), issue("other", "other")];
        rig.node.write("pki/peer.crl", fs::read(rig.ca.revoke(&[&revoked])).unwrap());
        let config = |more: &str| {
            let files = "peer_cert: pki/peer.crt, peer_key: pki/peer.key, peer_ca: pki/ca.crt";
            rig.peers_config("").replace(
                &rig.etcd.settings(),
                &format!("source: {FIRST}\netcd: {{{files}{more}}}\n"),
            )
        };

        Sourcepin::start(&rig.node, &config("")).wait_output("CRL");
        let _shim = Sourcepin::start(
            &rig.node,
            &config(", peer_crl: pki/peer.crl, peer_allowed_cns: [peer]"),
        );
        assert_eq!(
            [&good, &revoked, &other].map(|cert| rig.admits(&rig.tls(cert), PEERS)),
            [true, false, false]
        );
    });
}
