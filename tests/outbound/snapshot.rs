//! A snapshot travels on a connection of its own, which the leader dials when it is needed.

use std::time::Duration;

use crate::loaded_cluster::{san_rejections, start_sourcepin, use_tunnel};
use crate::writer::Client;
use lab::{Cluster, Member, Run, Version, check, eventually, eventually_some};

/// Leaves the third member stopped, behind the others' logs. Gives the VIP to the leader.
fn leave_one_behind(cluster: &mut Cluster) -> usize {
    cluster.members.iter_mut().for_each(|member| _ = member.set("snapshot-count", "10"));
    cluster.start();
    cluster.members[2].stop();
    let mut client = Client::of(&cluster.members[0]);
    for _ in 0..40 {
        eventually("a write succeeds", || client.put(Duration::from_secs(1)).is_ok());
    }
    // A running member keeps 5,000 entries beyond its snapshot. A restarted one keeps none.
    cluster.members[..2].iter_mut().for_each(Member::start);
    cluster.members[..2].iter().for_each(Member::wait_healthy);
    let leader = eventually_some("there is a leader", || cluster.leader());
    cluster.add_vip(leader);
    leader
}

fn has_the_write(member: &Member) -> bool {
    member.etcdctl("get k --consistency=s --command-timeout=1s --dial-timeout=1s").finish().stdout
        == "k\nv\n"
}

#[track_caller]
fn wait_for_snapshot(cluster: &Cluster, leader: usize) {
    eventually("the leader sends a snapshot", || {
        cluster.members[leader].metric("etcd_network_snapshot_send_success") >= Some(1.0)
    });
    eventually("the member catches up", || has_the_write(&cluster.members[2]));
}

#[test]
fn a_leader_with_the_vip_sends_a_snapshot_by_the_route() {
    lab::run(|lab| {
        let mut cluster = Cluster::new(lab, Version::V3_5);
        let leader = leave_one_behind(&mut cluster);
        cluster.members[2].start();
        eventually("the snapshot is rejected", || {
            let failures = cluster.members[leader].metric("etcd_network_snapshot_send_failures");
            failures >= Some(1.0) && san_rejections(&cluster.members[2]) > 0
        });
        assert!(!has_the_write(&cluster.members[2]));

        let _sourcepin = start_sourcepin(&cluster.members[leader], "route");
        wait_for_snapshot(&cluster, leader);
    });
}

#[test]
fn a_leader_with_the_vip_sends_a_snapshot_through_the_tunnel() {
    lab::run(|lab| {
        let mut cluster = Cluster::new(lab, Version::V3_5);
        cluster.members.iter_mut().for_each(use_tunnel);
        let sourcepins: Vec<_> =
            cluster.members.iter().map(|member| start_sourcepin(member, "tunnel")).collect();
        let leader = leave_one_behind(&mut cluster);
        cluster.members[2].start();
        wait_for_snapshot(&cluster, leader);

        assert_eq!(cluster.members.iter().map(san_rejections).sum::<usize>(), 0);
        sourcepins[leader].record_where("a dial that would have been rejected", |record| {
            record["event"] == "open"
                && record["upstream"] == "192.168.9.152:2380"
                && check(record, "original_source_san")["verdict"] == "fail"
        });
    });
}
