//! Finds every link that this node has, and tries it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::Survey;
use super::dial::{Call, Dialler, Outcome};
use super::verdict::{Tried, judge};
use crate::doctor::LinkRow;
use crate::doctor::facts::{Facts, Link, Member, is_wildcard, own_peer_urls};
use crate::doctor::rules::tunnel_for;
use crate::doctor::symptom::{Flaw, Obstacle, Side, Symptom};
use crate::etcd::{Settings, Url, san};
use crate::pki::{Certificate, Host};

/// There are three rounds: this member, the peers that are known, and those that they name.
const ROUND: Duration = Duration::from_millis(2800);
const MAX_LINKS: usize = 64;
/// Of this node's addresses, how many are looked up in DNS.
const MAX_LOOKED_UP: usize = 16;

struct Rounds<'a> {
    dialler: &'a Dialler<'a>,
    etcd: &'a Settings,
    facts: &'a Facts,
}

pub(super) async fn try_all(
    dialler: &Dialler<'_>,
    etcd: &Settings,
    survey: &mut Survey,
) -> Vec<LinkRow> {
    let rounds = Rounds { dialler, etcd, facts: &survey.facts };
    let (listed, listened) = rounds.endpoints();
    let ((mut tried, members, from_disk), endpoints, certified) = tokio::join!(
        rounds.cluster(),
        rounds.round(listed.iter().chain(&listened), Side::Client),
        rounds.certified()
    );
    let foreseen = match tried.iter().any(|it| !it.link.own) {
        true => None,
        false => rounds.first_peer(&tried, &certified).await,
    };
    tried.extend(endpoints);
    (survey.facts.members, survey.facts.certified) = (members, certified);
    if from_disk {
        survey.note("No member would give the member list, so it is the one in etcd's database, which may be out of date.");
    } else if survey.facts.members.is_empty() && own_peer_urls(etcd).next().is_some() {
        survey.note("The stored member list was not checked: no member would give it. Peers are those of --initial-cluster.");
    }
    if let Some((symptom, evidence)) = foreseen {
        survey.observe(symptom, evidence);
    }
    let row = |tried: Tried| {
        let is_dialled = match tried.link.side {
            // With no certificate it is `--peer-auto-tls`, which checks no names.
            Side::Peer => etcd.peer.cert.is_some(),
            Side::Client => listed.contains(&tried.link.url),
        };
        judge(dialler, tried, is_dialled, survey)
    };
    tried.into_iter().map(row).collect()
}

impl Rounds<'_> {
    /// The peer links, the stored member list, and whether that came from the disk.
    async fn cluster(&self) -> (Vec<Tried>, Vec<Member>, bool) {
        let mut tried = self.round(own_peer_urls(self.etcd), Side::Peer).await;
        let mut members = self.members_from(&tried);
        let stored = match (&self.etcd.data_dir, members.is_empty()) {
            (Some(folder), true) => crate::etcd::members::stored(folder)
                .into_iter()
                .flatten()
                .map(Member::from)
                .collect(),
            _ => Vec::new(),
        };
        let deadline = Instant::now() + ROUND;
        let first = self.peers(if members.is_empty() { &stored } else { &members });
        tried.extend(self.round(first.iter(), Side::Peer).await);
        if members.is_empty() {
            members = self.members_from(&tried);
        }
        if members.is_empty() {
            members = self.ask_from_own_address(&tried, deadline).await;
        }
        if members.is_empty() {
            let from_disk = !stored.is_empty();
            return (tried, stored, from_disk);
        }
        let peers = self.peers(&members);
        tried.retain(|it| it.link.own || peers.contains(&it.link.url));
        tried.extend(self.round(peers.iter().filter(|url| !first.contains(url)), Side::Peer).await);
        (tried, members, false)
    }

    /// The other members' URLs: stored or, failing that, in `--initial-cluster`.
    fn peers(&self, members: &[Member]) -> Vec<Url> {
        let stored = members.iter().flat_map(|it| it.peer_urls.iter().map(|url| (&it.name, url)));
        let initial = self
            .etcd
            .initial_cluster
            .iter()
            .filter(|_| members.is_empty())
            .map(|(name, url)| (name, url));
        let is_own = |name: &String, url: &Url| {
            self.etcd.name.as_ref() == Some(name)
                || own_peer_urls(self.etcd).any(|own| match own.host.is_loopback() {
                    false if url.host.is_loopback() => true,
                    _ => (&own.host, own.port) == (&url.host, url.port),
                })
        };
        stored
            .chain(initial)
            .filter(|(name, url)| !is_own(name, url))
            .map(|(_, url)| url.clone())
            .collect()
    }

    /// A list is not believed from a server that the CA does not vouch for.
    fn members_from(&self, tried: &[Tried]) -> Vec<Member> {
        let list = tried.iter().find_map(|it| self.believed(&it.outcome, &it.served));
        list.unwrap_or_default()
    }

    fn believed(&self, outcome: &Outcome, served: &[Certificate]) -> Option<Vec<Member>> {
        let credentials = self.dialler.credentials;
        let flaws = credentials.flaws_of_served(served, Side::Peer);
        let is_trusted =
            credentials.is_own(served) || flaws.iter().all(|(flaw, _)| *flaw != Flaw::Untrusted);
        match outcome {
            Outcome::Answered(members) if !members.is_empty() && is_trusted => {
                Some(members.iter().take(MAX_LINKS).cloned().collect())
            }
            _ => None,
        }
    }

    /// A peer that refuses the kernel's source may still tell the right one who the members are.
    async fn ask_from_own_address(&self, tried: &[Tried], deadline: Instant) -> Vec<Member> {
        let ask = async {
            let Link { url, address, source, .. } =
                &tried.iter().find(|it| matches!(it.outcome, Outcome::Dropped))?.link;
            let to = SocketAddr::new((*address)?, url.port);
            let own = self.own_address(to.ip()).await.filter(|own| Some(*own) != *source)?;
            let (outcome, served) = self
                .dialler
                .call(&Call { url, side: Side::Peer, to, bind: Some(own), via: None, deadline })
                .await;
            self.believed(&outcome, &served)
        };
        timeout_at(deadline, ask).await.ok().flatten().unwrap_or_default()
    }

    /// Those that clients are given, and one that etcd listens on, to see whether it runs.
    fn endpoints(&self) -> (Vec<Url>, Option<Url>) {
        let listed = self.facts.endpoint_lists.iter().flat_map(|list| &list.urls);
        let listed =
            listed.chain(&self.etcd.advertise_client_urls).filter(|url| !is_wildcard(&url.host));
        let listened =
            self.etcd.listen_client_urls.first().map(|url| match is_wildcard(&url.host) {
                true => Url { host: Host::new("127.0.0.1"), ..url.clone() },
                false => url.clone(),
            });
        (listed.cloned().collect(), listened)
    }

    async fn round(&self, urls: impl Iterator<Item = &Url>, side: Side) -> Vec<Tried> {
        let mut distinct: Vec<&Url> = Vec::new();
        for url in urls.take(MAX_LINKS) {
            if !distinct.contains(&url) {
                distinct.push(url);
            }
        }
        let deadline = Instant::now() + ROUND;
        join_all(distinct.into_iter().map(|url| self.try_one(url, side, deadline))).await
    }

    async fn try_one(&self, url: &Url, side: Side, deadline: Instant) -> Tried {
        let (kernel, resolver) = (self.dialler.kernel, self.dialler.resolver);
        let addresses =
            timeout_at(deadline, resolver.addresses(&url.host)).await.unwrap_or_default();
        // etcd listens on IPv4 for `localhost`.
        let address = addresses.into_iter().min_by_key(IpAddr::is_ipv6);
        let is_local =
            address.is_some_and(|it| it.is_loopback() || self.facts.node_with(it).is_some());
        let own = match side {
            Side::Peer => own_peer_urls(self.etcd).any(|own| own == url),
            Side::Client => is_local || self.etcd.advertise_client_urls.contains(url),
        };
        let mut link = Link {
            url: url.clone(),
            side,
            address,
            source: None,
            pinned: false,
            own,
            answered: None,
        };
        let Some(to) = address.map(|address| SocketAddr::new(address, url.port)) else {
            return Tried {
                link,
                outcome: Outcome::Unreachable(Obstacle::NoSuchName),
                served: vec![],
                acceptable: None,
                tunnel_fault: None,
            };
        };
        let tunnel = tunnel_for(self.etcd, url, self.facts.shim.tunnel);
        let is_bound = self.etcd.binds_peer_source && to.is_ipv4() || tunnel.is_some();
        let bind = match side == Side::Peer && is_bound {
            true => timeout_at(deadline, self.own_address(to.ip())).await.ok().flatten(),
            false => None,
        };
        link.source = bind.or(kernel.source(to).await);
        link.pinned = bind.is_some() || kernel.is_pinned(to).await;
        let is_checked = side == Side::Peer && url.tls && !is_local;
        let ruling = async {
            timeout_at(deadline, self.accepts(link.source.filter(|_| is_checked)?)).await.ok()?
        };
        let via = tunnel.filter(|_| side == Side::Peer && !own);
        let dial = async {
            let call = Call { url, side, to, bind, via, deadline };
            match self.dialler.call(&call).await {
                // A direct dial tells a dead peer from a faulty tunnel, and finds the other faults.
                (Outcome::NoTunnel { why, has_dialled }, _) => {
                    let direct = self.dialler.call(&Call { via: None, ..call }).await;
                    let is_peers_fault = has_dialled && matches!(direct.0, Outcome::Unreachable(_));
                    (direct, via.zip(Some(why)).filter(|_| !is_peers_fault))
                }
                answer => (answer, None),
            }
        };
        let (((outcome, served), tunnel_fault), acceptable) = tokio::join!(dial, ruling);
        link.answered = match outcome {
            Outcome::Answered(_) => Some(true),
            Outcome::Dropped | Outcome::Refused(_) => Some(false),
            _ => None,
        };
        Tried { link, outcome, served, acceptable, tunnel_fault }
    }

    /// `None` where peers ask for no certificate, or it cannot be read.
    async fn accepts(&self, source: IpAddr) -> Option<bool> {
        let is_asked_for = self.etcd.peer.ca.is_some()
            || self.etcd.peer.client_cert_auth
            || self.etcd.listen_peer_urls.is_empty();
        let certificate = self.dialler.credentials.dial_cert.as_ref().filter(|_| is_asked_for)?;
        Some(san::rule(&certificate.sans, source, self.dialler.resolver).await.accepts())
    }

    /// The address that sourcepin would pin, or that etcd would bind.
    async fn own_address(&self, toward: IpAddr) -> Option<IpAddr> {
        let found = join_all(
            own_peer_urls(self.etcd).map(|url| self.dialler.resolver.addresses(&url.host)),
        )
        .await;
        found
            .into_iter()
            .flatten()
            .find(|it| it.is_ipv4() == toward.is_ipv4() && self.facts.node_with(*it).is_some())
    }

    /// The node's addresses that peers should accept. DNS is asked only if no IP SAN is among them.
    async fn certified(&self) -> Vec<IpAddr> {
        let Some(certificate) = &self.dialler.credentials.dial_cert else { return Vec::new() };
        let usable =
            self.facts.nodes.iter().flat_map(|node| &node.addresses).filter(|own| own.is_usable());
        let (listed, others): (Vec<_>, Vec<_>) =
            usable.map(|own| own.address).partition(|it| certificate.sans.ips.contains(it));
        if !listed.is_empty() {
            return listed;
        }
        let vouched =
            async |address| (self.accepts(address).await == Some(true)).then_some(address);
        join_all(others.into_iter().take(MAX_LOOKED_UP).map(vouched))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// With no peer known, what the first one in the node's subnet would meet.
    async fn first_peer(&self, own: &[Tried], certified: &[IpAddr]) -> Option<(Symptom, String)> {
        let link = own.iter().map(|it| &it.link).find(|link| link.url.tls && !link.pinned)?;
        let address = link.address.filter(|it| !it.is_loopback())?;
        let peer = self.facts.node_with(address)?.neighbour_of(address)?;
        let source = self.dialler.kernel.source(SocketAddr::new(peer, link.url.port)).await?;
        let sans = (*self.dialler.credentials.dial_cert.as_ref()?.sans).clone();
        let is_refused = source != address && !sans.is_empty() && !certified.contains(&source);
        let evidence =
            format!("no peer is known; a dial to one at {peer} would leave from {source}");
        is_refused.then_some((
            Symptom::SourceRefused { source: Some(source), sans, ips_known: true },
            evidence,
        ))
    }
}
