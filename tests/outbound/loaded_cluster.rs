//! The VIP cluster under load, with real keepalived to move the VIP.

use std::time::Duration;

use crate::writer::{Client, Writer};
use lab::{Cluster, Host, Member, Process, Run, Sourcepin, VIP, eventually, eventually_some};

pub struct LoadedCluster {
    pub cluster: Cluster,
    pub writers: Vec<Writer>,
    /// The member that has the VIP.
    pub holder: usize,
    _keepaliveds: Vec<Process>,
}

/// What has gone wrong so far.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Disruptions {
    pub rejections: usize,
    /// Raft's term, which every election raises.
    pub term: u64,
    pub failed_writes: u64,
}

/// sourcepin beside `member`, with `outbound` in this mode.
pub fn start_sourcepin(member: &Member, mode: &str) -> Sourcepin {
    let rest = format!("vips: [{VIP}]\noutbound: {{mode: {mode}}}\nadmin:\n");
    Sourcepin::start(&member.host, &format!("version: 1\n{}{rest}", member.settings()))
}

/// Sends etcd's dials to sourcepin's tunnel, from its next start.
pub fn use_tunnel(member: &mut Member) {
    member.env("HTTPS_PROXY", "http://127.0.0.1:2390");
}

/// Rejections by the SAN rule. A forced redial may also cut a handshake short, which etcd logs alike.
pub fn san_rejections(member: &Member) -> usize {
    let is_san = |line: &&String| line.contains("does not match") || line.contains("is valid for");
    member.rejections().iter().filter(is_san).count()
}

impl LoadedCluster {
    /// Starts etcd first, then gives the VIP to the first member.
    pub fn start(mut cluster: Cluster) -> Self {
        cluster.start();
        let hosts = cluster.members.iter().map(|member| &member.host);
        let _keepaliveds = hosts.enumerate().map(|(at, host)| keepalived(host, at != 0)).collect();
        let writers = cluster.members.iter().map(Writer::start).collect();
        let loaded = Self { cluster, writers, holder: 0, _keepaliveds };
        loaded.wait_for_holder();
        loaded
    }

    /// Makes these members dial their peers afresh, as a restart or a network blip would. Without
    /// it, their sockets would date from before they held the VIP.
    ///
    /// Writes pause meanwhile: a cut stream loses the proposal in it, VIP or no VIP.
    pub fn force_redial(&self, members: &[usize], expect_streams: bool) {
        let _paused: Vec<_> = self.writers.iter().map(Writer::pause).collect();
        for &at in members {
            let host = &self.cluster.members[at].host;
            host.tool("ss").args(["-K", "dport = :2380"]).run();
        }
        for &at in members.iter().filter(|_| expect_streams) {
            // Two streams from each of two peers.
            eventually("the streams are back", || self.peer_sources(at).len() >= 4);
        }
        for member in &self.cluster.members {
            let mut client = Client::of(member);
            eventually("each member can write", || {
                (0..3).all(|_| client.put(Duration::from_secs(1)).is_ok())
            });
        }
    }

    /// Fails the holder's health check, so that keepalived gives the VIP to the next member.
    pub fn move_vip(&mut self) {
        let (old, new) = (self.holder, (self.holder + 1) % 3);
        set_fault(&self.cluster.members[new].host, false);
        set_fault(&self.cluster.members[old].host, true);
        self.holder = new;
        self.wait_for_holder();
    }

    /// The local address of each of a member's peer connections.
    pub fn peer_sources(&self, member: usize) -> Vec<String> {
        let mut command = self.cluster.members[member].host.tool("ss");
        let listing = command.args(["-Htn", "state", "established", "dport = :2380"]).run();
        let locals =
            listing.lines().filter_map(|line| line.split_whitespace().nth(2)?.split_once(':'));
        locals.map(|(address, _port)| address.to_owned()).collect()
    }

    pub fn disruptions(&self) -> Disruptions {
        let members = &self.cluster.members;
        Disruptions {
            rejections: members.iter().map(san_rejections).sum(),
            term: members.iter().map(term).max().unwrap(),
            failed_writes: self.writers.iter().map(Writer::failed).sum(),
        }
    }

    fn wait_for_holder(&self) {
        eventually("the VIP is on the next member alone", || {
            let mut members = self.cluster.members.iter().enumerate();
            members.all(|(at, member)| {
                member.host.ip("-4 address").contains(VIP) == (at == self.holder)
            })
        });
    }
}

fn term(member: &Member) -> u64 {
    eventually_some("the member gives its status", || {
        let status = member.etcdctl("endpoint status --write-out=json").finish().stdout;
        serde_json::from_str::<serde_json::Value>(&status).ok()?[0]["Status"]["raftTerm"].as_u64()
    })
}

fn keepalived(host: &Host, faulty: bool) -> Process {
    set_fault(host, faulty);
    let config = format!(
        "global_defs {{\n vrrp_version 3\n}}
         track_file fault {{\n file {fault}\n weight 0\n}}
         vrrp_instance etcd {{
           state BACKUP\n nopreempt\n interface eth0\n virtual_router_id 9\n advert_int 0.1
           virtual_ipaddress {{\n {VIP}/22\n}}
           track_file {{\n fault\n}}
         }}\n",
        fault = host.path("fault").display(),
    );
    let mut command = host.tool("keepalived");
    command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp"]);
    command.arg("--use-file").arg(host.write("keepalived.conf", config));
    command.arg("--pid").arg(host.path("keepalived.pid"));
    command.arg("--vrrp_pid").arg(host.path("vrrp.pid"));
    command.background(&format!("keepalived on {}", host.name))
}

fn set_fault(host: &Host, faulty: bool) {
    host.write("fault", if faulty { "1\n" } else { "0\n" });
}
