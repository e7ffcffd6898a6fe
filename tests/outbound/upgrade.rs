//! The rules and routes that the first release left in the kernel.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use lab::{Host, Lab, Sourcepin};

use crate::support::*;

/// As `sourcepin pin` of commit ae6590a makes them on the node of [`node_of_first_release`].
const FIRST_RELEASE: &str = "\
    route add default dev eth0 table 2380 proto 238 scope global src 192.168.9.150 metric 1;
    route add fd00:9::/64 dev eth0 table 2380 proto 238 src fd00:9::150 metric 1;
    route add default via fd00:9::1 dev eth0 table 2380 proto 238 src fd00:9::150 metric 1;
    -6 route add throw fe80::/10 table 2380 proto 238 metric 1;
    -4 rule add pref 32765 from 0.0.0.0/32 iif lo ipproto tcp dport 2380 lookup 2380 proto 238;
    -6 rule add pref 32765 iif lo ipproto tcp dport 2380 lookup 2380 proto 238";

/// The node, and its routing from before it was pinned.
fn node_of_first_release(lab: &Lab) -> (Host, String) {
    let (node, _peer) = holder_and_peer(lab);
    let _far = far_peer(lab);
    ip(
        &node,
        "route add default via 192.168.0.1 src 192.168.9.153; route add default via fd00:9::1",
    );
    let before = routing(&node);
    assert_eq!(FAR.map(|to| source(&node, to)), [V4.vip, V6.vip]);
    ip(&node, FIRST_RELEASE);
    (node, before)
}

#[test]
fn they_are_replaced_with_no_gap() {
    lab::run(|lab| {
        let (node, _) = node_of_first_release(lab);
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            let dialler = scope.spawn(|| {
                while !done.load(Relaxed) {
                    let sources = [V4.peer, V6.peer, FAR[0], FAR[1]].map(|to| source(&node, to));
                    assert_eq!(sources, [V4.pin, V6.pin, V4.pin, V6.pin]);
                }
            });
            let upgrade = scope.spawn(|| Sourcepin::start(&node, &dual_config(&node, ""))).join();
            done.store(true, Relaxed);
            assert!(upgrade.is_ok() && dialler.join().is_ok());
        });
        assert!(!routing(&node).contains("proto 238"), "{}", routing(&node));
        assert_eq!(FAR.map(|to| source(&node, to)), [V4.pin, V6.pin]);
    });
}

#[test]
fn unpin_removes_them() {
    lab::run(|lab| {
        let (node, before) = node_of_first_release(lab);
        assert!(unpin(&node).success());
        assert_eq!(routing(&node), before);
    });
}
