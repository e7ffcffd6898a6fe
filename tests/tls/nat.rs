//! Members that see each other only through a masquerading gateway.

use serde_json::json;

use lab::{Ca, Cluster, Lab, Member, Run, Sourcepin, Version, address, eventually};

const MEMBERS: [&str; 4] = ["10.80.1.10", "10.80.2.10", "10.80.3.10", "10.80.4.10"];

/// Each member has a subnet of its own, and sees every peer as its gateway, 10.80.N.1.
fn behind_nat(lab: &Lab, version: Version) -> Cluster {
    let gateway = lab.bare_host("gateway");
    gateway.sysctl("net.ipv4.ip_forward", "1");
    gateway.nft("add table ip nat; add chain ip nat out { type nat hook postrouting priority srcnat; masquerade; }");
    let node = |(index, address): (usize, &'static str)| {
        let (host, subnet) =
            (lab.bare_host(&format!("member{}", index + 1)), format!("subnet{index}"));
        gateway.attach(&format!("eth{index}"), &subnet, &[&format!("{}/24", gateway_of(address))]);
        host.attach("eth0", &subnet, &[&format!("{address}/24")]);
        host.ip(&format!("route add 10.80.0.0/16 via {}", gateway_of(address)));
        (host, address)
    };
    let nodes: Vec<_> = MEMBERS.into_iter().enumerate().map(node).collect();
    Cluster::on(&nodes, Ca::new("etcd-ca"), version)
}

fn gateway_of(member: &str) -> &str {
    member.strip_suffix('0').unwrap()
}

fn stand_in_front(member: &mut Member) -> Sourcepin {
    member.set("listen-peer-urls", "https://127.0.0.1:12380");
    let (address, gateway) = (&member.address, gateway_of(&member.address));
    let listener = format!(
        "name: peers, listen: {address}:2380, upstream: 127.0.0.1:12380, peers: {{admit_from: [{gateway}]}}"
    );
    Sourcepin::start(
        &member.host,
        &format!("version: 1\n{}admin:\nlisteners: [{{{listener}}}]\n", member.settings()),
    )
}

#[test]
fn members_behind_nat_form_a_cluster_only_with_peers_listeners_and_a_fourth_joins() {
    for version in Version::BOTH {
        lab::run(|lab| {
            let mut cluster = behind_nat(lab, version);
            let founders = cluster.set_founders(..3);
            founders.iter_mut().for_each(Member::start);
            for member in founders.iter() {
                let gateway = format!("{}:", gateway_of(&member.address));
                eventually("each member keeps rejecting its gateway", || {
                    member.rejections().iter().filter(|line| line.contains(&gateway)).count() >= 20
                });
            }
            for member in founders.iter_mut() {
                assert!(!member.log().contains("elected leader"));
                member.stop();
            }

            let rejections = cluster.san_rejections().len();
            let mut sourcepins: Vec<_> =
                cluster.members[..3].iter_mut().map(stand_in_front).collect();
            cluster.start_founders(..3);
            cluster.members[0].etcdctl("put formed yes").run();

            let fourth = cluster.join(3);
            sourcepins.push(stand_in_front(fourth));
            fourth.start();
            fourth.wait_healthy();
            assert_eq!(fourth.etcdctl("get formed --print-value-only").run(), "yes\n");

            for (sourcepin, member) in sourcepins.iter().zip(MEMBERS) {
                let record = sourcepin.record(json!({"event": "open", "path": "peers"}));
                assert_eq!(
                    [address(&record, "client"), address(&record, "source")],
                    [gateway_of(member), member]
                );
            }
            assert_eq!(cluster.san_rejections().len(), rejections);
        });
    }
}
