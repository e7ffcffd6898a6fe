//! Three-member clusters that run side by side, one for each contender.

use std::{fs, thread};

use lab::{ADDRESSES, Ca, Cluster, Member, Sourcepin, TlsClient, VIP, Version};

use super::grpc::Channel;
use crate::bench::{Bench, at_once, cpu_shares};
use crate::contender::Contender;
use crate::machine::resident_mib;
use crate::results::{Row, Target};

const PUTS_AT_ONCE: usize = 32;

/// The first member leads, serves the client and, where there is a sourcepin, holds the VIP.
struct RunningCluster {
    cluster: Cluster,
    sourcepins: Vec<Sourcepin>,
    client: Channel,
}

/// The CPU of all three members and their sourcepins.
pub fn cpu_per_put(bench: &Bench) -> Vec<Row> {
    let measure = |(mode, most)| {
        let title = format!("etcd's CPU a put, with `{mode}`");
        let row = Row::new(&title, "µs", Target::Ratio(most));
        bench.rounds(7, &[Contender::Without], [row], |contenders| {
            let mut clusters = at_once(contenders, |&it| RunningCluster::start(bench, it, mode));
            let put = |it: &mut RunningCluster| it.client.put(PUTS_AT_ONCE);
            let costs = bench.cpu_per_unit(&mut clusters, RunningCluster::processes, put);
            clusters.into_iter().for_each(RunningCluster::check_and_remove);
            costs
        })
    };
    [("route", 1.02), ("tunnel", 1.1)].into_iter().flat_map(measure).collect()
}

/// The sourcepin on the VIP's holder, beside an idle cluster.
pub fn at_rest(bench: &Bench) -> Vec<Row> {
    let rows = [
        Row::new("`route` at rest: CPU", "% of a core", Target::Limit(0.2)).in_readme(),
        Row::new("`route` at rest: memory", "MiB", Target::Limit(8.0)).in_readme(),
    ];
    bench.rounds(1, &[], rows, |contenders| {
        let clusters = at_once(contenders, |&it| RunningCluster::start(bench, it, "route"));
        let holders: Vec<_> = clusters.iter().map(|it| it.sourcepins[0].pid()).collect();
        // sourcepin reads the socket table more often for some seconds after the cluster has formed.
        thread::sleep(bench.window * 8);
        let shares = cpu_shares(&holders, || thread::sleep(bench.window * 10));
        let figures = shares.into_iter().zip(holders).map(|(cpu, pid)| [cpu, resident_mib(pid)]);
        let figures = figures.collect();
        clusters.into_iter().for_each(RunningCluster::check_and_remove);
        figures
    })
}

impl RunningCluster {
    fn start(bench: &Bench, contender: Contender, mode: &str) -> Self {
        let nodes = ADDRESSES.map(|address| (bench.new_host(), address));
        for (host, address) in &nodes {
            host.attach("eth0", &nodes[0].0.name, &[&format!("{address}/16 metric 100")]);
        }
        let ca = Ca::new(&format!("{}-ca", nodes[0].0.name));
        let mut cluster = Cluster::on(&nodes, ca, Version::V3_5);
        for follower in &mut cluster.members[1..] {
            follower.set("election-timeout", "30000").set("initial-election-tick-advance", "false");
        }
        cluster.members[0].set("election-timeout", bench.size("1000", "5000"));
        let mut sourcepins = Vec::new();
        if let Some(binary) = bench.binaries.get(&contender) {
            cluster.add_vip(0);
            for member in &mut cluster.members {
                if mode == "tunnel" {
                    member.env("HTTPS_PROXY", "http://127.0.0.1:2390");
                }
                let (settings, host) = (member.settings(), &member.host);
                let config = format!(
                    "version: 1\nvips: [{VIP}]\n{settings}outbound: {{mode: {mode}}}\nadmin:\n"
                );
                sourcepins.push(Sourcepin::spawn_with(host, host.command(binary), &config));
            }
            sourcepins.iter().for_each(Sourcepin::wait_ready);
        }
        cluster.start();
        let leader = &cluster.members[0];
        let tls = TlsClient::new(&leader.ca, Some(&leader.client)).alpn(&["h2"]);
        let tcp = leader.host.connect("127.0.0.1:2379").unwrap();
        let client = Channel::new(tls.handshake(tcp, "127.0.0.1").unwrap());
        Self { cluster, sourcepins, client }
    }

    fn processes(&self) -> Vec<u32> {
        let members = self.cluster.members.iter().map(|member| member.process().pid());
        members.chain(self.sourcepins.iter().map(|sourcepin| sourcepin.pid())).collect()
    }

    fn check_and_remove(mut self) {
        assert_eq!(self.cluster.leader(), Some(0), "the first member leads");
        assert_eq!(self.cluster.san_rejections(), [""; 0], "no member dials from the VIP");
        self.cluster.members.iter_mut().for_each(Member::stop);
        // The data is in memory.
        for member in &self.cluster.members {
            fs::remove_dir_all(member.host.path("data")).unwrap();
        }
    }
}
