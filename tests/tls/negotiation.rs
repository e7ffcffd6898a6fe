//! TLS versions and ALPN.

use rustls::version::{TLS12, TLS13};
use serde_json::json;

use crate::rig::{
    DIRECT, FIRST, OWN_PEER_PORT, PEERS, Rig, SECOND, TERMINATED, ask_version, move_peer_port,
};
use lab::{Run, Sourcepin, TlsClient, Version};

fn with_both_listeners(rig: &Rig) -> Sourcepin {
    let peers =
        format!("  - {{name: peers, listen: {PEERS}, upstream: 127.0.0.1:12380, peers: {{}}}}\n");
    Sourcepin::start(&rig.node, &(rig.terminate_config() + &peers))
}

#[test]
fn both_listeners_accept_the_tls_versions_that_etcd_does() {
    for (flag, bound, expected) in [
        ("tls-min-version", "TLS1.2", [true, true]),
        ("tls-min-version", "TLS1.3", [false, true]),
        ("tls-max-version", "TLS1.2", [true, false]),
    ] {
        lab::run(|lab| {
            let mut rig = Rig::new(lab, Version::V3_5);
            move_peer_port(&mut rig.etcd).set(flag, bound).start_alone();
            let _shim = with_both_listeners(&rig);

            for to in [DIRECT, TERMINATED, OWN_PEER_PORT, PEERS] {
                let admits = |version| {
                    rig.admits(
                        &TlsClient::with_versions(&rig.ca.cert, Some(&rig.etcd.client), &[version]),
                        to,
                    )
                };
                assert_eq!([&TLS12, &TLS13].map(admits), expected, "{to}, {flag}={bound}");
            }
        });
    }
}

#[test]
fn an_explicit_bound_overrides_etcd_s_own() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        rig.etcd.set("tls-max-version", "TLS1.2").start_alone();
        for (key, expected) in
            [("tls_max_version: TLS1.3", [true, true]), ("tls_min_version: TLS1.3", [false, true])]
        {
            let config = rig.terminate_config().replace("etcd: {", &format!("etcd: {{{key}, "));
            let shim = Sourcepin::start(&rig.node, &config);
            if !expected[0] {
                shim.wait_output("so only 1.3 is accepted");
            }
            let admits = |version| {
                let client =
                    TlsClient::with_versions(&rig.ca.cert, Some(&rig.etcd.client), &[version]);
                rig.admits(&client, TERMINATED)
            };
            assert_eq!([&TLS12, &TLS13].map(admits), expected, "{key}");
        }
    });
}

#[test]
fn a_typo_in_one_of_etcd_s_rules_does_not_lift_it() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        rig.etcd.set("tls-max-version", "TLS1.2").start_alone();
        let shim = rig.terminate();
        rig.etcd.set("tls-max-version", "TLSv1.2");
        shim.wait_output("reload refused");
        shim.wait_output("--tls-max-version; correct it there, or set `etcd.tls_max_version`");
        let client = TlsClient::with_versions(&rig.ca.cert, Some(&rig.etcd.client), &[&TLS13]);
        assert!(!rig.admits(&client, TERMINATED));
        let refusal = shim.record(json!({"outcome": "handshake_failed"}))["detail"].to_string();
        assert!(refusal.contains("this listener takes TLS1.2"), "{refusal}");

        // The advice ends the refusal, and the warning with it.
        let check = |config| Sourcepin::once(&rig.node, "check", config);
        assert!(check(rig.terminate_config()).stderr.contains("refuses connections"));
        let config = rig.terminate_config().replace("etcd: {", "etcd: {tls_max_version: TLS1.2, ");
        let checked = check(config);
        assert_eq!(checked.stderr, "");
        assert!(checked.stdout.contains("- TLS1.2\n") && !checked.stdout.contains("TLS1.3"));
        shim.wait_output("reloaded");
    });
}

#[test]
fn both_listeners_refuse_a_cipher_suite_that_etcd_does() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        move_peer_port(&mut rig.etcd)
            .set("cipher-suites", "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256")
            .start_alone();
        let _shim = with_both_listeners(&rig);
        for to in [DIRECT, TERMINATED, OWN_PEER_PORT, PEERS] {
            let negotiates = |suite| {
                let mut openssl = rig.client.tool("openssl");
                openssl.args(["s_client", "-tls1_2", "-connect", to, "-cipher", suite]);
                openssl
                    .arg("-cert")
                    .arg(&rig.etcd.client.cert)
                    .arg("-key")
                    .arg(&rig.etcd.client.key)
                    .finish()
                    .success()
            };
            let suites = ["ECDHE-ECDSA-AES128-GCM-SHA256", "ECDHE-ECDSA-CHACHA20-POLY1305"];
            assert_eq!(suites.map(negotiates), [true, false], "{to}");
        }
    });
}

#[test]
fn an_etcd_that_stops_at_tls_1_2_is_still_reached() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        rig.etcd
            .set("tls-max-version", "TLS1.2")
            .set("cipher-suites", "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256")
            .start_alone();
        let _shim = rig.terminate();
        rig.open(&rig.tls(&rig.etcd.client), TERMINATED).unwrap();
    });
}

#[test]
fn the_client_gets_the_protocol_that_etcd_would_have_chosen() {
    for version in Version::BOTH {
        lab::run(|lab| {
            let mut rig = Rig::new(lab, version);
            rig.etcd.start_alone();
            let _shim = rig.terminate();
            let negotiate = |offer: &[&str], to, server| {
                let mut stream = rig
                    .tls(&rig.etcd.client)
                    .alpn(offer)
                    .handshake(rig.client.connect(to).unwrap(), server)
                    .ok()?;
                let chosen = stream
                    .conn
                    .alpn_protocol()
                    .map(|name| String::from_utf8_lossy(name).into_owned());
                if chosen.as_deref() != Some("h2") {
                    ask_version(&mut stream).ok()?;
                }
                Some(chosen)
            };
            for offer in [&[][..], &["h2"], &["http/1.1"], &["h2", "http/1.1"], &["grpc-exp", "h2"]]
            {
                let direct = negotiate(offer, DIRECT, FIRST).unwrap();
                let terminated = negotiate(offer, TERMINATED, SECOND).unwrap();
                // No protocol at all means HTTP/1.1 too.
                let [direct, terminated] =
                    [direct, terminated].map(|chosen| chosen.unwrap_or("http/1.1".to_owned()));
                assert_eq!(terminated, direct, "{offer:?}");
            }
            rig.etcd
                .etcdctl_from(&rig.client, &format!("https://{TERMINATED}"), "put over grpc")
                .run();
        });
    }
}

#[test]
fn neither_probes_nor_plain_text_nor_readiness_checks_add_to_etcd_s_log() {
    lab::run(|lab| {
        let mut rig = Rig::new(lab, Version::V3_5);
        move_peer_port(&mut rig.etcd).start_alone();
        let shim = with_both_listeners(&rig);
        for (name, to) in [("second-nic", TERMINATED), ("peers", PEERS)] {
            drop(rig.client.connect(to).unwrap());
            assert!(rig.client.get(to, "/version").is_err());
            shim.wait_status(&format!("/readyz/{name}"), 200);
            assert!(rig.admits(&rig.tls(&rig.etcd.client), to));
        }
        assert_eq!(rig.etcd.rejections(), [""; 0]);
    });
}
