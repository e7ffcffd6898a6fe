//! A new three-member etcd cluster, arranged as a contender needs it.

use std::fs;

use socket2::SockRef;

use super::circuit::prepare;
use crate::contender::Contender;
use crate::grpc::Channel;
use crate::relay::{self, Job, Work};
use crate::rig::{Rig, use_reno};
use lab::{ADDRESSES, Ca, Cluster, Host, Member, Process, Sourcepin, TlsClient};
use lab::{VIP, Version};

/// The first member leads, holds the VIP if there is one, and serves the clients.
const LEADER: &str = ADDRESSES[0];
const CLIENT: &str = "192.168.9.10";

pub struct Site<'a> {
    /// One on each member, for `route` and `tunnel`.
    pub shims: Vec<Sourcepin>,
    rig: &'a Rig<'a>,
    cluster: Cluster,
    relay: Option<Process>,
    client: Host,
    tls: TlsClient,
}

impl<'a> Site<'a> {
    pub fn start(rig: &'a Rig, contender: Contender) -> Self {
        let mut hosts = hosts(rig, contender);
        let client = hosts.pop().unwrap();
        let nodes: Vec<_> = hosts.into_iter().zip(ADDRESSES).collect();
        let mut cluster = Cluster::on(&nodes, Ca::new("etcd-ca"), Version::V3_5);
        cluster.set_founders(..);
        for member in &mut cluster.members {
            remove_data(member);
            member.set("election-timeout", "20000").set("initial-election-tick-advance", "false");
        }
        cluster.members[0]
            .set("election-timeout", rig.sizes.election_timeout_ms.to_string())
            .set("initial-election-tick-advance", "true");
        let members = cluster.members.iter_mut();
        let shims = members.filter_map(|member| shim(rig, contender, member)).collect();
        cluster.start();

        let leader = &cluster.members[0];
        let job = Job {
            host: &leader.host,
            address: LEADER,
            upstream: "127.0.0.1:2379",
            work: Work::Passthrough,
            core: None,
        };
        let relayed = contender == Contender::Sourcepin || contender.is_peer();
        let relay = relayed.then(|| job.start(rig, contender));
        let tls = TlsClient::new(&leader.ca, Some(&leader.client)).alpn(&["h2"]);
        Self { shims, rig, cluster, relay, client, tls }
    }

    /// Runs `load` on the clients' host, and then checks that the cluster was as described.
    pub fn run<T: Send>(self, load: impl FnOnce(&Self) -> T + Send) -> T {
        let result = self.client.enter(|| load(&self));
        assert_eq!(self.cluster.leader(), Some(0), "the first member leads");
        let mut rejections = self.cluster.rejections();
        rejections.retain(|line| line.contains(VIP));
        assert_eq!(rejections, Vec::<String>::new(), "no member dials from the VIP");
        result
    }

    pub fn channel(&self) -> Channel {
        let port = if self.relay.is_some() { relay::PORT } else { 2379 };
        let tcp = std::net::TcpStream::connect((LEADER, port)).unwrap();
        prepare(&SockRef::from(&tcp), self.rig.sizes.patience);
        Channel::new(self.tls.handshake(tcp, LEADER).unwrap())
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        // The data is in memory.
        self.cluster.members.iter().for_each(remove_data);
    }
}

fn remove_data(member: &Member) {
    let _ = fs::remove_dir_all(member.host.path("data"));
}

/// Three members' hosts and the clients'. A pin outlives sourcepin, so contenders share none.
fn hosts(rig: &Rig, contender: Contender) -> Vec<Host> {
    let make = || {
        let bridge = format!("lan{}", contender as u8);
        let host = |(index, address)| {
            let host = rig.lab.bare_host(&format!("{bridge}-{index}"));
            use_reno(&host);
            host.attach("eth0", &bridge, &[&format!("{address}/16 metric 100")]);
            if address == LEADER && mode(contender).is_some() {
                host.ip(&format!("address add {VIP}/22 dev eth0"));
            }
            host
        };
        ADDRESSES.into_iter().chain([CLIENT]).enumerate().map(host).collect()
    };
    rig.networks.lock().unwrap().entry(contender).or_insert_with(make).clone()
}

/// As it is deployed: with records and the admin listener on.
fn shim(rig: &Rig, contender: Contender, member: &mut Member) -> Option<Sourcepin> {
    let mode = mode(contender)?;
    if contender == Contender::Tunnel {
        member.env("HTTPS_PROXY", "http://127.0.0.1:2390");
    }
    let settings = member.settings();
    let config =
        format!("version: 1\nvips: [{VIP}]\n{settings}outbound: {{mode: {mode}}}\nadmin:\n");
    let shim = Sourcepin::spawn_with(&member.host, member.host.command(&rig.sourcepin), &config);
    shim.wait_ready();
    Some(shim)
}

fn mode(contender: Contender) -> Option<&'static str> {
    match contender {
        Contender::Route => Some("route"),
        Contender::Tunnel => Some("tunnel"),
        _ => None,
    }
}
