//! Which connections get a record, and what it says.

use std::collections::BTreeSet;
use std::net::TcpStream;

use lab::{Signal, Sourcepin, VIP, assert_fields, check, eventually};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn every_short_or_refused_dial_has_one_close_record() {
    lab::run(|lab| {
        let (node, peer) = node_and_peer(lab);
        serve(&peer, "[::]:2380");
        let _idle = lab.host("idle", &["192.168.9.151/16"]);
        lab.set_hosts(&format!("{PEER} etcd-2.test"));
        let members =
            ", initial_cluster: ['https://etcd-2.test:2380', 'http://[fd00:9::152]:2380']";
        let mut shim = Sourcepin::start(&node, &config(&node, members, ""));
        eventually("it has started", || !shim.marks().is_empty());

        for _ in 0..200 {
            greet(&node, "192.168.9.152:2380");
            node.connect("192.168.9.151:2380").unwrap_err();
        }
        let plain = greet(&node, "[fd00:9::152]:2380").local_addr().unwrap();
        let expected = json!({"outcome": "ended", "tls": false, "sni": null, "bytes_up": 5});
        assert_fields(&shim.record_of("close", plain), expected);
        eventually("each has ended", || closes(&shim, "route").len() >= 401);
        let still_open = greet(&node, "192.168.9.152:2380");
        stop(&mut shim);

        let records = closes(&shim, "route");
        let count = |pattern: Value| {
            let fields = pattern.as_object().unwrap();
            records
                .iter()
                .filter(|it| fields.iter().all(|(name, value)| &it[name] == value))
                .count()
        };
        let short = json!({
            "outcome": "ended", "upstream": "192.168.9.152:2380", "bytes_up": 5,
            "tls": true, "sni": "etcd-2.test", "sni_basis": "predicted",
        });
        let refused = json!({
            "outcome": "dial_failed", "upstream": "192.168.9.151:2380",
            "bytes_up": 0, "bytes_down": 0, "tls": null, "sni_basis": null,
        });
        let cut = json!({"outcome": "shutdown", "client": still_open.local_addr().unwrap()});
        assert_eq!([count(short), count(refused), count(cut), records.len()], [200, 200, 1, 402]);

        let fields =
            |line: &Value| line.as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>();
        let marks = shim.marks();
        assert_eq!(marks.iter().map(|mark| &mark["event"]).collect::<Vec<_>>(), ["start", "stop"]);
        assert!(marks.iter().all(|mark| fields(mark).is_superset(&fields(&records[0]))));
    });
}

#[test]
fn another_programs_dial_to_another_network_fails_no_check() {
    lab::run(|lab| {
        let (node, _peer) = node_and_peer(lab);
        let other = lab.bare_host("other");
        other.attach("eth0", "storage", &["10.9.0.2/24"]);
        node.attach("eth1", "storage", &["10.9.0.1/24"]);
        serve(&other, "10.9.0.2:2380");
        let shim = Sourcepin::start(&node, &config(&node, "", ""));
        let dial = node.connect_from("10.9.0.1", "10.9.0.2:2380").unwrap();
        let record = shim.record_of("open", dial.local_addr().unwrap());
        assert_fields(check(&record, "source_san"), json!({"verdict": "unknown"}));
    });
}

#[test]
fn inbound_is_recorded_only_when_asked_and_only_from_the_network() {
    lab::run(|lab| {
        let (node, peer) = node_and_peer(lab);
        for address in ["127.0.0.1:2379", "192.168.9.150:2379", "[::]:2380"] {
            serve(&node, address);
        }
        let listener = "listeners: [{name: v6, listen: '[fd00:9::150]:2379', upstream: '127.0.0.1:2379', \
             allow_from: ['fd00:9::/64']}]";
        let members = ", initial_cluster: ['https://192.168.9.152:2380']";
        let mut shim = Sourcepin::start(&node, &config(&node, members, listener));
        greet(&peer, "192.168.9.150:2379");
        greet(&peer, "192.168.9.150:2380");
        wait_screen(&shim, &["inbound  not recorded"]);
        eventually("those have ended", || {
            node.tool("ss")
                .args(["-Htn", "sport = :2379 or sport = :2380"])
                .output()
                .unwrap()
                .stdout
                .is_empty()
        });
        shim.rewrite(&config(&node, members, &format!("inbound:\n{listener}")));
        eventually("a mark says so", || {
            shim.marks().iter().any(|it| it["covers"]["inbound"] == true)
        });
        assert_eq!(closes(&shim, "inbound").len(), 0);

        greet(&node, "127.0.0.1:2379");
        greet(&node, "192.168.9.150:2379");
        let relayed = greet(&peer, "[fd00:9::150]:2379").local_addr().unwrap();
        assert_eq!(shim.record_of("close", relayed)["path"], "passthrough");

        let lasting = greet(&peer, "192.168.9.150:2379");
        let client = lasting.local_addr().unwrap();
        let expected = json!({
            "path": "inbound", "from_vip": true, "destination": "192.168.9.150:2379", "checks": [],
        });
        assert_fields(&shim.record_of("open", client), expected);
        drop(lasting);
        assert_fields(
            &shim.record_of("close", client),
            json!({"outcome": "ended", "bytes_down": 2}),
        );

        for (source, to, verdict) in [
            (VIP, "192.168.9.150:2380", "fail"),
            (PEER, "192.168.9.150:2380", "pass"),
            ("fd00:9::152", "[fd00:9::150]:2380", "unknown"),
        ] {
            let client = peer.connect_from(source, to).unwrap().local_addr().unwrap();
            let record = shim.record_of("close", client);
            assert_fields(
                check(&record, "source_san"),
                json!({"verdict": verdict, "subject": source}),
            );
        }
        stop(&mut shim);
        assert_eq!(closes(&shim, "inbound").len(), 4);
    });
}

#[test]
fn a_flood_costs_counted_records_and_no_memory() {
    const CONNECTIONS: usize = 8000;
    lab::run(|lab| {
        let (node, peer) = node_and_peer(lab);
        let listener = node.listen("192.168.9.150:2379");
        let mut shim = Sourcepin::start(&node, &config(&node, "", "inbound:"));
        eventually("it has started", || !shim.marks().is_empty());
        let heap_kib = || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", shim.pid())).unwrap();
            let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
        };
        let before = heap_kib();

        // While it is stopped, the kernel's queue overflows whatever the machine's speed.
        shim.signal(Signal::SIGSTOP);
        peer.enter(|| {
            for _ in 0..CONNECTIONS {
                let _client = TcpStream::connect("192.168.9.150:2379").unwrap();
                listener.accept().unwrap();
            }
        });
        shim.signal(Signal::SIGCONT);
        eventually("each is recorded or counted", || {
            let dropped = shim.metric("sourcepin_records_dropped_total").unwrap();
            shim.stdout().matches("\"event\":\"close\"").count() + dropped as usize >= CONNECTIONS
        });
        let grown = heap_kib().saturating_sub(before);
        assert!(grown < 3072, "the heap grew by {grown} KiB");

        stop(&mut shim);
        let lost: u64 = shim.marks().iter().filter_map(|mark| mark["lost"].as_u64()).sum();
        assert!(lost > 0);
        assert_eq!(closes(&shim, "inbound").len() + lost as usize, CONNECTIONS);
    });
}
