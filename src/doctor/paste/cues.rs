//! The phrases that make a line worth parsing, all found in one pass.
//!
//! One fault has a phrase for each TLS library that clients use: Go's, OpenSSL's (Patroni, curl)
//! and Java's.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

/// The order matters: see [`Cues::is_of_interest`] and [`error_start`].
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Cue {
    // Who wrote the line, and at what level. These alone make no line of interest.
    Etcd,
    EtcdLog,
    EtcdPort,
    Patroni,
    Apisix,
    InfoLevel,
    Error,
    // What kind of message it is.
    Rejected,
    Grpc,
    GrpcDial,
    PeerDial,
    ClientCall,
    Fatal,
    PeerIsBack,
    Serving,
    Promoted,
    RanBefore,
    FloatingAddress,
    // What went wrong.
    NoNameMatches,
    ValidFor,
    NoSans,
    CommonName,
    NameMismatch,
    OutsideDates,
    WrongUsage,
    Untrusted,
    Revoked,
    NameNotAllowed,
    AlertExpired,
    AlertUntrusted,
    AlertBad,
    NoCertificate,
    KeyMismatch,
    NoSuchFile,
    FileDenied,
    MalformedFile,
    MalformedCrl,
    FilesNotSet,
    NotTls,
    WantsTls,
    Closed,
    Refused,
    NoRoute,
    TimedOut,
    NoSuchHost,
    HandshakeStalled,
    NoReply,
    Proxy,
    ProxyStatus,
    CannotBind,
    ListensOnName,
    NoAddressChosen,
    JoinRefused,
    PeerUrlTaken,
    NoPeerAnswered,
    LearnerStalled,
    FlagsDisagree,
    NotAMember,
    NotANodeAddress,
    // What else is pasted.
    MemberList,
    Command,
    Listening,
    Setting,
    Startup,
    Keepalived,
    Network,
}

#[rustfmt::skip]
pub(super) const PHRASES: &[(Cue, &[&str])] = &[
    (Cue::Etcd, &["etcd", "ETCD", "Etcd"]),
    (Cue::EtcdLog, &[
        "etcdserver", "rafthttp", "etcdmain", "embed:", "embed/", "mvcc", "\"raft\"", "raft: ",
        " etcd[", " etcd2[", " etcd: ",
    ]),
    (Cue::EtcdPort, &[":2379", ":2380"]),
    (Cue::Patroni, &["list of machines", "Request to server ", "patroni.dcs", "patroni/dcs"]),
    (Cue::Apisix, &["context: ngx.timer", "config_etcd.lua"]),
    (Cue::InfoLevel, &["\"level\":\"info\"", "\"level\":\"debug\"", " I | ", " N | ", " D | "]),
    (Cue::Error, &[
        "\"error\"", "\"error\\", "=error", "error=", "error:", "Error", "ERRO", " E | ", "FAILED",
        "Failed", "failed", "x509:", "tls:", "unhealthy", "Unable to", "Traceback", "Exception",
        "deadline exceeded", "timed out", "panic:", "[error]", "error ", "FAILURE", "FATAL", "fatal",
        "bind: ", "annot ", "ould not ", "ouldn't ", "unable to", "refused", "denied", "invalid",
        "mismatch", "has already been", "permanently removed", "because it was removed",
        "exceeded",
    ]),

    (Cue::Rejected, &["rejected connection"]),
    (Cue::Grpc, &[
        "authentication handshake failed", "TRANSIENT_FAILURE", "server preface", "; please retry",
        "connection error: desc",
    ]),
    (Cue::GrpcDial, &["createTransport failed"]),
    (Cue::PeerDial, &[
        "health check for peer", "prober detected unhealthy", "failed to reach the peer",
        "failed to dial ", "get cluster response", "get the version of member",
        "failed to get version", "connection to peer ",
    ]),
    (Cue::ClientCall, &[
        "cluster is unavailable or misconfigured", "error #", "unary invoker", " is unhealthy: ",
        "status of endpoint", "status for endpoint", "dial endpoint", "check the health of member",
        "create storage backend", "list of machines", "Request to server ",
    ]),
    (Cue::Fatal, &[
        "\"fatal\"", "\"fatal\\", "\"panic\"", "\"panic\\", "level=fatal", "FATA[", " C | ",
        "error execution phase", "cluster ID mismatch",
    ]),
    (Cue::PeerIsBack, &["became active", "removed member"]),
    (Cue::Serving, &["ready to serve client requests", "Serving securely on", "ETCD server is now running",
        "service[etcd](Preparing)", "service[etcd](Running)"]),
    (Cue::Promoted, &[
        "was promoted as a voting member", "Promoted learner", "promote member",
        "This node has joined the cluster", "successfully promoted",
    ]),
    (Cue::RanBefore, &["already initialized", "restarting member", "could not find default route"]),
    (Cue::FloatingAddress, &["loating IP", "loating ip", "lastic IP", "ublic IP", "docker run "]),

    (Cue::NoNameMatches, &["does not match any of DNSNames"]),
    (Cue::ValidFor, &["certificate is valid for "]),
    (Cue::NoSans, &["cannot validate certificate for ", "but wanted to match "]),
    (Cue::CommonName, &["legacy Common Name"]),
    (Cue::NameMismatch, &[
        "mismatch, certificate is not valid for", "doesn't match either of", "CertificateError",
        "subject name matches target", "does not match target host name", "No subject alternative",
        "certificate host mismatch",
    ]),
    (Cue::OutsideDates, &["certificate has expired", "certificate is not yet valid"]),
    (Cue::WrongUsage, &["incompatible key usage", "unsupported certificate purpose"]),
    (Cue::Untrusted, &[
        "signed by unknown authority", "certificate verify failed", "unable to get local issuer",
        "problem: self signed", "problem: self-signed", "issuer is not recognized",
        "PKIX path building failed", "failed to load system roots",
    ]),
    (Cue::Revoked, &["transport: certificate serial", "tls: revoked certificate", "alert certificate revoked"]),
    (Cue::NameNotAllowed, &["client certificate authentication failed", "CommonName authentication failed"]),
    (Cue::AlertExpired, &["tls: expired certificate", "alert certificate expired"]),
    (Cue::AlertUntrusted, &["tls: unknown certificate authority", "alert unknown ca"]),
    (Cue::AlertBad, &[
        "tls: bad certificate", "remote error: bad certificate", "alert bad certificate",
        "ALERT_BAD_CERTIFICATE", "alert: bad_certificate",
    ]),
    (Cue::NoCertificate, &[
        "provide a certificate", "tls: certificate required", "alert certificate required",
        "ALERT_CERTIFICATE_REQUIRED", "client certificate not found",
    ]),
    (Cue::KeyMismatch, &["does not match public key", "KEY_VALUES_MISMATCH"]),
    (Cue::NoSuchFile, &[": no such file or directory", ": is a directory", "FileNotFoundError"]),
    (Cue::FileDenied, &[": permission denied", "PermissionError"]),
    (Cue::MalformedFile, &[
        "find any PEM data", "find certificate PEM data", "PEM block in", "PEM block with type",
        "certificate rather than a key", "failed to parse private key", "x509: malformed certificate",
    ]),
    (Cue::MalformedCrl, &["x509: malformed crl", "x509: malformed tbs crl", "unsupported crl version"]),
    (Cue::FilesNotSet, &["KeyFile and CertFile", "TLS key/cert (--cert-file, --key-file) must be"]),
    (Cue::NotTls, &[
        "does not look like a TLS handshake", "oversized record received",
        "HTTP response to HTTPS client", "wrong version number", "WRONG_VERSION_NUMBER",
    ]),
    (Cue::WantsTls, &["HTTP request to an HTTPS server", "malformed HTTP response", "BadStatusLine"]),
    (Cue::Closed, &[
        "EOF", "onnection reset by peer", "RemoteDisconnected", "Empty reply from server",
        "error: connection closed", "closed before server preface",
    ]),
    (Cue::Refused, &["onnection refused", "ECONNREFUSED"]),
    (Cue::NoRoute, &["o route to host", "etwork is unreachable"]),
    (Cue::TimedOut, &["i/o timeout", "onnection timed out", "ConnectTimeoutError"]),
    (Cue::NoSuchHost, &[
        "dial tcp: lookup ", "Name or service not known", "failure in name resolution",
        "Could not resolve host", "NameResolutionError",
    ]),
    (Cue::HandshakeStalled, &["TLS handshake timeout"]),
    (Cue::NoReply, &[
        "context deadline exceeded", "exceeded header timeout", "Client.Timeout exceeded",
        "ReadTimeoutError", "timed out when dialing",
    ]),
    (Cue::Proxy, &["proxyconnect"]),
    // Go reports a proxy's answer to CONNECT as its bare status text.
    (Cue::ProxyStatus, &[
        "Forbidden", "Service Unavailable", "Bad Gateway", "Gateway Timeout", "Gateway Time-out",
        "Proxy Authentication Required", "Method Not Allowed", "do connect handshake", "ProxyError",
        "Tunnel connection failed", "from proxy after CONNECT", "CONNECT tunnel failed",
        "invalid character '<'",
    ]),
    (Cue::CannotBind, &["bind: cannot assign requested address"]),
    (Cue::ListensOnName, &["expected IP in URL for binding"]),
    (Cue::NoAddressChosen, &["Waiting for etcd spec"]),
    (Cue::JoinRefused, &[
        "error validating peerURLs", "while checking PeerURLs", "no match found for existing member",
        "member count is unequal",
    ]),
    (Cue::PeerUrlTaken, &["Peer URLs already exists", "peerURL exists", "to etcd cluster ["]),
    (Cue::NoPeerAnswered, &["cannot fetch cluster info", "could not retrieve cluster information"]),
    (Cue::LearnerStalled, &[
        "can only promote a learner member", "stalled at RaftAppliedIndex", "too many learner members",
    ]),
    (Cue::FlagsDisagree, &[
        "but missing from --initial", "to match --initial-cluster", "has different advertised URLs",
        "do not match in --initial", "--initial-cluster must include", "find local name",
        "has duplicate url",
    ]),
    (Cue::NotAMember, &["a member of the etcd cluster"]),
    (Cue::NotANodeAddress, &["are not subset of control plane node ips"]),

    (Cue::MemberList, &[
        "started,", "started |", "started  ", "eerURLs", "a member of the etcd cluster", ":2380  ",
    ]),
    (Cue::Command, &["etcdctl", "curl ", "ETCDCTL_C"]),
    (Cue::Listening, &["LISTEN ", "listening for client requests on", "listening for peers on"]),
    (Cue::Setting, &[
        "-urls", "-file", "-name", "name: ", "\"name\": ", "initial-cluster", "ETCD_",
        "ETCDCTL_ENDPOINTS", "etcd-servers", "endpoints", "san-verification", "feature-gates",
        "_PROXY", "_proxy", "transport-security", "data:", "etcd-bootstrap", "IP Address:", "DNS:",
        "and IPs [",
    ]),
    (Cue::Startup, &[
        "\"Running: ", "starting an etcd server", "FLAG: --etcd-servers",
        "used environment variable", "etcd --", "apiserver --",
    ]),
    (Cue::Keepalived, &["vrrp_instance", "virtual_ipaddress", "interface ", "use_vmac"]),
    (Cue::Network, &[
        "inet ", "inet6 ", " dev ", " mtu ", " UP ", " UNKNOWN ", "rp_filter", "dport 2380", "# ip ",
        "$ ip ", " sudo ip ",
    ]),
];

static FINDER: LazyLock<(AhoCorasick, Vec<Cue>)> = LazyLock::new(|| {
    let all =
        PHRASES.iter().flat_map(|(cue, phrases)| phrases.iter().map(|phrase| (*phrase, *cue)));
    let (phrases, cues): (Vec<&str>, Vec<Cue>) = all.unzip();
    let finder =
        AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).prefilter(false).build(phrases);
    (finder.expect("a few hundred short phrases fit any limit"), cues)
});

/// Each cue in the line, with the offset of its phrase.
fn find(line: &str) -> impl Iterator<Item = (Cue, usize)> {
    let (finder, cues) = &*FINDER;
    finder.find_overlapping_iter(line).map(|found| (cues[found.pattern()], found.start()))
}

/// The offset of the first phrase that says what went wrong.
pub(super) fn error_start(line: &str) -> Option<usize> {
    let mut errors =
        find(line).filter(|(cue, _)| (Cue::NoNameMatches..Cue::MemberList).contains(cue));
    errors.next().map(|(_, offset)| offset)
}

/// The cues of one line.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cues(u128);

impl Cues {
    pub(super) fn of(line: &str) -> Self {
        Self(find(line).fold(0, |bits, (cue, _)| bits | 1 << cue as u8))
    }

    pub(super) fn has(self, cue: Cue) -> bool {
        self.0 & 1 << cue as u8 != 0
    }

    pub(super) fn has_any(self, cues: &[Cue]) -> bool {
        cues.iter().any(|cue| self.has(*cue))
    }

    /// The value that goes with the first of the listed cues that the line has.
    pub(super) fn pick<T>(self, choices: impl IntoIterator<Item = (Cue, T)>) -> Option<T> {
        choices.into_iter().find(|(cue, _)| self.has(*cue)).map(|(_, value)| value)
    }

    pub(super) fn is_of_interest(self) -> bool {
        self.0 >> Cue::Rejected as u8 != 0
    }

    /// kubeadm's "failed to dial endpoint" begins as etcd's own "failed to dial" does.
    pub(super) fn is_peer_dial(self) -> bool {
        self.has(Cue::PeerDial) && !self.has(Cue::ClientCall)
    }
}
