//! `allow_from`, `allow_sni`, `enforce` and `max_connections`.

use std::io::Write;

use crate::testbed::{Hosts, LISTENER, LISTENER_ON_VIP, NODE, Testbed, Upstream, expect};
use lab::{Sourcepin, VIP, Version, check};

#[test]
fn allow_from_admits_only_its_addresses() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, "allow_from: [192.168.9.11, 192.168.10.0/24]", "");
        testbed.assert_refused(LISTENER, b"ping", "denied");
        for allowed in ["192.168.9.11", "192.168.10.200"] {
            testbed.hosts.client.ip(&format!("address add {allowed}/32 dev eth0"));
            testbed
                .hosts
                .client
                .connect_from(allowed, LISTENER)
                .unwrap()
                .write_all(b"ping")
                .unwrap();
            testbed.upstream.expect(b"ping");
        }
    });
}

#[test]
fn allow_from_tells_the_families_apart_on_a_dual_stack_listener() {
    lab::run(|lab| {
        let hosts = Hosts::new(lab, Version::V3_5);
        let listeners = "listeners:
  - {name: four, listen: '[::]:4000', upstream: 127.0.0.1:2379, allow_from: [192.168.9.0/24]}
  - {name: six, listen: '[::]:6000', upstream: 127.0.0.1:2379, allow_from: ['fd00::/64']}";
        let sourcepin = Sourcepin::start(&hosts.node, &hosts.config(listeners));
        let testbed =
            Testbed { upstream: Upstream::new(&hosts.node, "127.0.0.1:2379"), hosts, sourcepin };
        testbed.assert_relayed("192.168.9.150:4000", b"ping");
        testbed.assert_refused("[fd00::150]:4000", b"ping", "denied");
        testbed.assert_relayed("[fd00::150]:6000", b"ping");
        testbed.assert_refused("192.168.9.150:6000", b"ping", "denied");
    });
}

#[test]
fn allow_sni_admits_only_its_names() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, "allow_sni: ['*.etcd.internal', K8s-Master1]", "");
        for name in ["a.etcd.internal", "k8s-master1", "B.ETCD.internal"] {
            assert_eq!(
                check(&testbed.assert_relayed(LISTENER, &testbed.hello(name)), "sni_allowed")["verdict"],
                "pass"
            );
        }
        // An address gives no SNI at all.
        for name in
            ["etcd.internal", "aetcd.internal", "a.etcd.internal.example", "k8s-master11", NODE]
        {
            let record = testbed.assert_refused(LISTENER, &testbed.hello(name), "denied");
            assert_eq!(check(&record, "sni_allowed")["verdict"], "fail", "{name}");
        }
        testbed.assert_refused(LISTENER, b"GET / HTTP/1.0\r\n\r\n", "denied");
    });
}

#[test]
fn enforce_closes_a_connection_whose_check_fails() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, "enforce: [server_san]", "");
        testbed.assert_relayed(LISTENER, &testbed.hello(NODE));
        let record = testbed.assert_refused(LISTENER_ON_VIP, &testbed.hello(VIP), "denied");
        assert_eq!(check(&record, "server_san")["verdict"], "fail");
    });
}

/// The client dialled the VIP, but only haproxy knows that.
#[test]
fn enforce_lets_through_what_it_cannot_judge_behind_haproxy() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, "enforce: [server_san]", "");
        let _haproxy = lab::haproxy(
            &testbed.hosts.node,
            6379,
            &format!("listen etcd\n bind {VIP}:6379\n server one {LISTENER}"),
        );
        let hello = testbed.hello(VIP);
        let _client = testbed.send("192.168.9.153:6379", &hello);
        testbed.upstream.expect(&hello);
        let record = testbed.sourcepin.record_where("any", |_| true);
        assert_eq!(check(&record, "server_san")["verdict"], "unknown");
    });
}

#[test]
fn enforce_lets_through_what_it_has_no_certificate_to_judge_by() {
    lab::run(|lab| {
        let hosts = Hosts::new(lab, Version::V3_5);
        let config = "{version: 1, source: 192.168.9.150, admin: {}, listeners: [
            {name: client, listen: 0.0.0.0:12379, upstream: 192.168.9.150:2379, enforce: [server_san]}]}";
        let sourcepin = Sourcepin::start(&hosts.node, config);
        let testbed = Testbed {
            upstream: Upstream::new(&hosts.node, "192.168.9.150:2379"),
            hosts,
            sourcepin,
        };
        let record = testbed.assert_relayed(LISTENER_ON_VIP, &testbed.hello(VIP));
        assert_eq!(check(&record, "server_san")["verdict"], "unknown");
    });
}

#[test]
fn a_full_listener_refuses_more_and_leaves_the_others_alone() {
    lab::run(|lab| {
        let other = "  - {name: other, listen: 0.0.0.0:12378, upstream: 127.0.0.1:2379, allow_from: [192.168.9.10]}";
        let testbed = Testbed::start(lab, "max_connections: 2", other);
        let (first, (mut client, mut server)) = (testbed.open(), testbed.open());
        testbed.assert_refused(LISTENER, b"ping", "over_limit");
        testbed.assert_relayed("192.168.9.150:12378", b"ping");
        client.write_all(b"unharmed").unwrap();
        expect(&mut server, b"unharmed");

        let from = first.0.local_addr().unwrap();
        drop(first);
        testbed.sourcepin.record_of("close", from);
        testbed.open();
    });
}
