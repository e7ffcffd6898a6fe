//! The config file as written ([`file`]), and the resolved [`Config`] that the program runs on.

mod conflicts;
mod error;
mod etcd;
mod file;
mod listener;
mod load;
mod locate;
mod rules;
mod scalar;
mod source;
mod termination;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub(crate) use error::{ConfigError, Problem};
pub(crate) use file::{Mode, RecordSink, schema};
pub(crate) use load::Origin;

use crate::etcd::members::Member;
use crate::etcd::{Resolver, Settings, Url};
use crate::node::{AddrSet, Pins, SourcePolicy};
use crate::pki::tls::Versions;
use crate::pki::{Certificate, Crl, Host, Identity, Trust};

/// Everything that the config and the files it names say. Using it touches no file.
#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) origin: Origin,
    pub(crate) source: SourcePolicy,
    pub(crate) vips: AddrSet,
    /// With the prefix that each is added with, where the file gives one.
    pub(crate) written_vips: Vec<ipnet::IpNet>,
    pub(crate) etcd: Etcd,
    pub(crate) outbound: Option<Outbound>,
    pub(crate) inbound: Option<Inbound>,
    pub(crate) listeners: Vec<Arc<Listener>>,
    pub(crate) admin: Option<SocketAddr>,
    pub(crate) records: RecordSink,
    pub(crate) timeouts: Timeouts,
    pub(crate) resolver: Arc<Resolver>,
    /// When the first certificate to expire in each file does so.
    pub(crate) expiries: BTreeMap<PathBuf, SystemTime>,
    pub(crate) warnings: Vec<Problem>,
    pub(crate) unreadable: Vec<UnreadableFile>,
}

#[derive(Debug)]
pub(crate) struct Etcd {
    /// `etcd.settings`, whether or not it could be read.
    pub(crate) path: Option<PathBuf>,
    /// Whether `settings` began as that file, rather than as nothing.
    pub(crate) was_read: bool,
    /// With the explicit keys applied.
    pub(crate) settings: Settings,
    /// The certificate that etcd dials its peers with.
    pub(crate) dial_cert: Option<Certificate>,
    /// The certificate that etcd serves clients with.
    pub(crate) server_cert: Option<Certificate>,
    /// The member list in etcd's database when the config was loaded. Empty if it is unreadable.
    pub(crate) stored_members: Vec<Member>,
}

/// Whether etcd compares a peer's certificate with the source address of its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SanCheck {
    On,
    /// By the skip flag, by plain HTTP, or because peers are not asked for a certificate.
    Off,
    Unknown,
}

/// A file of etcd's that could not be read. `run` goes on without it, since a node that is about
/// to join has none yet.
#[derive(Debug)]
pub(crate) struct UnreadableFile {
    pub(crate) path: PathBuf,
    pub(crate) problem: Problem,
    /// The config names it and nothing stands in for it, so it may be a typo.
    pub(crate) suspect: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Outbound {
    pub(crate) mode: Mode,
    /// Never empty.
    pub(crate) peer_ports: BTreeSet<u16>,
    /// `None` is anywhere.
    pub(crate) destinations: Option<AddrSet>,
    /// Used in `tunnel` mode only.
    pub(crate) listen: SocketAddr,
}

/// The ports of this node's etcd whose connections are recorded. Neither set is empty.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Inbound {
    pub(crate) peer_ports: BTreeSet<u16>,
    pub(crate) client_ports: BTreeSet<u16>,
}

#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) name: Arc<str>,
    pub(crate) listen: SocketAddr,
    pub(crate) upstream: SocketAddr,
    /// `None` is anyone.
    pub(crate) allow_from: Option<AddrSet>,
    pub(crate) proxy_protocol_from: AddrSet,
    pub(crate) direct_from: AddrSet,
    /// `None` is any name, or none.
    pub(crate) allow_sni: Option<Vec<String>>,
    pub(crate) enforce: Vec<CheckName>,
    pub(crate) max_connections: usize,
    pub(crate) max_handshakes: usize,
    /// Where etcd answers `/health` without TLS.
    pub(crate) health: Option<SocketAddr>,
    /// etcd is set to listen here itself. Holding the port could keep it from starting.
    pub(crate) claimed_by: Option<Url>,
    pub(crate) kind: Kind,
}

#[derive(Debug)]
pub(crate) enum Kind {
    /// With the certificate that the upstream is expected to serve.
    Passthrough(Option<Certificate>),
    Terminate(Box<Termination>),
}

/// A `terminate` or `peers` listener.
#[derive(Debug)]
pub(crate) struct Termination {
    /// Never empty.
    pub(crate) certificates: Vec<Identity>,
    /// For clients and the upstream.
    pub(crate) trust: Arc<Trust>,
    /// The upstream's certificate must cover one of these.
    pub(crate) upstream_hosts: Vec<Host>,
    pub(crate) crl: Option<Crl>,
    /// Empty allows any, here and in `allowed_hostnames`.
    pub(crate) allowed_cns: Vec<String>,
    pub(crate) allowed_hostnames: Vec<Host>,
    pub(crate) versions: Versions,
    pub(crate) cipher_suites: Vec<String>,
    pub(crate) callers: Callers,
}

#[derive(Debug)]
pub(crate) enum Callers {
    /// Each allowed CN, and what to present upstream for it.
    Clients(BTreeMap<String, Identity>),
    Peers {
        admit_from: AddrSet,
        identity: Identity,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Timeouts {
    pub(crate) handshake: Duration,
    pub(crate) connect: Duration,
    pub(crate) drain: Duration,
    pub(crate) dead_peer: Duration,
}

/// The questions that are asked of a connection.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CheckName {
    SourceSan,
    OriginalSourceSan,
    ServerSan,
    SniAllowed,
    ClientAllowed,
    NotRevoked,
    MemberSan,
}

impl CheckName {
    pub(crate) const ALL: [Self; 7] = [
        Self::SourceSan,
        Self::OriginalSourceSan,
        Self::ServerSan,
        Self::SniAllowed,
        Self::ClientAllowed,
        Self::NotRevoked,
        Self::MemberSan,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::SourceSan => "source_san",
            Self::OriginalSourceSan => "original_source_san",
            Self::ServerSan => "server_san",
            Self::SniAllowed => "sni_allowed",
            Self::ClientAllowed => "client_allowed",
            Self::NotRevoked => "not_revoked",
            Self::MemberSan => "member_san",
        }
    }
}

impl Config {
    /// `outbound`, if it is on in this mode.
    pub(crate) fn outbound_in(&self, mode: Mode) -> Option<&Outbound> {
        self.outbound.as_ref().filter(|outbound| outbound.mode == mode)
    }

    /// Everything that an operator should hear about although the config is valid.
    pub(crate) fn all_warnings(&self) -> impl Iterator<Item = &Problem> {
        self.unreadable.iter().map(|gap| &gap.problem).chain(&self.warnings)
    }
}

impl Listener {
    /// Why it cannot serve, given the pinned addresses if they are known.
    pub(crate) fn fault(&self, pins: Option<Pins>) -> Option<String> {
        let Self { name, upstream, .. } = self;
        if let Some(url) = &self.claimed_by {
            return Some(format!("listener {name} is closed while etcd is set to listen on {url}"));
        }
        let family = if upstream.is_ipv4() { "IPv4" } else { "IPv6" };
        pins?.toward(upstream.ip()).is_none().then(|| {
            format!(
                "listener {name} dials {upstream}, but no {family} address is pinned; set `source`"
            )
        })
    }

    pub(crate) fn is_peers(&self) -> bool {
        matches!(&self.kind, Kind::Terminate(ended) if matches!(ended.callers, Callers::Peers { .. }))
    }
}
