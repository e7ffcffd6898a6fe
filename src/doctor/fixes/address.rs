//! Fixes for the addresses that etcd listens on and advertises.

use std::net::{IpAddr, Ipv4Addr};

use super::remedy::Certificate;
use super::shell::flag;
use super::step::{Step, alternatively, only_when};
use super::target::Target;
use super::{etcd_flags, membership, signing};
use crate::distribution::Distribution;
use crate::doctor::facts::is_wildcard;
use crate::doctor::symptom::{Role, Side};
use crate::etcd::{Settings, Url};
use crate::pki::Host;

/// One of etcd's two ports: its flags and their present values.
struct Port<'a> {
    side: Side,
    role: Role,
    number: u16,
    listen_flag: &'static str,
    listened: &'a [Url],
    advertise_flag: &'static str,
    advertised: &'a [Url],
}

impl<'a> Port<'a> {
    fn of(etcd: Option<&'a Settings>, side: Side) -> Self {
        match side {
            Side::Peer => Self {
                side,
                role: Role::Peer,
                number: 2380,
                listen_flag: "listen-peer-urls",
                listened: etcd.map_or(&[], |etcd| &etcd.listen_peer_urls),
                advertise_flag: "initial-advertise-peer-urls",
                advertised: etcd.map_or(&[], |etcd| &etcd.advertise_peer_urls),
            },
            Side::Client => Self {
                side,
                role: Role::Server,
                number: 2379,
                listen_flag: "listen-client-urls",
                listened: etcd.map_or(&[], |etcd| &etcd.listen_client_urls),
                advertise_flag: "advertise-client-urls",
                advertised: etcd.map_or(&[], |etcd| &etcd.advertise_client_urls),
            },
        }
    }

    /// Advertises `urls`. etcd checks a peer URL against `--initial-cluster` at its first start.
    fn advertise(&self, etcd: Option<&Settings>, urls: &[Url]) -> Vec<String> {
        let listed =
            etcd.filter(|etcd| self.side == Side::Peer && !etcd.initial_cluster.is_empty());
        let cluster = listed.map(|etcd| membership::initial_cluster_with(etcd, urls));
        [flag(self.advertise_flag, urls)].into_iter().chain(cluster).collect()
    }

    /// The steps that put `host` in this port's certificate, unless it needs none.
    fn certify(&self, target: &Target<'_>, url: &Url) -> Vec<Step> {
        let certificate = Certificate::Of(self.role);
        let sans = target.files(&certificate).and_then(|file| file.sans);
        if !url.tls || sans.is_some_and(|sans| sans.covers(&url.host)) {
            return Vec::new();
        }
        signing::add_host(target, &certificate, &url.host)
    }
}

/// The flags alone would only turn a refused connection into an x509 error.
pub(super) fn listen_beyond_loopback(target: &Target<'_>, host: &Host, side: Side) -> Vec<Step> {
    if target.generates_flags() {
        return match side {
            Side::Peer => etcd_flags::choose_address(target, Some(host)),
            Side::Client => signing::add_host(target, &Certificate::Of(Role::Server), host),
        };
    }
    let port = Port::of(target.etcd, side);
    let assumed =
        [Url { tls: true, host: Host::Ip(Ipv4Addr::LOCALHOST.into()), port: port.number }];
    let listened = if port.listened.is_empty() { &assumed[..] } else { port.listened };
    let url = Url { host: host.clone(), ..listened[0].clone() };
    let is_loopback = |urls: &[Url]| urls.iter().all(|url| url.host.is_loopback());
    let mut flags = Vec::new();
    if is_loopback(listened) {
        // etcd listens on addresses only, never on names.
        let everywhere = Url { host: Host::Ip(Ipv4Addr::UNSPECIFIED.into()), ..url.clone() };
        let urls = if host.ip().is_some() {
            [listened, &[url.clone()][..]].concat()
        } else {
            vec![everywhere]
        };
        flags.push(flag(port.listen_flag, urls));
    }
    if is_loopback(port.advertised) {
        flags.extend(port.advertise(target.etcd, std::slice::from_ref(&url)));
    }
    let mut steps = port.certify(target, &url);
    if !flags.is_empty() {
        let warning =
            if url.tls { "" } else { ", which without TLS admits anyone who can reach it" };
        steps.push(etcd_flags::edit(target, &format!("Serve {url}{warning}"), flags));
    }
    let name = target.etcd.and_then(|etcd| etcd.name.as_ref());
    let member = target.members.iter().find(|member| Some(&member.name) == name);
    if let Some(member) =
        member.filter(|member| side == Side::Peer && is_loopback(&member.peer_urls))
    {
        steps.push(membership::store_urls(target, Some(member), &[url], None));
    }
    steps
}

pub(super) fn restore(target: &Target<'_>, absent: &Host, local: Option<IpAddr>) -> Vec<Step> {
    let show = match target.distribution {
        Some(Distribution::Talos) => "talosctl get links; talosctl get addresses",
        _ => "ip -brief link; ip -brief address",
    };
    let link = Step::new(format!(
        "Check that the link is up, and get the address {absent} back: make it static or reserve \
         its DHCP lease, and have etcd start after the network. Nothing else then needs to change"
    ));
    let mut steps = vec![link.run(show)];
    let changed = "If the node's address has changed for good";
    if target.generates_flags() {
        let chosen = etcd_flags::choose_address(target, local.map(Host::Ip).as_ref());
        steps.extend(alternatively(only_when(changed, chosen)));
        return steps;
    }
    let floating = format!("If {absent} is a floating or public IP (1:1 NAT)");
    let ports = [Side::Peer, Side::Client].map(|side| Port::of(target.etcd, side));
    let listen = |new: Host| -> Vec<String> {
        let affected = ports.iter().filter(|port| has_host(port.listened, absent));
        affected.map(|port| flag(port.listen_flag, replace(port.listened, absent, &new))).collect()
    };
    let action = "Go on advertising it, and give --listen-peer-urls and --listen-client-urls the node's own address";
    let flags = local.map(|local| listen(local.into())).unwrap_or_default();
    let step = if flags.is_empty() {
        Step::new(action).restarting_etcd()
    } else {
        etcd_flags::edit(target, action, flags)
    };
    steps.push(step.when(&floating).alternative());
    let moved = match local.filter(|_| target.etcd.is_some()) {
        Some(local) => move_member(target, absent, local, &[Side::Peer, Side::Client]),
        None => vec![move_in_words(absent)],
    };
    steps.extend(alternatively(only_when(changed, moved)));
    steps
}

pub(super) fn advertise_own(
    target: &Target<'_>,
    vip: &Url,
    local: Option<IpAddr>,
    side: Side,
) -> Vec<Step> {
    if target.generates_flags() {
        return etcd_flags::choose_address(target, local.map(Host::Ip).as_ref());
    }
    match local.filter(|_| target.etcd.is_some()) {
        Some(local) if side == Side::Peer => {
            move_member(target, &vip.host, local, &[Side::Peer, Side::Client])
        }
        Some(local) => move_member(target, &vip.host, local, &[side]),
        None => vec![move_in_words(&vip.host)],
    }
}

fn move_in_words(old: &Host) -> Step {
    Step::new(format!(
        "Put the node's own address in place of {old}: in both of etcd's certificates, in its listen \
         and advertise URLs, and in the stored peer URL, with `etcdctl member update`"
    ))
    .restarting_etcd()
}

/// Puts `new` in place of `old`, and keeps each URL's scheme and port.
fn move_member(target: &Target<'_>, old: &Host, new: IpAddr, sides: &[Side]) -> Vec<Step> {
    let new = Host::Ip(new);
    let (mut steps, mut flags) = (Vec::new(), Vec::new());
    let (mut peer_urls, mut endpoint) = (Vec::new(), None);
    for port in sides.iter().map(|side| Port::of(target.etcd, *side)) {
        if has_host(port.listened, old) {
            flags.push(flag(port.listen_flag, replace(port.listened, old, &new)));
        } else if let Some(url) = port.advertised.iter().find(|url| url.host == *old)
            && !port.listened.iter().any(|url| url.host == new || is_wildcard(&url.host))
        {
            let added = Url { host: new.clone(), ..url.clone() };
            flags.push(flag(port.listen_flag, port.listened.iter().chain([&added])));
        }
        if has_host(port.advertised, old) {
            let urls = replace(port.advertised, old, &new);
            flags.extend(port.advertise(target.etcd, &urls));
            steps.extend(
                urls.iter()
                    .find(|url| url.host == new)
                    .into_iter()
                    .flat_map(|url| port.certify(target, url)),
            );
            match port.side {
                Side::Peer => peer_urls = urls,
                Side::Client => endpoint = urls.into_iter().next(),
            }
        }
    }
    if flags.is_empty() {
        return vec![move_in_words(old)];
    }
    steps.push(etcd_flags::edit(target, &format!("Use {new} in place of {old}"), flags));
    if !peer_urls.is_empty() {
        let member = target.members.iter().find(|member| has_host(&member.peer_urls, old));
        steps.push(membership::store_urls(target, member, &peer_urls, endpoint));
    }
    steps
}

fn has_host(urls: &[Url], host: &Host) -> bool {
    urls.iter().any(|url| url.host == *host)
}

fn replace(urls: &[Url], old: &Host, new: &Host) -> Vec<Url> {
    let mut replaced: Vec<Url> = Vec::new();
    for url in urls {
        let url =
            if url.host == *old { Url { host: new.clone(), ..url.clone() } } else { url.clone() };
        if !replaced.contains(&url) {
            replaced.push(url);
        }
    }
    replaced
}
