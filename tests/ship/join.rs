//! The life of a master that holds the VIP, in a cluster that real kubeadm makes. It is one test,
//! since the cluster is slow to build.

use lab::kubeadm::{ControlPlane, wait};
use lab::{Run, VIP};

#[test]
fn a_vip_holder_joins_a_kubeadm_cluster() {
    lab::run(|lab| {
        let cluster = ControlPlane::init(lab);
        cluster.move_vip_to_second();
        pin_rescues_a_stuck_join(&cluster);
    });
}

fn pin_rescues_a_stuck_join(cluster: &ControlPlane) {
    let mut join = cluster.second.join_until_stuck();
    assert!(cluster.first.rejections().iter().any(|line| line.contains(VIP)));
    cluster.second.command(lab::binary()).arg("pin").run();
    wait("the join ends", || !join.is_running());
    assert!(join.wait_exit().success());
}
