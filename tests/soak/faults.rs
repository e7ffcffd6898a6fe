//! Each fault strikes one member, lasts a few seconds, and is then undone.

use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use crate::site::{PASSTHROUGH_PORT, RESTARTED, Site, TERMINATE_PORT};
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

    /// Returns the member that it struck.
    pub fn strike(self, site: &mut Site, rng: &mut Rng) -> usize {
        let victim = match self {
            SourcepinKilled | SourcepinStopped => RESTARTED,
            // These take the route away for a moment, in which a holder of the VIP would dial from it.
            VipMoved | AddressRemoved | LinkBounced => (site.vip_holder + rng.usize(1..3)) % 3,
            _ => rng.usize(..3),
        };
        let lasts = Duration::from_millis(rng.u64(500..6000));
        let host = site.cluster.members[victim].host.clone();
        let destroy_sockets = |filter: &str| host.tool("ss").args(["-tK", filter]).run();
        match self {
            EtcdKilled => {
                site.cluster.members[victim].stop();
                sleep(lasts);
                site.cluster.members[victim].start();
            }
            EtcdFrozen | SourcepinFrozen => {
                let etcd = site.cluster.members[victim].process();
                let process = if self == EtcdFrozen { etcd } else { &site.shims[victim] };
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
                site.cluster.remove_vip(site.vip_holder);
                site.cluster.add_vip(victim);
                site.vip_holder = victim;
                // Only a fresh dial could pick the VIP as its source.
                destroy_sockets("dport = :2380");
            }
            AddressRemoved => {
                host.ip(&format!("address del {}/16 dev eth0", ADDRESSES[victim]));
                sleep(lasts);
                host.ip(&format!("address add {}/16 metric 100 dev eth0", ADDRESSES[victim]));
            }
            LinkBounced => {
                host.ip("link set eth0 down");
                sleep(lasts);
                host.ip("link set eth0 up");
            }
            SocketsDestroyed => drop(destroy_sockets("dport = :2379 or dport = :2380")),
            Reload => reload(site, victim, "success", |site| {
                site.shims[victim].rewrite(&site.config(victim, rng.usize(5_000..10_000)));
            }),
            BadConfig => {
                reload(site, victim, "failure", |site| site.shims[victim].rewrite("listeners: ["));
                sleep(lasts);
                site.shims[victim].rewrite(&site.config(victim, 10_000));
            }
            CertificateRotated => {
                reload(site, victim, "success", |site| site.issue_front_certificate(victim));
            }
            UnfinishedOpenings => {
                let hello = site.tls().hello(ADDRESSES[victim]);
                let open = |port| {
                    let mut tcp = site.clients.connect(&format!("{}:{port}", ADDRESSES[victim]))?;
                    tcp.write_all(&hello[..rng.usize(..hello.len())]).map(|()| tcp)
                };
                let _held: Vec<_> =
                    [PASSTHROUGH_PORT, TERMINATE_PORT].repeat(100).into_iter().map(open).collect();
                sleep(lasts);
            }
            SourcepinKilled | SourcepinStopped => {
                let shim = &mut site.shims[victim];
                shim.signal(if self == SourcepinKilled {
                    Signal::SIGKILL
                } else {
                    Signal::SIGTERM
                });
                assert_eq!(shim.wait_exit().success(), self == SourcepinStopped);
                sleep(lasts);
                site.shims[victim] = site.spawn_shim(victim);
            }
        }
        victim
    }
}

/// Makes a change to files, and waits until sourcepin has noticed it by itself.
fn reload(site: &Site, victim: usize, result: &str, change: impl FnOnce(&Site)) {
    let count =
        || site.shims[victim].metric(&format!("sourcepin_reloads_total{{result=\"{result}\"}}"));
    let before = count();
    change(site);
    eventually(&format!("a reload ends in {result}"), || count() > before);
}
