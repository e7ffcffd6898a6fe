//! What must hold before anything is written. Each check returns the faults that it finds.

use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use socket2::{Domain, Socket, Type};

use super::{CONFIG, Job, manifest, read};
use crate::config::{Config, Mode};
use crate::node::Netlink;
use crate::route;

/// Says what will be pinned, if it is local and etcd's peers will accept it.
pub(super) async fn address(config: &Config, netlink: &Netlink) -> Result<String, String> {
    let choice = route::choose_source(config, netlink).await.map_err(|error| error.to_string())?;
    let chosen = format!("the address to pin is {}: {}", choice.pins, choice.why);
    if config.etcd.dial_cert.is_none() {
        return Ok(format!("{chosen}; there is no peer certificate to check it against yet"));
    }
    route::certify(config, choice.pins).await.map_err(|error| error.to_string())?;
    Ok(chosen)
}

/// etcd's files may all be yet to come, on a node about to join. One that is there must be sound.
pub(super) fn etcd_files(config: &Config) -> impl Iterator<Item = String> {
    let is_fault = |path: &PathBuf| path.exists() || !path.starts_with("/etc/kubernetes");
    config
        .unreadable
        .iter()
        .filter(move |gap| is_fault(&gap.path))
        .map(|gap| gap.problem.to_string())
}

/// Where kubelet's probes go.
pub(super) fn admin(config: &Config) -> Result<SocketAddr, String> {
    match config.admin {
        Some(at) if at.ip().is_loopback() => Ok(at),
        Some(at) if at.ip() == Ipv4Addr::UNSPECIFIED => Ok((Ipv4Addr::LOCALHOST, at.port()).into()),
        Some(at) if at.ip() == Ipv6Addr::UNSPECIFIED => Ok((Ipv6Addr::LOCALHOST, at.port()).into()),
        _ => Err(format!(
            "kubelet probes the pod on loopback, so {CONFIG} needs `admin`, on a loopback or \
             wildcard address"
        )),
    }
}

/// A running pod holds its own ports, and is unready if it lacks one.
pub(super) fn ports(config: &Config, pod_runs: bool) -> Vec<String> {
    let tunnel = config.outbound_in(Mode::Tunnel).map(|outbound| outbound.listen);
    // A listener on a port of etcd's waits until etcd has been moved.
    let open = config.listeners.iter().filter(|listener| listener.claimed_by.is_none());
    let lowest = fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    let lowest = lowest.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(1024);
    let fault = |at: SocketAddr| {
        if at.port() < lowest {
            return Some(format!("the pod is not root, so it cannot listen on {at}"));
        }
        (!pod_runs && is_taken(at))
            .then(|| format!("{at} is in use; `ss -ltnp sport = :{}` shows by what", at.port()))
    };
    let all = config.admin.into_iter().chain(tunnel).chain(open.map(|listener| listener.listen));
    all.filter_map(fault).collect()
}

/// Binds without listening, so that no client is ever accepted.
fn is_taken(address: SocketAddr) -> bool {
    let bound = Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(|socket| {
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())
    });
    bound.is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}

/// kubelet runs every file in its folder, whatever the extension, unless the name begins with a dot.
pub(super) fn stray_copies(job: &Job) -> Vec<String> {
    let entries = crate::files::entries(&job.manifests);
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let others =
        visible.map(|entry| entry.path()).filter(|path| path.is_file() && *path != job.manifest());
    let strays = others
        .filter(|path| read(path).ok().flatten().is_some_and(|it| manifest::runs_sourcepin(&it)));
    strays
        .map(|path| {
            format!(
                "kubelet also runs sourcepin from {}: move it out of that folder",
                path.display()
            )
        })
        .collect()
}
