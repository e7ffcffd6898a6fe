//! The admin endpoints.

use serde_json::Value;

use crate::testbed::{Hosts, LISTENER_ON_VIP, NODE, Testbed};
use lab::{Run, Sourcepin, VIP, Version, eventually};

#[test]
fn metrics_count_connections_bytes_and_failed_checks() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, "enforce: [server_san]", "");
        let is = |selector: &str, value: f64| {
            eventually(selector, || testbed.sourcepin.metric(selector) == Some(value))
        };
        let ends = testbed.open();
        is("sourcepin_connections_active", 1.0);
        drop(ends);
        is("sourcepin_connections_active", 0.0);
        testbed.assert_refused(LISTENER_ON_VIP, &testbed.hello(VIP), "denied");

        is(r#"sourcepin_connections_total{listener="client",outcome="closed"}"#, 1.0);
        is(r#"sourcepin_connections_total{listener="client",outcome="denied"}"#, 1.0);
        is(r#"sourcepin_bytes_total{direction="up"}"#, 4.0);
        is(r#"sourcepin_checks_total{check="server_san",verdict="fail"}"#, 1.0);
        assert!(testbed.sourcepin.get("/metrics").body.ends_with("# EOF\n"));
    });
}

#[test]
fn status_and_records_show_a_live_connection() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, "", "");
        let (client, _server) = testbed.open();
        let from = client.local_addr().unwrap();
        testbed.sourcepin.record_of("open", from);

        let status = testbed.sourcepin.get("/status").body;
        serde_json::from_str::<Value>(&status).unwrap();
        assert!(status.contains(NODE) && status.contains(&from.to_string()), "{status}");
        assert!(testbed.sourcepin.get("/records").body.contains(&from.to_string()));
    });
}

#[test]
fn status_and_records_answer_loopback_callers_only() {
    lab::run(|lab| {
        let hosts = Hosts::new(lab, Version::V3_5);
        let sourcepin = Sourcepin::start(
            &hosts.node,
            &hosts.config("").replace("admin:", "admin: {listen: '[::]:2391'}"),
        );
        for (path, from_afar) in [
            ("/livez", 200),
            ("/readyz", 200),
            ("/metrics", 200),
            ("/status", 403),
            ("/records", 403),
        ] {
            for admin in ["127.0.0.1:2391", "[::1]:2391"] {
                assert_eq!(hosts.node.get(admin, path).unwrap().status, 200, "{path} at {admin}");
            }
            for admin in ["192.168.9.150:2391", "[fd00::150]:2391"] {
                assert_eq!(
                    hosts.client.get(admin, path).unwrap().status,
                    from_afar,
                    "{path} at {admin}"
                );
            }
        }
        for path in ["/", "/nothing", "/readyz/nobody"] {
            assert_eq!(sourcepin.get(path).status, 404, "{path}");
        }
    });
}

#[test]
fn what_the_config_leaves_out_is_off() {
    lab::run(|lab| {
        let hosts = Hosts::new(lab, Version::V3_5);
        let rules = hosts.node.ip("rule");
        let config = "{version: 1, source: 192.168.9.150, records: {to: none},
            listeners: [{name: client, listen: 0.0.0.0:12379, upstream: 192.168.9.150:2379}]}";
        let sourcepin = Sourcepin::spawn(&hosts.node, config);
        hosts.node.wait_listening(12379);
        let mut testbed = Testbed {
            upstream: crate::testbed::Upstream::new(&hosts.node, "192.168.9.150:2379"),
            hosts,
            sourcepin,
        };
        testbed.open();

        assert_eq!(
            testbed.hosts.node.tool("ss").arg("-Hltn").run().lines().count(),
            2,
            "the listener and its upstream"
        );
        assert_eq!(testbed.hosts.node.ip("rule"), rules);
        testbed.sourcepin.signal(lab::Signal::SIGTERM);
        assert!(testbed.sourcepin.wait_exit().success());
        assert_eq!(testbed.sourcepin.stdout(), "");
    });
}
