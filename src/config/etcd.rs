//! The `etcd` section: etcd's own settings, with the explicit keys laid over them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::file::{self, TlsVersion};
use super::load::Loader;
use super::rules::RULES;
use super::scalar::EtcdUrl;
use super::{ConfigError, Etcd, Origin, SanCheck};
use crate::etcd::{Settings, Url, members};
use crate::pki::tls::Version;
use crate::pki::{Certificate, Host};

pub(super) const PEER_PORT: u16 = 2380;
pub(super) const CLIENT_PORT: u16 = 2379;

pub(super) fn resolve(loader: &mut Loader<'_>, written: file::Etcd) -> Result<Etcd, ConfigError> {
    if let (Some(TlsVersion::Tls13), Some(TlsVersion::Tls12)) =
        (written.tls_min_version, written.tls_max_version)
    {
        let cause = "TLS1.2 is below `tls_min_version`; use TLS1.3, or leave this key out";
        return Err(loader.error("etcd.tls_max_version", cause));
    }
    let path = written.settings.as_deref().map(|path| loader.path(path));
    let stood_in_for = written.peer_urls.is_some() || written.peer_cert.is_some();
    let read = path.as_deref().and_then(|path| {
        let suspect = !stood_in_for && *loader.origin != Origin::BuiltIn;
        Settings::load(path, loader.files).map_err(|error| loader.gap(path, error, suspect)).ok()
    });
    let was_read = read.is_some();
    let mut settings = read.unwrap_or_default();

    let dial_key = match (&written.peer_client_cert, &settings.peer.client_cert) {
        (Some(_), _) => Some("etcd.peer_client_cert"),
        (None, None) if written.peer_cert.is_some() => Some("etcd.peer_cert"),
        (None, _) => None,
    };
    let server_key = written.server_cert.as_ref().map(|_| "etcd.server_cert");
    let rule = |flag: &String| RULES.iter().find(|rule| rule.flag == flag);
    settings.unresolved.retain(|flag| !rule(flag).is_some_and(|rule| (rule.is_written)(&written)));
    apply(loader, written, &mut settings);
    // A rule is left to the listeners that would enforce it.
    let mut unknown = settings.unresolved.iter().filter(|flag| rule(flag).is_none()).peekable();
    if unknown.peek().is_some() && !stood_in_for {
        let flags = crate::text::list(unknown.map(|flag| format!("--{flag}")));
        let advice = "give explicit keys such as `etcd.peer_urls` and `etcd.peer_cert`";
        loader.warn("etcd.settings", format!("cannot work out the value of {flags}; {advice}"));
    }
    Ok(Etcd {
        dial_cert: certificate(loader, settings.peer.dial_cert(), dial_key)?,
        server_cert: certificate(loader, settings.client.cert.as_deref(), server_key)?,
        stored_members: settings.data_dir.as_deref().and_then(members::stored).unwrap_or_default(),
        path,
        was_read,
        settings,
    })
}

fn apply(loader: &Loader<'_>, written: file::Etcd, settings: &mut Settings) {
    fn replace<T>(value: &mut T, explicit: Option<T>) {
        explicit.into_iter().for_each(|explicit| *value = explicit);
    }
    let path = |explicit: Option<PathBuf>| explicit.map(|path| Some(loader.path(&path)));
    let urls = |urls: Vec<EtcdUrl>| urls.into_iter().map(|url| url.0).collect::<Vec<_>>();
    let unnamed = |urls: Vec<EtcdUrl>| urls.into_iter().map(|url| (String::new(), url.0)).collect();
    let version = |version| match version {
        TlsVersion::Tls12 => Some(Version::Tls12),
        TlsVersion::Tls13 => Some(Version::Tls13),
    };
    replace(&mut settings.advertise_peer_urls, written.peer_urls.map(urls));
    replace(&mut settings.advertise_client_urls, written.client_urls.map(urls));
    replace(&mut settings.initial_cluster, written.initial_cluster.map(unnamed));
    replace(&mut settings.peer.cert, path(written.peer_cert));
    replace(&mut settings.peer.key, path(written.peer_key));
    replace(&mut settings.peer.client_cert, path(written.peer_client_cert));
    replace(&mut settings.peer.client_key, path(written.peer_client_key));
    replace(&mut settings.peer.ca, path(written.peer_ca));
    replace(&mut settings.peer.crl, path(written.peer_crl));
    replace(&mut settings.peer.allowed_cns, written.peer_allowed_cns);
    replace(&mut settings.peer.allowed_hostnames, written.peer_allowed_hostnames);
    replace(&mut settings.client.cert, path(written.server_cert));
    replace(&mut settings.client.crl, path(written.client_crl));
    replace(&mut settings.client.allowed_hostnames, written.client_allowed_hostnames);
    replace(&mut settings.tls_versions.min, written.tls_min_version.map(version));
    replace(&mut settings.tls_versions.max, written.tls_max_version.map(version));
    replace(&mut settings.cipher_suites, written.cipher_suites);
}

/// A file that an explicit key names must be there. One that etcd's settings name may come later.
pub(super) fn certificate(
    loader: &mut Loader<'_>,
    path: Option<&Path>,
    explicit_key: Option<&str>,
) -> Result<Option<Certificate>, ConfigError> {
    let Some(path) = path else { return Ok(None) };
    match (Certificate::load_all(path, loader.files), explicit_key) {
        (Ok(chain), _) => {
            loader.note_expiry(path, &chain);
            Ok(chain.into_iter().next())
        }
        (Err(error), Some(key)) => Err(loader.error(key, error)),
        (Err(error), None) => {
            loader.gap(path, error, false);
            Ok(None)
        }
    }
}

impl Etcd {
    /// Every peer URL that is known: this member's and the initial cluster's.
    pub(crate) fn peer_urls(&self) -> impl Iterator<Item = &Url> {
        let Settings { advertise_peer_urls, listen_peer_urls, initial_cluster, .. } =
            &self.settings;
        let others = initial_cluster.iter().map(|(_, url)| url);
        advertise_peer_urls.iter().chain(listen_peer_urls).chain(others)
    }

    /// Whether `address` is, or may be, some member's peer port.
    pub(super) fn is_peer_port(&self, address: SocketAddr) -> bool {
        let by_name = |url: &Url| url.port == address.port() && url.host.ip().is_none();
        address.port() == PEER_PORT
            || self.peer_urls().any(|url| by_name(url) || listens_on(url, address))
    }

    /// What this member does to its peers, which is the best guide to what they do to it.
    pub(crate) fn san_check(&self) -> SanCheck {
        let Settings { listen_peer_urls, advertise_peer_urls, peer, unresolved, .. } =
            &self.settings;
        let urls = if listen_peer_urls.is_empty() { advertise_peer_urls } else { listen_peer_urls };
        let is_plain = !urls.is_empty() && urls.iter().all(|url| !url.tls);
        if self.settings.skip_peer_san_check || is_plain {
            SanCheck::Off
        } else if unresolved.iter().any(|flag| flag.ends_with("skip-client-san-verification")) {
            SanCheck::Unknown
        } else if peer.client_cert_auth || peer.ca.is_some() {
            // etcd demands a certificate as soon as it has a CA, whatever the other flag says.
            SanCheck::On
        } else if self.was_read && unresolved.is_empty() && !urls.is_empty() {
            SanCheck::Off
        } else {
            SanCheck::Unknown
        }
    }

    /// Whether peers would be accepted from behind a plain relay, with no check bypassed.
    pub(super) fn san_check_is_off(&self) -> bool {
        let listeners = &self.settings.listen_peer_urls;
        self.settings.skip_peer_san_check
            || (!listeners.is_empty() && listeners.iter().all(|url| !url.tls))
    }

    /// The URL by which the local etcd listens on `address`, for clients or for peers.
    pub(super) fn listener_at(&self, address: SocketAddr) -> Option<&Url> {
        let Settings { listen_client_urls, listen_peer_urls, .. } = &self.settings;
        listen_client_urls.iter().chain(listen_peer_urls).find(|url| listens_on(url, address))
    }
}

/// Where a listen URL binds. etcd takes only addresses and `localhost` there.
pub(super) fn bound_address(url: &Url) -> Option<SocketAddr> {
    match &url.host {
        Host::Name(_) if url.host.is_loopback() => Some(([127, 0, 0, 1], url.port).into()),
        _ => url.socket_addr(),
    }
}

/// Go listens on both families for either unspecified address.
pub(super) fn listens_on(url: &Url, address: SocketAddr) -> bool {
    bound_address(url).is_some_and(|bound| {
        bound.port() == address.port()
            && (bound.ip().is_unspecified() || bound.ip() == address.ip())
    })
}
