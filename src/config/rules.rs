//! etcd's rules on who gets in, which a listener that ends TLS enforces in its place.

use super::file;
use super::model::{Callers, Termination};

pub(super) struct Rule {
    pub(super) flag: &'static str,
    /// Stands in for the flag.
    pub(super) key: &'static str,
    /// What the key takes, including the value that means no restriction.
    pub(super) values: &'static str,
    port: Port,
    pub(super) is_written: fn(&file::Etcd) -> bool,
    pub(super) is_enforced: fn(&Termination) -> bool,
}

#[derive(PartialEq)]
enum Port {
    Client,
    Peer,
    Both,
}

pub(super) static RULES: [Rule; 8] = [
    Rule {
        flag: "client-crl-file",
        key: "etcd.client_crl",
        values: "a file, or none",
        port: Port::Client,
        is_written: |etcd| etcd.client_crl.is_some(),
        is_enforced: |listener| listener.crl.is_some(),
    },
    Rule {
        flag: "client-cert-allowed-hostname",
        key: "etcd.client_allowed_hostnames",
        values: "a list, or []",
        port: Port::Client,
        is_written: |etcd| etcd.client_allowed_hostnames.is_some(),
        is_enforced: |listener| !listener.allowed_hostnames.is_empty(),
    },
    Rule {
        flag: "peer-crl-file",
        key: "etcd.peer_crl",
        values: "a file, or none",
        port: Port::Peer,
        is_written: |etcd| etcd.peer_crl.is_some(),
        is_enforced: |listener| listener.crl.is_some(),
    },
    Rule {
        flag: "peer-cert-allowed-cn",
        key: "etcd.peer_allowed_cns",
        values: "a list, or []",
        port: Port::Peer,
        is_written: |etcd| etcd.peer_allowed_cns.is_some(),
        is_enforced: |listener| !listener.allowed_cns.is_empty(),
    },
    Rule {
        flag: "peer-cert-allowed-hostname",
        key: "etcd.peer_allowed_hostnames",
        values: "a list, or []",
        port: Port::Peer,
        is_written: |etcd| etcd.peer_allowed_hostnames.is_some(),
        is_enforced: |listener| !listener.allowed_hostnames.is_empty(),
    },
    Rule {
        flag: "tls-min-version",
        key: "etcd.tls_min_version",
        values: "TLS1.2 or TLS1.3",
        port: Port::Both,
        is_written: |etcd| etcd.tls_min_version.is_some(),
        is_enforced: |listener| listener.versions.min.is_some(),
    },
    Rule {
        flag: "tls-max-version",
        key: "etcd.tls_max_version",
        values: "TLS1.2 or TLS1.3",
        port: Port::Both,
        is_written: |etcd| etcd.tls_max_version.is_some(),
        is_enforced: |listener| listener.versions.max.is_some(),
    },
    Rule {
        flag: "cipher-suites",
        key: "etcd.cipher_suites",
        values: "a list, or []",
        port: Port::Both,
        is_written: |etcd| etcd.cipher_suites.is_some(),
        is_enforced: |listener| !listener.cipher_suites.is_empty(),
    },
];

pub(super) fn of(callers: &Callers) -> impl Iterator<Item = &'static Rule> {
    let port = if matches!(callers, Callers::Peers { .. }) { Port::Peer } else { Port::Client };
    RULES.iter().filter(move |rule| rule.port == port || rule.port == Port::Both)
}

pub(super) fn crl(callers: &Callers) -> &'static Rule {
    of(callers).find(|rule| rule.flag.ends_with("-crl-file")).expect("each port has a CRL rule")
}

impl Rule {
    pub(super) fn is_among(&self, flags: &[String]) -> bool {
        flags.iter().any(|flag| flag == self.flag)
    }

    pub(super) fn why_unknown(&self) -> String {
        let Self { flag, key, .. } = self;
        format!("cannot work out the value of etcd's --{flag}; correct it there, or set `{key}`")
    }
}
