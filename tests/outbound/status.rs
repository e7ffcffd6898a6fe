//! `sourcepin status`.

use serde_json::{Value, json};

use crate::support::*;
use lab::{Finished, Host, Run, Sourcepin, assert_fields, binary};

fn status(node: &Host, arguments: &[&str]) -> Finished {
    node.command(binary()).arg("status").args(arguments).finish()
}

#[track_caller]
fn assert_shows(screen: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(screen.contains(part), "no {part:?} in\n{screen}"));
}

#[test]
fn one_screen_shows_the_pin_the_connections_and_the_failed_checks() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        let (on_vip, _) = dial(&node, V4.peer).unwrap();
        let sourcepin = Sourcepin::start(&node, &config(&node, &[V4.pin], "vips: [192.168.9.153]"));
        let pinned: Vec<_> = (0..20).map(|_| dial(&node, V4.peer).unwrap().0).collect();
        for stream in pinned.iter().chain([&on_vip]) {
            sourcepin.record_of("open", stream.local_addr().unwrap());
        }

        let screen = status(&node, &[]);
        assert!(screen.success(), "{screen:?}");
        assert_shows(
            &screen.stdout,
            &[
                ": ready",
                "192.168.9.150 (the host of etcd's advertised peer URL)",
                "table 2380",
                "192.168.9.153 (from ",
                "192.168.9.150 -> 192.168.9.152:2380  20 open",
                "192.168.9.153 -> 192.168.9.152:2380  1 open",
                "mended by the pin",
                "not mended",
            ],
        );
        assert!(screen.stdout.lines().count() <= 24 && !screen.stdout.contains('\x1b'));

        let document: Value = serde_json::from_str(&status(&node, &["--json"]).stdout).unwrap();
        assert_fields(
            &document,
            json!({"ready": true, "pinned": [V4.pin], "connection_count": 21}),
        );
        assert_fields(
            &document["outbound"],
            json!({"mode": "route", "holds": true, "peer_ports": [2380]}),
        );
    });
}

#[test]
fn an_unready_process_gives_its_reason_and_exit_status_1() {
    lab::run(|lab| {
        let (node, _peer) = node_and_peer(lab, &[V4.vip_net]);
        let config =
            config(&node, &[V4.pin], "").replace("admin:", "admin: {listen: 127.0.0.1:9000}");
        let mut sourcepin = Sourcepin::spawn(&node, &config);
        sourcepin.admin = "127.0.0.1:9000".to_owned();
        wait_unready(&sourcepin, V4.pin);
        let screen = status(&node, &["--admin", &sourcepin.admin]);
        assert_eq!(screen.code, Some(1));
        assert_shows(&screen.stdout, &["NOT READY", "which this node does not have", V4.vip_net]);

        let nobody = status(&node, &[]);
        assert_eq!((nobody.code, &*nobody.stdout), (Some(1), ""));
        assert_shows(&nobody.stderr, &["127.0.0.1:2391", "Is it running"]);
    });
}
