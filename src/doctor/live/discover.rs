//! Finds etcd's settings, the API server's endpoints and the VIPs, where distributions keep them.

use std::fs::{self, File};
use std::io::{ErrorKind, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::{Request, Survey};
use crate::config::{Config, Mode, Origin};
use crate::doctor::Reader;
use crate::doctor::facts::{EndpointList, own_urls};
use crate::doctor::network::Vip;
use crate::doctor::symptom::{CertFile, Role, Symptom};
use crate::doctor::vips::{Keepalived, kube_vip};
use crate::etcd::settings::{Flags, Launch, SettingsError, Variables, pod, shell};
use crate::etcd::{Settings, TlsSettings, Url};
use crate::pki::Certificate;
use crate::text::list;

const MANIFESTS: &str = "/etc/kubernetes/manifests";
/// kubeadm, OpenShift, RKE2, k3s, kubespray, and then etcd on its own.
const ETCD_PLACES: [&str; 8] = [
    "/etc/kubernetes/manifests/etcd.yaml",
    "/etc/kubernetes/manifests/etcd-pod.yaml",
    "/var/lib/rancher/rke2/agent/pod-manifests/etcd.yaml",
    "/var/lib/rancher/k3s/server/db/etcd/config",
    "/etc/etcd.env",
    "/etc/systemd/system/etcd.service",
    "/etc/etcd/etcd.conf",
    "/etc/default/etcd",
];
const KEEPALIVED: &str = "/etc/keepalived/keepalived.conf";
const MAX_INCLUDED: usize = 64;
const LOG_TAIL: i64 = 256 << 10;

#[derive(Default)]
pub(super) struct Found {
    pub(super) settings: Settings,
    /// The other static pods are looked for beside it.
    path: Option<PathBuf>,
    /// The settings are from that file.
    pub(super) was_read: bool,
}

pub(super) fn etcd(request: &Request, survey: &mut Survey) -> Result<Found, String> {
    let found = match (&request.config, &request.etcd) {
        (Some(config), _) => from_config(config, survey)?,
        (None, Some(path)) => match Settings::load(path, &mut survey.files) {
            Ok(settings) => Found { settings, path: Some(path.clone()), was_read: true },
            Err(error) if is(&error, ErrorKind::PermissionDenied) => {
                from_process(&error.to_string(), survey)
            }
            Err(error) => return Err(error.to_string()),
        },
        (None, None) => anywhere(survey),
    };
    if !found.settings.unresolved.is_empty() {
        survey.note(format!(
            "These settings of etcd's could not be worked out: {}. Give explicit `etcd` keys with --config.",
            list(&found.settings.unresolved)
        ));
    }
    Ok(found)
}

fn from_config(path: &Path, survey: &mut Survey) -> Result<Found, String> {
    let config = Config::load(&Origin::File(path.to_owned()), &mut survey.files)
        .map_err(|it| it.to_string())?;
    if let Some(gap) =
        config.unreadable.iter().find(|gap| Some(&gap.path) == config.etcd.path.as_ref())
    {
        survey.note(format!("etcd's settings were not checked: {}.", gap.problem));
    }
    let facts = &mut survey.facts;
    facts
        .vips
        .extend(config.written_vips.iter().map(|net| Vip::declared(*net, "`vips` in the config")));
    facts.shim.tunnel = config
        .outbound_in(Mode::Tunnel)
        .map(|outbound| outbound.listen)
        .filter(|_| config.etcd.was_read);
    facts.shim.listeners = config.listeners.iter().map(|listener| listener.listen).collect();
    Ok(Found {
        settings: config.etcd.settings,
        path: config.etcd.path,
        was_read: config.etcd.was_read,
    })
}

fn anywhere(survey: &mut Survey) -> Found {
    if Path::new(Config::INSTALLED).exists() {
        match from_config(Path::new(Config::INSTALLED), survey) {
            Ok(found) if found.settings != Settings::default() => return found,
            Ok(_) => {}
            Err(error) => survey.note(format!("sourcepin's config was not used: {error}.")),
        }
    }
    let mut why = format!("there is no {}", ETCD_PLACES[0]);
    for path in ETCD_PLACES.map(Path::new) {
        match Settings::load(path, &mut survey.files) {
            Ok(settings) => return Found { settings, path: Some(path.to_owned()), was_read: true },
            Err(error) if is(&error, ErrorKind::NotFound) && !path.exists() => {}
            Err(error) => {
                why = error.to_string();
                break;
            }
        }
    }
    from_process(&why, survey)
}

/// kubeadm's manifests are for root alone, but anyone can see a command line.
fn from_process(why: &str, survey: &mut Survey) -> Found {
    let is_here = |etcd: &Settings| {
        own_urls(etcd)
            .filter_map(|url| url.host.ip())
            .any(|it| !it.is_loopback() && survey.facts.node_with(it).is_some())
    };
    let (settings, note) =
        if let Some(running) = processes("etcd").map(Settings::from).find(is_here) {
            (running, "etcd's environment was not checked, and its flags are the running process's")
        } else if let Some(usual) = as_kubeadm_would(survey) {
            (usual, "etcd's settings were not checked, and kubeadm's usual ones stand in for them")
        } else {
            (Settings::default(), "etcd's settings, certificates and peers were not checked")
        };
    let or_root = if nix::unistd::geteuid().is_root() { "" } else { ", or run as root" };
    survey.note(format!("{note}: {why}. Name the file with --etcd{or_root}."));
    Found { settings, path: None, was_read: false }
}

/// kubeadm's certificates are there before its manifest is, and anyone can read them.
fn as_kubeadm_would(survey: &mut Survey) -> Option<Settings> {
    let tls = |role| {
        let CertFile { cert, key, ca, .. } = CertFile::named_by(role, None);
        TlsSettings { cert: Some(cert), key: Some(key), ca: Some(ca), ..TlsSettings::default() }
    };
    let (peer, client) = (tls(Role::Peer), tls(Role::Server));
    let certificate = Certificate::load(peer.cert.as_deref()?, &mut survey.files).ok()?;
    let own = certificate
        .sans
        .ips
        .iter()
        .find(|it| !it.is_loopback() && survey.facts.node_with(**it).is_some());
    let advertise_peer_urls =
        own.map(|own| Url { tls: true, host: (*own).into(), port: 2380 }).into_iter().collect();
    Some(Settings { advertise_peer_urls, peer, client, ..Settings::default() })
}

fn processes(program: &str) -> impl Iterator<Item = Launch> {
    entries(Path::new("/proc"), "*").into_iter().filter_map(move |process| {
        let line = fs::read_to_string(process.join("cmdline")).ok()?;
        let words: Vec<String> = line.split_terminator('\0').map(str::to_owned).collect();
        let mut flags = Flags::default();
        flags.add_arguments(&shell::arguments_of(&words, program, &mut Variables::new())?);
        Some(Launch::of(flags, Variables::new()))
    })
}

pub(super) fn api_server(found: &Found, survey: &mut Survey) -> Launch {
    let launch = static_pod(found, "kube-apiserver", survey).or_else(|why| match why {
        Some(why) => processes("kube-apiserver").next().ok_or(why),
        None => Ok(Launch::default()),
    });
    let launch = launch.unwrap_or_else(|why| {
        survey.note(format!(
            "The API server's endpoints were not checked: {why}. Name them with --endpoint."
        ));
        Launch::default()
    });
    let written = launch.flags.get("etcd-servers").into_iter().flat_map(|list| list.split(','));
    let urls: Vec<_> = written.filter_map(|url| url.parse().ok()).collect();
    if !urls.is_empty() {
        survey.facts.endpoint_lists.push(EndpointList { name: "--etcd-servers", urls });
    }
    launch
}

/// The error is `None` where there is no such manifest.
fn static_pod(found: &Found, program: &str, survey: &mut Survey) -> Result<Launch, Option<String>> {
    let beside = found.path.as_deref().and_then(Path::parent);
    let names = ["yaml", "yml"].map(|extension| format!("{program}.{extension}"));
    let folders = beside.into_iter().chain([Path::new(MANIFESTS)]);
    for path in folders.flat_map(|folder| names.iter().map(|name| folder.join(name))) {
        match survey.files.read_text(&path) {
            Err(error) if error.cause.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(Some(error.to_string())),
            Ok(text) => {
                let launch = pod::launch(&text, program).map_err(|error| error.to_string());
                let launch = launch.and_then(|it| it.ok_or("it is no pod manifest".to_owned()));
                return launch.map_err(|cause| Some(format!("{}: {cause}", path.display())));
            }
        }
    }
    Err(None)
}

pub(super) fn vips(found: &Found, survey: &mut Survey) {
    match static_pod(found, "kube-vip", survey) {
        Ok(launch) => survey.facts.vips.extend(kube_vip(&launch.environment)),
        Err(Some(why)) => {
            survey.note(format!("kube-vip's VIP was not checked: {why}. Name it with --vip."))
        }
        Err(None) => {}
    }
    let mut keepalived = Keepalived::default();
    read_keepalived(Path::new(KEEPALIVED), &mut keepalived, &mut MAX_INCLUDED.clone(), survey);
    survey.facts.vips.extend(keepalived.finish());
}

fn read_keepalived(
    path: &Path,
    keepalived: &mut Keepalived,
    files_left: &mut usize,
    survey: &mut Survey,
) {
    let Some(left) = files_left.checked_sub(1) else { return };
    *files_left = left;
    let bytes = survey.files.read(path).unwrap_or_else(|error| {
        if error.cause.kind() != ErrorKind::NotFound {
            survey.note(format!(
                "keepalived's VIPs were not checked: {error}. Name them with --vip."
            ));
        }
        Vec::new()
    });
    for line in String::from_utf8_lossy(&bytes).lines() {
        keepalived.line(line);
        if let Some(pattern) = line.trim().strip_prefix("include ") {
            let pattern = path.with_file_name(pattern.trim().trim_matches('"'));
            let name = pattern.file_name().unwrap_or_default().to_string_lossy();
            for included in entries(pattern.parent().unwrap_or(path), &name) {
                read_keepalived(&included, keepalived, files_left, survey);
            }
        }
    }
}

/// Probers show only in etcd's log. Whatever else it holds may be long past, and is left to `explain`.
pub(super) fn port_probes(survey: &mut Survey) {
    let pods = entries(Path::new("/var/log/pods"), "kube-system_etcd-*");
    let logs = pods.iter().flat_map(|pod| entries(&pod.join("etcd"), "*.log"));
    let newest = logs.max_by_key(|log| log.metadata().and_then(|it| it.modified()).ok());
    let Some(mut log) = newest.filter(|log| log.is_file()).and_then(|log| File::open(log).ok())
    else {
        return;
    };
    // A shorter file is read from its start.
    let _ = log.seek(SeekFrom::End(-LOG_TAIL));
    let mut reader = Reader::default();
    if reader.read(std::io::Read::take(log, LOG_TAIL.unsigned_abs())).is_ok() {
        let events = reader.into_facts().events.into_iter();
        survey
            .facts
            .events
            .extend(events.filter(|event| matches!(event.symptom, Symptom::HungUp(_))));
    }
}

/// The entries of `folder` whose names fit `pattern`, which may hold one `*`.
fn entries(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let fits = |name: &str| match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == pattern,
    };
    let all = crate::files::entries(folder);
    let mut paths: Vec<_> =
        all.filter(|it| fits(&it.file_name().to_string_lossy())).map(|it| it.path()).collect();
    paths.sort();
    paths
}

fn is(error: &SettingsError, kind: ErrorKind) -> bool {
    matches!(error, SettingsError::File(error) if error.cause.kind() == kind)
}
