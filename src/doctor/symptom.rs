//! Something that went wrong, as a log line tells it or as `doctor` sees it happen.

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::etcd::Url;
use crate::pki::{Host, Sans, Usage};

/// A symptom, however often it was repeated.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Event {
    pub(super) symptom: Symptom,
    pub(super) count: u64,
    /// The first line that showed it.
    pub(super) evidence: String,
    /// Seconds into the day of the latest repeats. Kept for [`Symptom::HungUp`] only.
    pub(super) times: VecDeque<f64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Symptom {
    /// etcd's SAN rule refuses a dialler. Old releases log no IP SANs.
    SourceRefused {
        source: Option<IpAddr>,
        sans: Sans,
        ips_known: bool,
    },
    /// A server's certificate lacks what was dialled. Go's error lists SANs of that kind only.
    NotCovered {
        server: Party,
        wanted: Host,
        sans: Sans,
    },
    Flawed {
        flaw: Flaw,
        holder: Holder,
    },
    /// Settings name a file that does not exist.
    NoSuchFile(Part, PathBuf),
    /// This holder's certificate was refused, and only the other side knows why.
    Disliked(Holder),
    /// A caller spoke plain text to a TLS port.
    PlaintextFrom(Party),
    /// A server speaks TLS and was dialled without it, or the reverse.
    WrongScheme {
        server: Party,
        serves_tls: bool,
    },
    /// A caller connected and left before the handshake.
    HungUp(Party),
    /// A peer hung up after the handshake, which is all that a refused dialler sees.
    Dropped(Party),
    Unreachable(Party, Obstacle),
    /// A dial failed at an HTTP proxy.
    Proxied(Party),
    CannotBind(Host),
    /// A joiner's `--initial-cluster` is not the stored member list.
    JoinRefused,
    /// A joiner could get the member list from no peer.
    NoPeerAnswered,
    /// `--initial-cluster` and `--initial-advertise-peer-urls` disagree.
    FlagsDisagree,
    /// k3s or RKE2 finds its member stored with another URL.
    NotAMember {
        name: String,
        expected: Url,
    },
}

/// The other end of a connection, as far as it is known.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Party {
    pub(super) host: Option<Host>,
    /// A server's. A caller's says nothing.
    pub(super) port: Option<u16>,
    pub(super) side: Option<Side>,
}

/// Which of etcd's two listeners a connection is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Side {
    Peer,
    Client,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Holder {
    File(CertFile),
    Caller(Party),
    Server(Party),
    /// Whoever wrote the log line, whom the other side has told of the flaw.
    Logger(Role),
    Unknown,
}

/// A certificate on disk, and the files that go with it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct CertFile {
    pub(super) role: Role,
    pub(super) cert: PathBuf,
    pub(super) key: PathBuf,
    pub(super) ca: PathBuf,
    /// Where the file could be read.
    pub(super) sans: Option<Sans>,
    /// `doctor` saw that nothing on this node can sign it again.
    pub(super) lacks_ca_key: bool,
}

/// One of the files of a TLS setting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Part {
    Certificate,
    Key,
    Ca,
    /// A certificate revocation list.
    Crl,
}

/// Why a file of a TLS setting cannot be used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileProblem {
    Missing,
    Denied,
    Malformed,
}

/// A program that dials etcd's client port. Each has its own TLS settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Client {
    ApiServer,
    Etcdctl,
    /// etcdctl with the v2 API, whose flags have other names.
    EtcdctlV2,
    Patroni,
    Prometheus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    Peer,
    /// What etcd dials its peers with: `--peer-client-cert-file`, or else the peer certificate.
    PeerClient,
    Server,
    /// What the API server presents to etcd.
    ApiClient,
    Ca,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Flaw {
    /// Or not yet valid, where a log does not say which.
    Expired,
    NotYetValid,
    Expiring,
    Lacks(Usage),
    Untrusted,
    /// A Go client sends none when its own is from a CA that the server does not ask for.
    Absent,
    KeyMismatch,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Obstacle {
    NoRoute,
    Refused,
    TimedOut,
    NoSuchName,
    /// The connection opens, and etcd is not heard on it.
    Mute,
}

impl Event {
    pub(super) fn once(symptom: Symptom, evidence: String) -> Self {
        Self { symptom, count: 1, evidence, times: VecDeque::new() }
    }
}

impl CertFile {
    /// cfssl and kubespray keep `ca-key.pem` beside `ca.pem`; the others keep `ca.key`.
    pub(super) fn ca_key(&self) -> PathBuf {
        match (self.ca.file_stem(), self.ca.extension()) {
            (Some(stem), Some(extension)) if extension == "pem" => {
                self.ca.with_file_name(format!("{}-key.pem", stem.display()))
            }
            _ => self.ca.with_extension("key"),
        }
    }
}

impl Party {
    pub(super) fn at(url: &Url, side: Side) -> Self {
        Self { host: Some(url.host.clone()), port: Some(url.port), side: Some(side) }
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.host.as_ref()?.ip()
    }

    pub(super) fn is(&self, url: &Url) -> bool {
        self.host.as_ref() == Some(&url.host) && self.port.is_none_or(|port| port == url.port)
    }

    pub(super) fn url(&self, tls: bool) -> Option<Url> {
        Some(Url { tls, host: self.host.clone()?, port: self.port? })
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.port) {
            (Some(Host::Ip(address)), Some(port)) => SocketAddr::new(*address, port).fmt(f),
            (Some(host), Some(port)) => write!(f, "{host}:{port}"),
            (Some(host), None) => host.fmt(f),
            (None, _) if self.side == Some(Side::Peer) => f.write_str("a peer"),
            (None, _) => f.write_str("the other side"),
        }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => file.cert.display().fmt(f),
            Self::Caller(party) => write!(f, "the certificate that {party} dials with"),
            Self::Server(party) => write!(f, "the certificate that {party} serves"),
            Self::Logger(Role::Peer) => f.write_str("the logging member's own peer certificate"),
            Self::Logger(Role::Server) => f.write_str("the logging member's own certificate"),
            Self::Logger(_) => f.write_str("the logging client's own certificate"),
            Self::Unknown => f.write_str("a certificate"),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoRoute => "no route",
            Self::Refused => "connection refused",
            Self::TimedOut => "timed out",
            Self::NoSuchName => "the name does not resolve",
            Self::Mute => "no answer",
        })
    }
}
