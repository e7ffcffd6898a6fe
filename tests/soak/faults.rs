//! Each fault is injected on one member, lasts a few seconds, and is then undone.

use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use crate::deployment::{Deployment, PASSTHROUGH_PORT, RESTARTED, TERMINATE_PORT};
use lab::{ADDRESSES, Run, Signal, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    EtcdKilled,
    EtcdFrozen,
    Partition,
    VipMoved,
    AddressRemoved,
    LinkBounced,
    SocketsDestroyed,
    Reload,
    BadConfig,
    CertificateRotated,
    UnfinishedOpenings,
    SourcepinFrozen,
    SourcepinKilled,
    SourcepinStopped,
}

use Fault::*;

impl Fault {
    /// Every fault in a random order, over and over, so that all parts of a run are alike.
    pub fn endless(mut rng: Rng) -> impl Iterator<Item = Self> {
        let round = move || {
            let mut faults = [
                EtcdKilled,
                EtcdFrozen,
                Partition,
                VipMoved,
                AddressRemoved,
                LinkBounced,
                SocketsDestroyed,
                Reload,
                BadConfig,
                CertificateRotated,
                UnfinishedOpenings,
                SourcepinFrozen,
                SourcepinKilled,
                SourcepinStopped,
            ];
            rng.shuffle(&mut faults);
            faults
        };
        std::iter::repeat_with(round).flatten()
    }

    /// Returns the member that it chose.
    pub fn inject(self, deployment: &mut Deployment, rng: &mut Rng) -> usize {
        let target = match self {
            SourcepinKilled | SourcepinStopped => RESTARTED,
            // These take the route away for a moment, in which a holder of the VIP would dial from it.
            VipMoved | AddressRemoved | LinkBounced => {
                (deployment.vip_holder + rng.usize(1..3)) % 3
            }
            _ => rng.usize(..3),
        };
        let lasts = Duration::from_millis(rng.u64(500..6000));
        let host = deployment.cluster.members[target].host.clone();
        let destroy_sockets = |filter: &str| host.tool("ss").args(["-tK", filter]).run();
        match self {
            EtcdKilled => {
                deployment.cluster.members[target].stop();
                sleep(lasts);
                deployment.cluster.members[target].start();
            }
            EtcdFrozen | SourcepinFrozen => {
                let etcd = deployment.cluster.members[target].process();
                let process =
                    if self == EtcdFrozen { etcd } else { &deployment.sourcepins[target] };
                process.signal(Signal::SIGSTOP);
                sleep(lasts);
                process.signal(Signal::SIGCONT);
            }
            Partition => {
                host.nft("table inet cut { chain in { type filter hook input priority 0; iifname eth0 drop; }; }");
                sleep(lasts);
                host.nft("delete table inet cut");
            }
            VipMoved => {
                deployment.cluster.remove_vip(deployment.vip_holder);
                deployment.cluster.add_vip(target);
                deployment.vip_holder = target;
                // Only a fresh dial could pick the VIP as its source.
                destroy_sockets("dport = :2380");
            }
            AddressRemoved => {
                host.ip(&format!("address del {}/16 dev eth0", ADDRESSES[target]));
                sleep(lasts);
                host.ip(&format!("address add {}/16 metric 100 dev eth0", ADDRESSES[target]));
            }
            LinkBounced => {
                host.ip("link set eth0 down");
                sleep(lasts);
                host.ip("link set eth0 up");
            }
            SocketsDestroyed => drop(destroy_sockets("dport = :2379 or dport = :2380")),
            Reload => reload(deployment, target, "success", |deployment| {
                deployment.sourcepins[target]
                    .rewrite(&deployment.config(target, rng.usize(5_000..10_000)));
            }),
            BadConfig => {
                reload(deployment, target, "failure", |deployment| {
                    deployment.sourcepins[target].rewrite("listeners: [")
                });
                sleep(lasts);
                deployment.sourcepins[target].rewrite(&deployment.config(target, 10_000));
            }
            CertificateRotated => {
                reload(deployment, target, "success", |deployment| {
                    deployment.issue_front_certificate(target)
                });
            }
            UnfinishedOpenings => {
                let hello = deployment.tls().hello(ADDRESSES[target]);
                let open = |port| {
                    let mut tcp =
                        deployment.clients.connect(&format!("{}:{port}", ADDRESSES[target]))?;
                    tcp.write_all(&hello[..rng.usize(..hello.len())]).map(|()| tcp)
                };
                let _held: Vec<_> =
                    [PASSTHROUGH_PORT, TERMINATE_PORT].repeat(100).into_iter().map(open).collect();
                sleep(lasts);
            }
            SourcepinKilled | SourcepinStopped => {
                let sourcepin = &mut deployment.sourcepins[target];
                sourcepin.signal(if self == SourcepinKilled {
                    Signal::SIGKILL
                } else {
                    Signal::SIGTERM
                });
                assert_eq!(sourcepin.wait_exit().success(), self == SourcepinStopped);
                sleep(lasts);
                deployment.sourcepins[target] = deployment.spawn_sourcepin(target);
            }
        }
        target
    }
}

/// Makes a change to files, and waits until sourcepin has noticed it by itself.
fn reload(deployment: &Deployment, target: usize, result: &str, change: impl FnOnce(&Deployment)) {
    let count = || {
        deployment.sourcepins[target]
            .metric(&format!("sourcepin_reloads_total{{result=\"{result}\"}}"))
    };
    let before = count();
    change(deployment);
    eventually(&format!("a reload ends in {result}"), || count() > before);
}
