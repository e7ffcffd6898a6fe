//! Reads a config and everything that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use super::file::{self, File};
use super::rules::{self, Rule};
use super::scalar::{Net, Port, Span};
use super::{
    Config, ConfigError, Etcd, Inbound, Kind, Listener, Mode, Outbound, Problem, Timeouts,
    UnreadableFile,
};
use super::{conflicts, etcd, listener, locate, source};
use crate::etcd::{Resolver, Url};
use crate::files::Files;
use crate::node::{AddrSet, vips_in};
use crate::pki::Certificate;

/// What applies when no file is given.
const DEFAULT_CONFIG: &str = include_str!("../../config/default.yaml");

const LOCALHOST: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Origin {
    BuiltIn,
    File(PathBuf),
}

impl Config {
    /// Where the static pod and the systemd unit keep theirs.
    pub(crate) const INSTALLED: &str = "/etc/sourcepin/config.yaml";
    pub(crate) const DEFAULT_ADMIN: SocketAddr = SocketAddr::new(LOCALHOST, 2391);
    pub(crate) const DEFAULT_TUNNEL: SocketAddr = SocketAddr::new(LOCALHOST, 2390);

    /// `files` learns every path that was tried, also when this fails.
    pub(crate) fn load(origin: &Origin, files: &mut Files) -> Result<Self, ConfigError> {
        match origin {
            Origin::BuiltIn => Self::parse(DEFAULT_CONFIG, origin, files),
            Origin::File(path) => {
                let text = files.read_text(path).map_err(|error| {
                    let cause = format!("cannot read the config: {}", error.cause);
                    ConfigError::whole_file(&origin.to_string(), cause)
                })?;
                Self::parse(&text, origin, files)
            }
        }
    }

    /// As if `text` were the contents of `origin`.
    pub(crate) fn parse(
        text: &str,
        origin: &Origin,
        files: &mut Files,
    ) -> Result<Self, ConfigError> {
        let written = parse_file(text, &origin.to_string())?;
        let (expiries, warnings, unreadable) = Default::default();
        Loader { origin, text, files, expiries, warnings, unreadable }.resolve(written)
    }

    /// Refuses to follow a config with one that has lost a file, such as a half-written
    /// certificate or a manifest that is being replaced: that would drop the checks it carried.
    /// So would a typo in one of etcd's rules.
    /// Nor may a working listener be moved to one of etcd's addresses, where it would stay closed.
    pub(crate) fn may_follow(&self, old: &Self, old_files: &Files) -> Result<(), ConfigError> {
        for new in &self.listeners {
            let moved = |was: &Arc<Listener>| {
                was.name == new.name && was.listen != new.listen && was.claimed_by.is_none()
            };
            if let Some(url) = new.claimed_by.as_ref().filter(|_| old.listeners.iter().any(moved)) {
                let Listener { name, listen, .. } = &**new;
                let cause = format!(
                    "listener {name} cannot move to {listen}: etcd is set to listen on {url}"
                );
                return Err(ConfigError::whole_file(&self.origin.to_string(), cause));
            }
        }
        if let Some(rule) = self.rule_lost_since(old) {
            return Err(ConfigError::whole_file(&self.origin.to_string(), rule.why_unknown()));
        }
        let is_new =
            |gap: &&UnreadableFile| old.unreadable.iter().all(|known| known.path != gap.path);
        let mut lost = self.unreadable.iter().filter(is_new);
        match lost.find(|gap| gap.suspect || old_files.includes(&gap.path)) {
            Some(gap) => Err(ConfigError(gap.problem.clone())),
            None => Ok(()),
        }
    }

    /// A rule that a listener has been enforcing, and whose flag now makes no sense.
    fn rule_lost_since(&self, old: &Self) -> Option<&'static Rule> {
        let stays = |was: &&Arc<Listener>| self.listeners.iter().any(|new| new.name == was.name);
        old.listeners.iter().filter(stays).find_map(|was| {
            let Kind::Terminate(was) = &was.kind else { return None };
            let mut enforced = rules::of(&was.callers).filter(|rule| (rule.is_enforced)(was));
            enforced.find(|rule| {
                rule.is_among(&self.etcd.settings.unresolved)
                    && !rule.is_among(&old.etcd.settings.unresolved)
            })
        })
    }
}

fn parse_file(text: &str, name: &str) -> Result<File, ConfigError> {
    if text.trim_start().starts_with("-----BEGIN") {
        return Err(ConfigError::whole_file(
            name,
            "it is a PEM file; give sourcepin's YAML config",
        ));
    }
    let located = |error| ConfigError::from_yaml(name, text, &error);
    crate::yaml::vet(text).map_err(located)?;
    let mut found = None;
    for document in serde_yaml::Deserializer::from_str(text) {
        if let Some(written) = Option::<File>::deserialize(document).map_err(located)?
            && found.replace(written).is_some()
        {
            let cause = "it holds two YAML documents; remove the `---` between them";
            return Err(ConfigError::whole_file(name, cause));
        }
    }
    // An empty file is most often one that is being rewritten. It must not switch everything off.
    found.ok_or_else(|| ConfigError::whole_file(name, "it is empty; begin with `version: 1`"))
}

/// The state of one load.
pub(super) struct Loader<'a> {
    pub(super) origin: &'a Origin,
    text: &'a str,
    pub(super) files: &'a mut Files,
    expiries: BTreeMap<PathBuf, SystemTime>,
    warnings: Vec<Problem>,
    unreadable: Vec<UnreadableFile>,
}

impl Loader<'_> {
    fn resolve(mut self, written: File) -> Result<Config, ConfigError> {
        if let Some(version) = written.version.filter(|version| *version != 1) {
            return Err(self.error("version", format!("this release reads 1, not {version}")));
        }
        let written_vips: Vec<_> = written.vips.into_iter().flatten().map(|net| net.0).collect();
        let vips: AddrSet = written_vips.iter().copied().map(vips_in).collect();
        let source = written.source.map(|source| source.0).unwrap_or_default();
        let etcd = etcd::resolve(&mut self, written.etcd.unwrap_or_default())?;
        let outbound = written.outbound.map(|written| self.outbound(written, &etcd)).transpose()?;
        let inbound = written.inbound.map(|written| self.inbound(written, &etcd)).transpose()?;
        source::check(&self, &source, &vips, &etcd, outbound.as_ref())?;
        let mut listeners = Vec::new();
        for (index, written) in written.listeners.into_iter().flatten().enumerate() {
            listeners.push(Arc::new(listener::resolve(&mut self, index, written, &etcd, &vips)?));
        }
        let admin =
            written.admin.map(|admin| admin.listen.map_or(Config::DEFAULT_ADMIN, |at| at.0));
        conflicts::check(&self, &listeners, outbound.as_ref(), admin, &vips)?;
        if outbound.is_none() && listeners.is_empty() {
            self.warn("", "there is no `outbound` and no listener, so nothing is pinned");
        }
        Ok(Config {
            timeouts: self.timeouts(written.timeouts.unwrap_or_default())?,
            records: written.records.and_then(|records| records.to).unwrap_or_default(),
            resolver: Arc::new(Resolver::from_system(self.files)),
            origin: self.origin.clone(),
            expiries: self.expiries,
            warnings: self.warnings,
            unreadable: self.unreadable,
            source,
            vips,
            written_vips,
            etcd,
            outbound,
            inbound,
            listeners,
            admin,
        })
    }

    fn outbound(&mut self, written: file::Outbound, etcd: &Etcd) -> Result<Outbound, ConfigError> {
        self.not_empty("outbound.peer_ports", written.peer_ports.as_deref())?;
        self.not_empty("outbound.destinations", written.destinations.as_deref())?;
        let mut peer_ports: BTreeSet<u16> = match written.peer_ports {
            Some(ports) => ports.iter().map(|port| port.0).collect(),
            None => etcd.peer_urls().map(|url| url.port).filter(|port| *port != 0).collect(),
        };
        if peer_ports.is_empty() {
            peer_ports.insert(etcd::PEER_PORT);
        }
        let mode = written.mode.unwrap_or_default();
        let listen = written.listen.map_or(Config::DEFAULT_TUNNEL, |at| at.0);
        if !listen.ip().is_loopback() {
            let cause = "only a loopback address is allowed: whoever reaches the tunnel dials with \
                         this node's certified address";
            return Err(self.error("outbound.listen", cause));
        }
        if mode == Mode::Tunnel && peer_ports.contains(&listen.port()) {
            let cause = "this is a peer port, so the tunnel could loop to itself; use another";
            return Err(self.error("outbound.listen", cause));
        }
        let outbound =
            Outbound { mode, peer_ports, destinations: set(written.destinations), listen };
        self.warn_of_unpinned_members(&outbound, etcd);
        Ok(outbound)
    }

    fn inbound(&self, written: file::Inbound, etcd: &Etcd) -> Result<Inbound, ConfigError> {
        self.not_empty("inbound.peer_ports", written.peer_ports.as_deref())?;
        self.not_empty("inbound.client_ports", written.client_ports.as_deref())?;
        let ports = |written: Option<Vec<Port>>, listened: &[Url], advertised: &[Url], usual| {
            let urls = if listened.is_empty() { advertised } else { listened };
            let ports: BTreeSet<u16> = match written {
                Some(ports) => ports.iter().map(|port| port.0).collect(),
                None => urls.iter().map(|url| url.port).filter(|port| *port != 0).collect(),
            };
            if ports.is_empty() { [usual].into() } else { ports }
        };
        let settings = &etcd.settings;
        Ok(Inbound {
            peer_ports: ports(
                written.peer_ports,
                &settings.listen_peer_urls,
                &settings.advertise_peer_urls,
                etcd::PEER_PORT,
            ),
            client_ports: ports(
                written.client_ports,
                &settings.listen_client_urls,
                &settings.advertise_client_urls,
                etcd::CLIENT_PORT,
            ),
        })
    }

    /// This member's own URL stands for the others: the first node's settings name no other.
    fn warn_of_unpinned_members(&mut self, outbound: &Outbound, etcd: &Etcd) {
        let others = etcd.settings.initial_cluster.iter().map(|(_, url)| url);
        let urls: Vec<&Url> = others.chain(&etcd.settings.advertise_peer_urls).collect();
        let listed = |ip| outbound.destinations.as_ref().is_none_or(|listed| listed.contains(ip));
        let left_out = |test: &dyn Fn(&Url) -> bool| -> BTreeSet<String> {
            urls.iter().filter(|url| test(url)).map(ToString::to_string).collect()
        };
        let by_port = left_out(&|url| !outbound.peer_ports.contains(&url.port));
        let by_address = left_out(&|url| url.host.ip().is_some_and(|ip| !listed(ip)));
        for (key, urls) in [("outbound.peer_ports", by_port), ("outbound.destinations", by_address)]
        {
            if !urls.is_empty() {
                let urls = crate::text::list(urls);
                self.warn(
                    key,
                    format!("it leaves out {urls}; dials to such members are not pinned"),
                );
            }
        }
    }

    fn timeouts(&self, written: file::Timeouts) -> Result<Timeouts, ConfigError> {
        let get = |key: &str, span: Option<Span>, default: u64, least: Duration| {
            let span = span.map_or(Duration::from_secs(default), |span| span.0);
            let cause = format!("must be at least {}", humantime::format_duration(least));
            if span < least { Err(self.error(&format!("timeouts.{key}"), cause)) } else { Ok(span) }
        };
        Ok(Timeouts {
            handshake: get("handshake", written.handshake, 10, Duration::from_millis(1))?,
            connect: get("connect", written.connect, 3, Duration::from_millis(1))?,
            drain: get("drain", written.drain, 5, Duration::ZERO)?,
            dead_peer: get("dead_peer", written.dead_peer, 30, Duration::from_secs(1))?,
        })
    }

    /// An empty list could mean "all" or "none", so it is refused.
    pub(super) fn not_empty<T>(&self, key: &str, list: Option<&[T]>) -> Result<(), ConfigError> {
        match list {
            Some([]) => Err(self.error(key, "the list is empty; give it at least one entry")),
            _ => Ok(()),
        }
    }

    pub(super) fn path(&self, written: &Path) -> PathBuf {
        match self.origin {
            Origin::File(file) => file.parent().unwrap_or(Path::new("")).join(written),
            Origin::BuiltIn => written.to_owned(),
        }
    }

    pub(super) fn note_expiry(&mut self, path: &Path, certificates: &[Certificate]) {
        if let Some(first) = certificates.iter().map(|certificate| certificate.not_after).min() {
            self.expiries.insert(path.to_owned(), first);
        }
    }

    pub(super) fn error(&self, key: &str, message: impl fmt::Display) -> ConfigError {
        ConfigError(Problem {
            file: self.origin.to_string(),
            line: locate::line(self.text, key),
            key: key.to_owned(),
            message: message.to_string(),
        })
    }

    pub(super) fn warn(&mut self, key: &str, message: impl fmt::Display) {
        self.warnings.push(self.error(key, message).0);
    }

    pub(super) fn gap(&mut self, path: &Path, cause: impl fmt::Display, suspect: bool) {
        let problem = self.error("etcd.settings", cause).0;
        self.unreadable.push(UnreadableFile { path: path.to_owned(), problem, suspect });
    }
}

pub(super) fn set(nets: Option<Vec<Net>>) -> Option<AddrSet> {
    nets.map(|nets| nets.into_iter().map(|net| net.0).collect())
}

impl From<Option<PathBuf>> for Origin {
    fn from(path: Option<PathBuf>) -> Self {
        path.map_or(Self::BuiltIn, Self::File)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn => f.write_str("(built-in config)"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}
