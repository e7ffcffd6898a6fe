//! Flags by name, and what etcd's flags mean. Every shape of settings is brought to this form.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Launch, Settings, TlsSettings, UNKNOWN, Variables};
use crate::etcd::{ProxyVariables, Url};
use crate::pki::tls::{Version, Versions};

/// Names have no dashes in front. A bare flag has no value.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Flags(BTreeMap<String, Option<String>>);

impl Flags {
    /// Adds `--a=b`, `--a b`, `-a` and so on, the last of a name winning. Returns the words that
    /// belong to no flag.
    pub(crate) fn add_arguments<'a>(&mut self, arguments: &'a [String]) -> Vec<&'a str> {
        let mut strays = Vec::new();
        let mut words = arguments.iter().peekable();
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix('-') else {
                strays.push(word.as_str());
                continue;
            };
            let flag = flag.strip_prefix('-').unwrap_or(flag);
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value.to_owned())),
                // etcd takes no operands, so a word after a flag can only be its value.
                None => (flag, words.next_if(|next| !next.starts_with('-')).cloned()),
            };
            match name.contains(UNKNOWN) {
                true => strays.push(word),
                false => self.set(name, value),
            }
        }
        strays
    }

    /// `ETCD_SOME_FLAG` stands for `--some-flag` unless it is empty or that flag is given.
    pub(crate) fn fill_from_environment(&mut self, environment: &Variables) {
        for (variable, value) in environment.iter().filter(|(_, value)| !value.is_empty()) {
            if let Some(name) = Self::name_of_variable(variable) {
                self.0.entry(name).or_insert_with(|| Some(value.clone()));
            }
        }
    }

    pub(crate) fn name_of_variable(variable: &str) -> Option<String> {
        Some(variable.strip_prefix("ETCD_")?.to_ascii_lowercase().replace('_', "-"))
    }

    pub(crate) fn set(&mut self, name: &str, value: Option<String>) {
        self.0.insert(name.to_owned(), value);
    }

    /// The value, unless it is absent or empty.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_deref().filter(|value| !value.is_empty())
    }
}

impl Launch {
    pub(super) fn add_arguments(&mut self, arguments: &[String]) {
        let strays = self.flags.add_arguments(arguments);
        self.opaque.extend(strays.into_iter().map(|word| word.replace(UNKNOWN, "$")));
    }

    /// A program's flags as text shows them, with paths left as they are written.
    pub(crate) fn of(flags: Flags, environment: Variables) -> Self {
        Self { flags, environment, ..Self::default() }
    }
}

impl From<Launch> for Settings {
    fn from(launch: Launch) -> Self {
        let mut read = Reader { launch: &launch, unresolved: launch.opaque.clone() };
        let skips = ["", "experimental-"]
            .map(|prefix| read.switch(&format!("{prefix}peer-skip-client-san-verification")));
        let gates = read.list("feature-gates");
        let is_binding = |gate: &String| {
            gate.strip_prefix("SetMemberLocalAddr=").and_then(parse_bool) == Some(true)
        };
        let mut listen_client_urls = read.urls("listen-client-urls");
        listen_client_urls.extend(read.urls("listen-client-http-urls"));
        Self {
            name: read.parsed("name", |name| Some(name.to_owned())),
            data_dir: launch.flags.get("data-dir").and_then(|path| launch.mounts.on_host(path)),
            advertise_peer_urls: read.urls("initial-advertise-peer-urls"),
            listen_peer_urls: read.urls("listen-peer-urls"),
            advertise_client_urls: read.urls("advertise-client-urls"),
            listen_client_urls,
            listen_metrics_urls: read.urls("listen-metrics-urls"),
            initial_cluster: read.each("initial-cluster", |entry| {
                let (name, url) = entry.split_once('=')?;
                Some((name.trim().to_owned(), url.parse().ok()?))
            }),
            peer: read.tls("peer-", "peer-"),
            client: read.tls("", "client-"),
            skip_peer_san_check: skips.contains(&Some(true)),
            tls_versions: Versions {
                min: read.parsed("tls-min-version", parse_version),
                max: read.parsed("tls-max-version", parse_version),
            },
            cipher_suites: read.list("cipher-suites"),
            binds_peer_source: gates.iter().any(is_binding),
            grpc_gateway_off: read.switch("enable-grpc-gateway") == Some(false),
            environment: read.proxy_variables(),
            unresolved: read.unresolved,
        }
    }
}

/// Takes values out, and notes each flag that is set and cannot be understood.
struct Reader<'a> {
    launch: &'a Launch,
    unresolved: Vec<String>,
}

impl Reader<'_> {
    /// etcd names most client flags with no prefix, and the later ones with `client-`.
    fn tls(&mut self, prefix: &str, later: &str) -> TlsSettings {
        TlsSettings {
            cert: self.path(&format!("{prefix}cert-file")),
            key: self.path(&format!("{prefix}key-file")),
            client_cert: self.path(&format!("{prefix}client-cert-file")),
            client_key: self.path(&format!("{prefix}client-key-file")),
            ca: self.path(&format!("{prefix}trusted-ca-file")),
            crl: self.path(&format!("{later}crl-file")),
            client_cert_auth: self.switch(&format!("{prefix}client-cert-auth")) == Some(true),
            allowed_cns: self.list(&format!("{later}cert-allowed-cn")),
            allowed_hostnames: self.list(&format!("{later}cert-allowed-hostname")),
        }
    }

    fn proxy_variables(&mut self) -> Variables {
        let mut known = Variables::new();
        for (name, value) in &self.launch.environment {
            if ProxyVariables::includes(name) {
                match value.contains(UNKNOWN) {
                    true => self.give_up(name),
                    false => drop(known.insert(name.clone(), value.clone())),
                }
            }
        }
        known
    }

    fn path(&mut self, name: &str) -> Option<PathBuf> {
        let mounts = &self.launch.mounts;
        self.parsed(name, |path| mounts.on_host(path))
    }

    fn urls(&mut self, name: &str) -> Vec<Url> {
        self.each(name, |url| url.parse().ok())
    }

    fn list(&mut self, name: &str) -> Vec<String> {
        self.each(name, |item| Some(item.to_owned()))
    }

    fn switch(&mut self, name: &str) -> Option<bool> {
        match self.launch.flags.0.get(name)? {
            None => Some(true),
            Some(_) => self.parsed(name, parse_bool),
        }
    }

    /// The items of a comma-separated list. Unix sockets have no address, and are passed over.
    fn each<T>(&mut self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Vec<T> {
        let items = self.written(name).unwrap_or_default();
        let is_socket = |item: &str| item.contains("unix://") || item.contains("unixs://");
        let items = items.split(',').map(str::trim);
        items
            .filter(|item| !item.is_empty() && !is_socket(item))
            .filter_map(|item| self.understand(name, item, &parse))
            .collect()
    }

    fn parsed<T>(&mut self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let text = self.written(name)?;
        self.understand(name, &text, parse)
    }

    fn written(&mut self, name: &str) -> Option<String> {
        if self.launch.flags.0.get(name) == Some(&None) {
            self.give_up(name);
        }
        self.launch.flags.get(name).map(str::to_owned)
    }

    fn understand<T>(
        &mut self,
        name: &str,
        text: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let value = Some(text).filter(|text| !text.contains(UNKNOWN)).and_then(parse);
        if value.is_none() {
            self.give_up(name);
        }
        value
    }

    fn give_up(&mut self, name: &str) {
        if !self.unresolved.iter().any(|noted| noted == name) {
            self.unresolved.push(name.to_owned());
        }
    }
}

/// Go's spellings, and YAML 1.1's, which etcd's config file is read by.
fn parse_bool(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "t" | "true" | "y" | "yes" | "on" => Some(true),
        "0" | "f" | "false" | "n" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn parse_version(text: &str) -> Option<Version> {
    match text.trim() {
        "TLS1.2" => Some(Version::Tls12),
        "TLS1.3" => Some(Version::Tls13),
        _ => None,
    }
}
