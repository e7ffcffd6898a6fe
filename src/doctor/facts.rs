//! All that the rules may look at.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::network::{Node, Vip};
use super::symptom::{CertFile, Event, Role, Side};
use crate::etcd::{Settings, Url};
use crate::pki::Host;

#[derive(Debug, Default)]
pub(super) struct Facts {
    /// The facts are one node's at one moment: `nodes[0]` runs `etcds[0]`. Text can mix nodes and
    /// times, so less follows from it.
    pub(super) live: bool,
    pub(super) nodes: Vec<Node>,
    pub(super) etcds: Vec<Settings>,
    pub(super) certificates: Vec<CertFile>,
    /// Addresses that a certificate is known to cover, as an IP SAN or by way of DNS.
    pub(super) certified: Vec<IpAddr>,
    /// The stored member list.
    pub(super) members: Vec<Member>,
    pub(super) vips: Vec<Vip>,
    pub(super) endpoint_lists: Vec<EndpointList>,
    /// The address in OpenShift's `etcd-bootstrap` annotation.
    pub(super) bootstrap: Option<IpAddr>,
    /// The dials that `doctor` looked up and made.
    pub(super) links: Vec<Link>,
    pub(super) events: Vec<Event>,
    pub(super) shim: Shim,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Member {
    pub(super) id: Option<u64>,
    /// Empty until the member has started.
    pub(super) name: String,
    pub(super) peer_urls: Vec<Url>,
    pub(super) client_urls: Vec<Url>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct EndpointList {
    /// Such as `--etcd-servers`.
    pub(super) name: &'static str,
    pub(super) urls: Vec<Url>,
}

#[derive(Debug, Clone)]
pub(super) struct Link {
    pub(super) url: Url,
    pub(super) side: Side,
    pub(super) address: Option<IpAddr>,
    pub(super) source: Option<IpAddr>,
    /// Something other than the main routing table sets the source.
    pub(super) pinned: bool,
    /// The URL is this member's own.
    pub(super) own: bool,
    /// Whether etcd answered a request. `None` where that could not be tried.
    pub(super) answered: Option<bool>,
}

/// What sourcepin is set to do on the node.
#[derive(Debug, Default)]
pub(super) struct Shim {
    /// Where the config's `tunnel` listens.
    pub(super) tunnel: Option<SocketAddr>,
    pub(super) listeners: Vec<SocketAddr>,
    /// Pasted text shows a routing rule for the peer port.
    pub(super) rule_shown: bool,
}

impl Shim {
    pub(super) fn listens_on(&self, port: u16) -> bool {
        self.listeners.iter().any(|listener| listener.port() == port)
    }
}

impl Facts {
    pub(super) fn node_with(&self, address: IpAddr) -> Option<&Node> {
        self.nodes.iter().find(|node| node.address(address).is_some())
    }

    /// Where it is declared, or what marks it as one.
    pub(super) fn vip_origin(&self, address: IpAddr) -> Option<String> {
        let declared = self.vips.iter().find(|vip| vip.addresses.contains(&address));
        declared.map(|vip| vip.origin.clone()).or_else(|| {
            let own = self.node_with(address)?.address(address)?;
            let labelled = own.label.as_ref().is_some_and(|label| label.ends_with("vip"));
            (labelled || own.device.starts_with("vrrp.")).then(|| own.to_string())
        })
    }

    /// Members' names and peer URLs: stored, or as any etcd's flags have them.
    pub(super) fn peers(&self) -> impl Iterator<Item = (&str, &Url)> {
        let stored = self
            .members
            .iter()
            .flat_map(|member| member.peer_urls.iter().map(|url| (member.name.as_str(), url)));
        let flagged = self.etcds.iter().flat_map(|etcd| {
            let name = etcd.name.as_deref().unwrap_or_default();
            let initial = etcd.initial_cluster.iter().filter(|_| self.members.is_empty());
            let own = own_peer_urls(etcd).map(move |url| (name, url));
            own.chain(initial.map(|(name, url)| (name.as_str(), url)))
        });
        stored.chain(flagged)
    }

    /// The name, perhaps empty, of the member whose peer URL has this address.
    pub(super) fn member_at(&self, address: IpAddr) -> Option<&str> {
        let is_there = |url: &Url| self.address_of(url) == Some(address);
        let mut peers = self.peers().filter(|_| !address.is_loopback());
        peers.find(|(_, url)| is_there(url)).map(|(name, _)| name)
    }

    pub(super) fn address_of(&self, url: &Url) -> Option<IpAddr> {
        url.host.ip().or_else(|| self.links.iter().find(|link| link.url.host == url.host)?.address)
    }

    /// The settings of the etcd that is at `host`, or of the only one that text shows.
    pub(super) fn etcd_at(&self, host: Option<&Host>) -> Option<&Settings> {
        let names = |etcd: &&Settings| own_urls(etcd).any(|url| Some(&url.host) == host);
        let is_local = |host: &Host| {
            let mut links = self.links.iter().filter(|link| link.url.host == *host);
            let address = host.ip().or_else(|| links.find_map(|link| link.address));
            host.is_loopback() || address.is_some_and(|address| self.node_with(address).is_some())
        };
        self.etcds.iter().find(names).or(match &self.etcds[..] {
            [only] if !self.live || host.is_none_or(is_local) => Some(only),
            _ => None,
        })
    }

    /// The files of `role` on the node at `host`: as read, as flags name them, or kubeadm's.
    pub(super) fn cert_file(&self, role: Role, host: Option<&Host>) -> CertFile {
        let etcd = self.etcd_at(host);
        match self.certificates.iter().find(|file| file.role == role) {
            Some(file) if etcd.is_some() => file.clone(),
            Some(file) => CertFile { sans: None, lacks_ca_key: false, ..file.clone() },
            None => CertFile::named_by(role, etcd.or(self.etcds.first())),
        }
    }
}

impl CertFile {
    pub(super) fn named_by(role: Role, etcd: Option<&Settings>) -> Self {
        let (tls, stem) = match role {
            Role::Peer | Role::PeerClient => (etcd.map(|etcd| &etcd.peer), "etcd/peer"),
            Role::Server => (etcd.map(|etcd| &etcd.client), "etcd/server"),
            Role::ApiClient => (None, "apiserver-etcd-client"),
            Role::Ca => (None, "etcd/ca"),
        };
        let kubeadm = |file: &str| format!("/etc/kubernetes/pki/{file}").into();
        let tls = tls.cloned().unwrap_or_default();
        Self {
            role,
            cert: tls.cert.unwrap_or_else(|| kubeadm(&format!("{stem}.crt"))),
            key: tls.key.unwrap_or_else(|| kubeadm(&format!("{stem}.key"))),
            ca: tls.ca.unwrap_or_else(|| kubeadm("etcd/ca.crt")),
            sans: None,
            lacks_ca_key: false,
        }
    }
}

impl From<crate::etcd::members::Member> for Member {
    fn from(stored: crate::etcd::members::Member) -> Self {
        Self {
            id: Some(stored.id),
            peer_urls: stored.peer_urls().collect(),
            client_urls: stored.client_urls().collect(),
            name: stored.name,
        }
    }
}

/// The URLs that peers know a member by. k3s may write only the ones that it listens on.
pub(super) fn own_peer_urls(etcd: &Settings) -> impl Iterator<Item = &Url> {
    let stand_ins = etcd.listen_peer_urls.iter().filter(|url| {
        etcd.advertise_peer_urls.is_empty() && !url.host.is_loopback() && !is_wildcard(&url.host)
    });
    etcd.advertise_peer_urls.iter().chain(stand_ins)
}

pub(super) fn own_urls(etcd: &Settings) -> impl Iterator<Item = &Url> {
    let listened = etcd.listen_peer_urls.iter().chain(&etcd.listen_client_urls);
    etcd.advertise_peer_urls.iter().chain(&etcd.advertise_client_urls).chain(listened)
}

pub(super) fn is_wildcard(host: &Host) -> bool {
    host.ip().is_some_and(|address| address.is_unspecified())
}

/// An address with or without a prefix length.
pub(super) fn parse_net(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}
