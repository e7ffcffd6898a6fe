//! Nodes on which the pin is easily lost, or never made.

use std::time::Duration;

use lab::{Ca, Cluster, Run, Sourcepin, Version, eventually};

use crate::support::*;

#[test]
fn a_certified_vip_that_is_not_declared_is_not_the_source() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        assert_cured(&node, &config(&node, &[V4.pin, V6.pin, V4.vip, V6.vip], ""), &vip_cases());
    });
}

#[test]
fn a_vip_on_a_second_network_gives_way_to_the_nodes_own_address_there() {
    lab::run(|lab| {
        let (node, _peer) = node_and_peer(lab, &[V4.pin_net, V6.pin_net]);
        let _second = second_network(lab, &node);
        let vips = ["10.7.0.9", "fd00:7::9"];
        let certified = [V4.pin, V6.pin, SECOND_NIC[0], SECOND_NIC[1]];
        let config = config(&node, &certified, &format!("vips: {vips:?}")) + &members(&SECOND);
        // The pin stands before the VIP comes, and with no process.
        assert!(Sourcepin::once(&node, "pin", &config).success());
        ip(&node, "address add 10.7.0.9/26 dev eth1; address add fd00:7::9/128 dev eth1");
        assert_eq!(SECOND.map(|to| source(&node, to)), SECOND_NIC);
        assert!(unpin(&node).success());
        assert_cured(&node, &config, &[0, 1].map(|at| (SECOND[at], vips[at], SECOND_NIC[at])));
    });
}

#[test]
fn a_vip_that_is_the_only_accepted_source_is_left_and_reported() {
    lab::run(|lab| {
        let (node, _peer) = node_and_peer(lab, &[V4.pin_net]);
        let _second = second_network(lab, &node);
        node.ip("address add 10.7.0.9/26 dev eth1");
        let config = config(&node, &[V4.pin, "10.7.0.9"], "vips: [10.7.0.9]");
        let sourcepin = Sourcepin::spawn(&node, &(config + &members(&SECOND[..1])));
        wait_unready(&sourcepin, "dials the member 10.7.0.2:2380 from the VIP 10.7.0.9");
        assert_eq!(source(&node, SECOND[0]), "10.7.0.9");
    });
}

/// As on kubeadm's first master, whose `--initial-cluster` is itself.
#[test]
fn a_member_that_joined_later_is_known_from_its_connections_and_from_the_database() {
    lab::run(|lab| {
        let first = lab.host("first", &["192.168.9.150/24"]);
        first.attach("eth1", "storage", &["10.7.0.1/24"]);
        let joiner = lab.bare_host("joiner");
        joiner.attach("eth0", "storage", &["10.7.0.2/24"]);
        joiner.ip("route add default via 10.7.0.1");
        let nodes = [(first.clone(), "192.168.9.150"), (joiner, "10.7.0.2")];
        let mut cluster = Cluster::on(&nodes, Ca::new("etcd-ca"), Version::V3_5);
        cluster.start_founders(..1);
        let is_pinned = || first.ip("route get 10.7.0.2 ipproto tcp dport 2380").contains(V4.pin);
        let manifest = std::fs::read_to_string(cluster.members[0].manifest()).unwrap();
        let blind = first.write("blind.yaml", manifest.replace("/data", "/hidden"));
        let blind =
            format!("version: 1\netcd: {{settings: {}}}\noutbound:\nadmin:\n", blind.display());

        cluster.members[0].etcdctl("member add joiner --peer-urls=https://10.7.0.2:2380").run();
        let both = "first=https://192.168.9.150:2380,joiner=https://10.7.0.2:2380";
        let joiner = cluster.members[1].set("initial-cluster", both);
        joiner.set("initial-cluster-state", "existing").start();
        eventually("the joiner rejects the first member", || !cluster.san_rejections().is_empty());
        assert!(!is_pinned());
        let sourcepin = Sourcepin::start(&first, &blind);
        eventually("the joiner is seen to be a member", is_pinned);
        cluster.members.iter().for_each(lab::Member::wait_healthy);

        // A restart does not forget it, even while it makes no connection.
        cluster.members[1].stop();
        drop(sourcepin);
        drop(Sourcepin::start(&first, &blind));
        assert!(is_pinned());

        assert!(unpin(&first).success() && !is_pinned());
        let sighted = format!("version: 1\n{}outbound:\n", cluster.members[0].settings());
        assert!(Sourcepin::once(&first, "pin", sighted).success() && is_pinned());
    });
}

#[test]
fn an_address_that_is_also_left_on_a_dead_device_is_pinned_on_the_live_one() {
    lab::run(|lab| {
        let node = lab.bare_host("node");
        ip(&node, "link add old0 type bridge; address add 192.168.9.150/16 dev old0");
        node.attach("br0", "lan", &[V4.pin_net, V4.vip_net]);
        let _peer = peer(lab.host("peer", &["192.168.9.152/16"]));
        assert_cured(&node, &config(&node, &[V4.pin], ""), &vip_cases()[..1]);
    });
}

#[test]
fn a_burst_of_addresses_leaves_it_ready() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        node.ip("link add kube-ipvs0 type bridge");
        let config = dual_config(&node, "");
        let sourcepin = assert_cured(&node, &config, &vip_cases());
        let add = |n| format!("address add 10.96.{}.{}/32 dev kube-ipvs0\n", n / 250, n % 250);
        let batch = node.write("services", (0..6000).map(add).collect::<String>());
        let burst = node.tool("ip").arg("-batch").arg(batch).background("the burst");
        while burst.is_running() {
            let (ready, pin) = (
                sourcepin.get("/readyz"),
                node.command(lab::binary())
                    .args(["pin", "--config"])
                    .arg(&sourcepin.config)
                    .finish(),
            );
            assert!(ready.status == 200 && pin.success(), "{}\n{pin:?}", ready.body);
            assert_eq!(source(&node, V4.peer), V4.pin);
        }
        assert!(!sourcepin.stderr().contains("not pinned"), "{}", sourcepin.stderr());
    });
}

#[test]
fn a_second_sourcepin_leaves_the_route_alone_and_says_what_to_do() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        let (config, other_peer) = (dual_config(&node, ""), "192.168.9.152:2480");
        let first = assert_cured(&node, &config, &vip_cases());
        let pinned = routing(&node);

        let other =
            config.replace(":2380", ":2480").replace("admin:", "admin: {listen: '127.0.0.1:2392'}");
        let other = node.write("other.yaml", other);
        let command = |name| {
            let mut command = node.command(lab::binary());
            command.args([name, "--config"]).arg(&other);
            command
        };
        let _second = command("run").background("the second sourcepin");
        let readiness = || node.get("127.0.0.1:2392", "/readyz").ok();
        eventually("the second says why it is unready", || {
            readiness().is_some_and(|it| it.status == 503 && it.body.contains("both ports"))
        });
        let pin = command("pin").finish();
        assert!(pin.code == Some(1) && pin.stderr.contains("`outbound.peer_ports`"), "{pin:?}");
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(routing(&node), pinned);
        assert_eq!(first.get("/readyz").status, 200);

        first.rewrite(&config.replace("outbound:", "outbound: {peer_ports: [2380, 2480]}"));
        wait_source(&node, other_peer, V4.pin);
        assert_eq!(source(&node, V4.peer), V4.pin);
        drop(first);
        eventually("the second takes over", || readiness().is_some_and(|it| it.status == 200));
    });
}
