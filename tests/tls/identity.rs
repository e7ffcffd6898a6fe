//! Who gets through `terminate`, and as which etcd user.

use rustls::version::{TLS12, TLS13};
use serde_json::json;

use crate::rig::{API_SERVER, DIRECT, FIRST, Rig, TERMINATED};
use lab::{Ca, Cert, CertSpec, Run, Sourcepin, TlsClient, Version, check};

/// An etcd with auth on, where alice and bob may each use only the keys under their own name.
fn with_users(lab: &lab::Lab) -> (Rig, [Cert; 2]) {
    let rig = Rig::started(lab);
    let run = |arguments: String| drop(rig.etcd.etcdctl(&arguments).run());
    for user in ["root", "alice", "bob"] {
        run(format!("user add {user} --no-password"));
        run(format!("role add {user}"));
        run(format!("user grant-role {user} {user}"));
        run(format!("role grant-permission {user} --prefix readwrite {user}/"));
    }
    run("auth enable".to_owned());
    let users = ["alice", "bob"].map(|user| rig.ca.issue(user, CertSpec::client(user)));
    (rig, users)
}

fn may_write(rig: &Rig, client: &Cert, key: &str) -> bool {
    let put = rig
        .etcd
        .etcdctl_as(client, &rig.client, &format!("https://{TERMINATED}"), &format!("put {key} 1"))
        .finish();
    assert!(put.success() || put.stderr.contains("permission denied"), "{put:?}");
    put.success()
}

#[test]
fn two_cns_keep_their_separate_permissions() {
    lab::run(|lab| {
        let (rig, [alice, bob]) = with_users(lab);
        let entry = |cn| {
            format!(
                "        - {{cn: {cn}, {}}}\n",
                rig.ca.issue(format!("{cn}-upstream"), CertSpec::client(cn)).yaml()
            )
        };
        let _shim = Sourcepin::start(
            &rig.node,
            &(rig.terminate_config() + &entry("alice") + &entry("bob")),
        );

        assert_eq!(
            [may_write(&rig, &alice, "alice/x"), may_write(&rig, &alice, "bob/x")],
            [true, false]
        );
        assert_eq!(
            [may_write(&rig, &bob, "alice/x"), may_write(&rig, &bob, "bob/x")],
            [false, true]
        );
    });
}

#[test]
fn a_client_changes_etcd_user_only_where_the_config_says_so() {
    lab::run(|lab| {
        let (rig, [alice, bob]) = with_users(lab);
        let config = |more: &str| {
            format!("{}        - {{cn: alice, {}{more}}}\n", rig.terminate_config(), bob.yaml())
        };
        let refusal = Sourcepin::once(&rig.node, "check", config(""));
        assert!(
            refusal.code == Some(2) && refusal.stderr.contains("change_identity"),
            "{refusal:?}"
        );

        let _shim = Sourcepin::start(&rig.node, &config(", change_identity: true"));
        assert_eq!(
            [may_write(&rig, &alice, "alice/x"), may_write(&rig, &alice, "bob/x")],
            [false, true]
        );
    });
}

#[test]
fn rotating_in_another_user_s_certificate_changes_nobody_s_user() {
    lab::run(|lab| {
        let (rig, [alice, _]) = with_users(lab);
        let upstream = rig.ca.issue("upstream", CertSpec::client("alice"));
        let shim = Sourcepin::start(
            &rig.node,
            &format!("{}        - {{cn: alice, {}}}\n", rig.terminate_config(), upstream.yaml()),
        );
        rig.ca.issue("upstream", CertSpec::client("root"));
        shim.wait_output("change_identity");
        assert_eq!(
            [may_write(&rig, &alice, "alice/x"), may_write(&rig, &alice, "bob/x")],
            [true, false]
        );
    });
}

#[test]
fn only_a_valid_certificate_with_a_listed_cn_gets_through() {
    lab::run(|lab| {
        let rig = Rig::started(lab);
        let shim = rig.terminate();
        let issue = |name, spec| Some(rig.ca.issue(name, spec));
        let other_key = Cert { key: rig.serving.key.clone(), ..rig.etcd.client.clone() };
        let cases = [
            ("no certificate", None),
            ("another CA", Some(Ca::new("other").issue("client", CertSpec::client(API_SERVER)))),
            ("expired", issue("expired", CertSpec::client(API_SERVER).valid_days(-9, -1))),
            ("no clientAuth", issue("server", CertSpec::client(API_SERVER).server_only())),
            ("not the key's holder", Some(other_key)),
            ("an unlisted CN", issue("unlisted", CertSpec::client("root"))),
            ("the CN in capitals", issue("capitals", CertSpec::client(&API_SERVER.to_uppercase()))),
        ];
        for version in [&TLS12, &TLS13] {
            let admits = |identity| {
                rig.admits(
                    &TlsClient::with_versions(&rig.ca.cert, identity, &[version]),
                    TERMINATED,
                )
            };
            for (case, identity) in &cases {
                assert!(!admits(identity.as_ref()), "{case}, {version:?}");
            }
            assert!(admits(Some(&rig.etcd.client)));
        }

        let unlisted =
            shim.record_where("the unlisted CN", |record| record["client_cert"]["cn"] == "root");
        assert_eq!(
            [&unlisted["outcome"], &check(&unlisted, "client_allowed")["verdict"]],
            ["denied", "fail"]
        );
        shim.record(json!({"outcome": "handshake_failed", "client_cert": null}));
        let count = |event| shim.records().iter().filter(|record| record["event"] == event).count();
        lab::eventually("every attempt is recorded", || count("close") == 2 * (cases.len() + 1));
        assert_eq!(count("open"), 2);
    });
}

#[test]
fn a_record_names_the_client_s_certificate_as_openssl_does() {
    lab::run(|lab| {
        let rig = Rig::started(lab);
        let shim = rig.terminate();
        let stream = rig.open(&rig.tls(&rig.etcd.client), TERMINATED).unwrap();
        let record = shim.record_of("open", stream.sock.local_addr().unwrap());

        for (field, option) in [("serial", "-serial"), ("sha256", "-fingerprint")] {
            let printed = rig
                .node
                .tool("openssl")
                .args(["x509", "-noout", "-sha256", option, "-in"])
                .arg(&rig.etcd.client.cert)
                .run();
            let hex = printed.trim().split_once('=').unwrap().1.replace(':', "").to_lowercase();
            assert_eq!(record["client_cert"][field], hex);
        }
    });
}

#[test]
fn etcd_s_client_crl_and_allowed_hostname_are_enforced() {
    for version in Version::BOTH {
        lab::run(|lab| {
            let mut rig = Rig::new(lab, version);
            let named = |name| CertSpec::new(API_SERVER, &[name]).client_only();
            let good = rig.ca.issue(rig.node.path("pki/client"), named("api.example"));
            let revoked = rig.ca.issue("revoked", named("api.example"));
            let misnamed = rig.ca.issue("misnamed", named("other.example"));
            rig.etcd.set("client-crl-file", rig.ca.revoke(&[&revoked]));
            rig.etcd.set("client-cert-allowed-hostname", "api.example").start_alone();
            let shim = rig.terminate();

            for to in [DIRECT, TERMINATED] {
                let admitted =
                    [&good, &revoked, &misnamed].map(|client| rig.admits(&rig.tls(client), to));
                assert_eq!(admitted, [true, false, false], "{to}");
            }
            assert_eq!(
                check(&shim.record(json!({"outcome": "denied"})), "not_revoked")["verdict"],
                "fail"
            );
        });
    }
}

#[test]
fn a_crl_that_cannot_be_read_lets_nobody_in_as_with_etcd() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        rig.etcd.set("client-crl-file", rig.ca.cert.with_extension("crl")).start_alone();
        let tls = rig.tls(&rig.etcd.client);
        assert!(!rig.admits(&tls, DIRECT));
        let refusal = Sourcepin::once(&rig.node, "check", rig.terminate_config());
        assert!(!refusal.success() && refusal.stderr.contains("ca.crl"), "{refusal:?}");
    });
}

#[test]
fn an_upstream_that_is_not_the_trusted_etcd_gets_nothing() {
    for case in ["another CA", "another address", "expired"] {
        lab::run(|lab| {
            let mut rig = Rig::new(lab, Version::V3_5);
            let (stem, usual) = (rig.node.path("pki/impostor"), CertSpec::node("node", FIRST));
            let impostor = match case {
                "another CA" => Ca::new("other").issue(stem, usual),
                "another address" => rig.ca.issue(stem, CertSpec::new("node", &["192.168.126.11"])),
                _ => rig.ca.issue(stem, usual.valid_days(-9, -1)),
            };
            rig.etcd.set("cert-file", impostor.cert).set("key-file", impostor.key).start_alone();
            let shim = rig.terminate();

            assert!(!rig.admits(&rig.tls(&rig.etcd.client), TERMINATED), "{case}");
            let outcome = &shim.record(json!({"event": "close"}))["outcome"];
            assert!(outcome == "dial_failed" || outcome == "handshake_failed", "{case}: {outcome}");
        });
    }
}
