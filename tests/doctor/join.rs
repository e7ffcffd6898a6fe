//! What `doctor` predicts on a node with no etcd.

use lab::{Cluster, Run, Sourcepin, VIP, Version, binary, eventually, tool};

use crate::support::*;
use crate::trio::answered;

#[test]
fn a_join_that_is_predicted_to_fail_fails_and_succeeds_once_pinned() {
    lab::run(|lab| {
        let mut cluster = Cluster::new(lab, Version::V3_5);
        cluster.start_founders(..2);
        let host = cluster.members[2].host.clone();
        let (vip, peer) = (format!("--vip {VIP}/22"), "--peer 192.168.9.150");
        let doctor = |flags: &str| answered(|| doctor_on(&host, flags));
        doctor(peer).assert_clean();
        doctor(&vip).only("wrong-source-on-failover").on("192.168.9.152");

        cluster.add_vip(2);
        for flags in [&vip, peer, &format!("{peer}:2380 --advertise 192.168.9.152")] {
            doctor(flags).only("wrong-source").is("error").on("192.168.9.152").says(VIP);
        }
        assert_eq!(cluster.san_rejections(), [""; 0]);
        cluster.join(2).start();
        eventually("the joiner gives up", || !cluster.members[2].is_running());

        assert!(Sourcepin::once(&host, "pin", "source: 192.168.9.152\noutbound:").success());
        doctor(&format!("{vip} {peer}")).only("protection-incomplete");
        cluster.members[2].start();
        cluster.members[2].wait_healthy();
    });
}

#[test]
fn the_wrong_nic_a_vip_and_an_absent_address_are_not_to_be_advertised() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["192.168.56.10/24"]);
        member.start_alone();
        let host = lab.host("joiner", &["192.168.56.11/24"]);
        host.attach("nat0", "nat", &["10.0.2.15/24"]);
        host.ip("route add default via 10.0.2.2");
        let with =
            |flags: &str| answered(|| doctor_on(&host, &format!("--peer 192.168.56.10 {flags}")));

        with("")
            .only("wrong-source")
            .is("warning")
            .says("would advertise 10.0.2.15")
            .says("192.168.56.11");
        let wrong_nic = with("--advertise 10.0.2.15");
        let fix = wrong_nic.only("wrong-source").is("error").flag("apiserver-advertise-address");
        assert_eq!(fix, "192.168.56.11");
        with("--advertise 192.168.56.11").assert_silent();
        with("--advertise 192.168.56.12").only("address-not-local").says("192.168.56.11");
        with("--vip 10.0.2.15").only("vip-as-identity").is("warning").says("192.168.56.11");
        with("--advertise 192.168.56.11 --peer 192.168.56.10:2382").only("peer-unreachable");
        // Beside a member's facts, the joiner's need no --peer.
        let save = |host, flags: &[&str]| {
            on_node(host, binary()).args(["doctor", "--save", "-"]).args(flags).run()
        };
        let facts = save(&host, &[]);
        explain(&facts).assert_clean();
        let members = save(&member.host, &["--etcd", member.manifest().to_str().unwrap()]);
        explain(facts + &members).get("wrong-source").on("10.0.2.15").says("192.168.56.11");

        let text = on_node(&host, binary()).args(["doctor", "--advertise", "192.168.56.11"]).run();
        assert_eq!(text, "No address fault is predicted for a join.\n");
    });
}

#[test]
fn the_address_that_is_assumed_is_the_one_that_kubeadm_chooses() {
    lab::run(|lab| {
        let cases: [&[&str]; 5] = [
            &["route add default via 10.0.2.2"],
            &[
                "route add default via 10.0.2.2 metric 200",
                "route add default via 10.0.1.2 metric 100",
            ],
            // kubeadm takes the device's first address, and not the route's source.
            &["address add 10.0.3.7/24 dev eth1", "route add default via 10.0.3.1 src 10.0.3.7"],
            &["address add fd00::7/64 dev eth1", "route add default via fd00::1"],
            &[
                "address flush dev eth1",
                "address add 10.9.9.9/32 dev lo",
                "route add default dev eth1",
            ],
        ];
        for (index, changes) in cases.into_iter().enumerate() {
            let host = lab.bare_host(&format!("node{index}"));
            host.attach("eth0", &format!("a{index}"), &["10.0.1.15/24"]);
            host.attach("eth1", &format!("b{index}"), &["10.0.2.15/24"]);
            changes.iter().for_each(|change| drop(host.ip(change)));
            let notes = doctor_on(&host, "").notes.concat();
            let mut kubeadm = on_node(&host, tool("kubeadm"));
            kubeadm.args("init phase etcd local --config".split(' ')).arg(host.write(
                "kubeadm.yaml",
                "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n\
                 nodeRegistration: {criSocket: 'unix:///run/none.sock'}\n---\n\
                 apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.34.0\n",
            ));
            kubeadm.run();
            let manifest =
                std::fs::read_to_string(host.path("etc/kubernetes/manifests/etcd.yaml")).unwrap();
            let url = manifest.split("--initial-advertise-peer-urls=https://").nth(1).unwrap();
            let chosen = url.split(":2380").next().unwrap().trim_matches(['[', ']']);
            assert!(notes.contains(&format!("predicted for {chosen},")), "{chosen}: {notes}");
        }
    });
}
