//! Each random node is built twice, with and without sourcepin, and both live through the same
//! events. The one without is the oracle.
//!
//! `SEEDS=FIRST..END` chooses other seeds.

mod layout;
mod world;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use lab::{Lab, Sourcepin, eventually};

use self::layout::{Check, Layout, Target};
use self::world::{Dial, World};
use crate::support::{EtcdSettings, routing, seeds};

const EVENTS: usize = 5;
/// The seeds mostly wait, so this many run at once.
const THREADS: usize = 12;
/// Time for sourcepin to react to an event, so that a harmful reaction is seen.
const REACTION: Duration = Duration::from_millis(350);
/// Time for a repair on a loaded machine. It is shorter than the lease of an IPv6 copy.
const REPAIR: Duration = Duration::from_secs(15);
const ROUTER_LIFETIME: u64 = 3;

/// How often each thing was seen, to show that the seeds try what they should.
type Counts = BTreeMap<String, usize>;

#[derive(Debug, Clone, Copy)]
enum Event {
    Renew(usize),
    BounceLink(usize),
    MoveVip,
    ExpireRouter,
    KillOrRestart,
}

#[test]
fn whatever_works_without_sourcepin_works_with_it_and_no_member_is_dialled_from_a_vip() {
    lab::run(|lab| {
        let seeds = seeds(0..36);
        let (queue, counts) = (Mutex::new(seeds.clone()), Mutex::new(Counts::new()));
        let next = || queue.lock().unwrap().next();
        let work = || {
            let failures = std::iter::from_fn(next).filter_map(|seed| {
                let failure = try_seed(lab, seed, &counts).err()?;
                eprintln!("seed {seed}: {failure}");
                Some(seed)
            });
            failures.collect::<Vec<_>>()
        };
        let failed: Vec<u64> = thread::scope(|scope| {
            let workers: Vec<_> = (0..THREADS).map(|_| scope.spawn(work)).collect();
            workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
        });
        let counts = counts.into_inner().unwrap();
        println!("seeds {seeds:?}: {counts:?}");
        assert!(failed.is_empty(), "{} seeds failed: {failed:?}", failed.len());
        for seen in ["works in both", "works only with sourcepin", "moved off a VIP"] {
            assert!(seeds.start != 0 || counts.contains_key(seen), "no dial {seen}");
        }
    });
}

fn try_seed(lab: &Lab, seed: u64, counts: &Mutex<Counts>) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    let layout = Layout::random(&mut rng);
    let mut pair = Pair {
        without: World::build(lab, &format!("without{seed}"), &layout),
        with: World::build(lab, &format!("with{seed}"), &layout),
        layout: &layout,
        sourcepin: None,
        holds_vip: layout.vip.is_held_at_first,
        kept_open: Vec::new(),
        counts,
    };
    let mut played = vec![Event::KillOrRestart];
    played.extend((0..EVENTS).map(|_| {
        let nic = rng.usize(..layout.nics.len());
        let (renew, bounce, vip) = (Event::Renew(nic), Event::BounceLink(nic), Event::MoveVip);
        rng.choice([renew, bounce, vip, vip, Event::ExpireRouter, Event::KillOrRestart]).unwrap()
    }));
    for (at, event) in played.iter().enumerate() {
        pair.play(*event, &mut rng).and_then(|()| pair.compare()).map_err(|failure| {
            let log = pair.sourcepin.as_ref().map(|it| it.stderr()).unwrap_or_default();
            let state = pair.with.node.ip("-brief address") + &routing(&pair.with.node);
            format!("{failure}\nafter {:?}\n{layout:?}\n{state}{log}", &played[..=at])
        })?;
    }
    Ok(())
}

struct Pair<'a> {
    layout: &'a Layout,
    without: World<'a>,
    with: World<'a>,
    sourcepin: Option<Sourcepin>,
    holds_vip: bool,
    /// Connections of the node with sourcepin that are not from the VIP.
    kept_open: Vec<Dial>,
    counts: &'a Mutex<Counts>,
}

impl<'a> Pair<'a> {
    fn play(&mut self, event: Event, rng: &mut Rng) -> Result<(), String> {
        match event {
            Event::Renew(nic) => {
                self.on_both(|world| world.set_address(nic, false));
                sleep(REACTION);
                self.on_both(|world| world.set_address(nic, true));
                self.on_both(World::restore_routes);
            }
            Event::BounceLink(nic) => {
                self.on_both(|world| world.set_link(nic, "down"));
                sleep(REACTION * u32::from(rng.bool()));
                self.on_both(|world| world.set_link(nic, "up"));
                self.on_both(World::restore_routes);
            }
            Event::MoveVip => {
                self.holds_vip = !self.holds_vip;
                self.on_both(|world| world.set_vip(self.holds_vip));
                self.on_both(World::restore_routes);
            }
            Event::ExpireRouter => {
                self.on_both(|world| world.prefer_second_gateway(ROUTER_LIFETIME));
                let expiry = Instant::now() + Duration::from_secs(ROUTER_LIFETIME);
                sleep(REACTION);
                if rng.bool() {
                    self.sourcepin = None;
                }
                if self.layout.is_ipv6 {
                    sleep(expiry.saturating_duration_since(Instant::now()));
                }
                self.on_both(World::end_second_gateway);
                self.compare()?;
                self.on_both(World::revive_second_gateway);
            }
            Event::KillOrRestart if self.sourcepin.is_some() => self.sourcepin = None,
            Event::KillOrRestart => self.start(),
        }
        Ok(())
    }

    fn on_both(&self, change: impl Fn(&World<'a>)) {
        [&self.without, &self.with].into_iter().for_each(change);
    }

    fn start(&mut self) {
        let layout = self.layout;
        let targets = layout.targets();
        let members = targets.iter().filter(|target| target.is_member);
        let settings = EtcdSettings {
            advertised: layout.pin(),
            members: members.map(|member| member.address).collect(),
            certified: layout.is_certificate_readable.then(|| layout.certified.clone()),
            skips_check: layout.check == Check::SkippedByFlag,
            uses_tls: layout.check != Check::PlainHttp,
        };
        let vips = [layout.vip.address.addr()].into_iter().filter(|_| layout.vip.is_declared);
        let vips: Vec<String> = vips.map(|vip| vip.to_string()).collect();
        let config = settings.config(&self.with.node) + &format!("vips: {vips:?}\n");
        let sourcepin = Sourcepin::spawn(&self.with.node, &config);
        eventually("sourcepin has made a pass", || sourcepin.stderr().contains("pinned"));
        self.sourcepin = Some(sourcepin);
    }

    fn compare(&mut self) -> Result<(), String> {
        if self.sourcepin.is_some() {
            sleep(REACTION);
        }
        if let Some(cut) = self.kept_open.iter().find(|it| it.socket.peer_addr().is_err()) {
            return Err(format!("a connection from {:?} was destroyed", cut.source));
        }
        let began = Instant::now();
        let (without, with) = loop {
            let (without, with) = (self.without.dial_all(), self.with.dial_all());
            match self.first_breach(&without, &with) {
                None => break (without, with),
                Some(breach) if began.elapsed() > REPAIR => return Err(breach),
                Some(_) => sleep(REACTION),
            }
            self.on_both(World::forget_neighbours);
        };
        self.count(&without, &with);
        let vip = Some(self.layout.vip.address.addr());
        self.kept_open =
            with.into_iter().filter(|it| it.is_connected && it.source != vip).collect();
        Ok(())
    }

    fn first_breach(&self, without: &[Dial], with: &[Dial]) -> Option<String> {
        let is_ready = self.sourcepin.as_ref().is_some_and(|sourcepin| {
            sourcepin.host.get(&sourcepin.admin, "/readyz").is_ok_and(|it| it.status == 200)
        });
        let vip = Some(self.layout.vip.address.addr());
        let dials = self.layout.targets().into_iter().zip(without.iter().zip(with));
        dials.into_iter().find_map(|(target, (without, with))| {
            let to = SocketAddr::new(target.address, 2380);
            let is_worse = self.works(target, without) && !self.works(target, with);
            if is_worse && !self.is_documented_limit(target, without) {
                let (before, now) = (without.source, with.source);
                Some(format!("{to} works from {before:?} without sourcepin, and not from {now:?}"))
            } else if is_ready && target.is_member && with.source == vip {
                Some(format!("sourcepin is ready, and the member {to} is dialled from the VIP"))
            } else {
                None
            }
        })
    }

    fn works(&self, target: Target, dial: &Dial) -> bool {
        dial.is_connected && dial.source.is_some_and(|source| self.layout.accepts(target, source))
    }

    /// On a second network, the certificate lists the VIP but not the node's own address, and
    /// sourcepin cannot act on that: it is down, or cannot read the certificate.
    fn is_documented_limit(&self, target: Target, without: &Dial) -> bool {
        let layout = self.layout;
        let nic = &layout.nics[layout.vip.nic];
        without.source == Some(layout.vip.address.addr())
            && nic.network != 0
            && !layout.accepts(target, nic.address.addr())
            && (self.sourcepin.is_none() || !layout.is_certificate_readable)
    }

    fn count(&self, without: &[Dial], with: &[Dial]) {
        let mut counts = self.counts.lock().unwrap();
        let mut count = |what: &str| *counts.entry(what.to_owned()).or_default() += 1;
        let vip = Some(self.layout.vip.address.addr());
        for (target, (without, with)) in
            self.layout.targets().into_iter().zip(without.iter().zip(with))
        {
            count(match (self.works(target, without), self.works(target, with)) {
                (true, true) => "works in both",
                (false, true) => "works only with sourcepin",
                (true, false) => "meets the documented limit",
                (false, false) => "works in neither",
            });
            if without.source == vip && with.source != vip {
                count("moved off a VIP");
            }
        }
    }
}
