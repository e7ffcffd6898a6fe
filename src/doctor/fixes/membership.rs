//! Fixes for the stored member list, and for flags that disagree with it.

use std::net::Ipv4Addr;

use super::etcd_flags::{self, Rancher};
use super::remedy::Certificate;
use super::shell::{flag, path};
use super::step::{Step, alternatively, only_when};
use super::target::Target;
use crate::distribution::Distribution;
use crate::doctor::facts::{Member, is_wildcard};
use crate::doctor::symptom::Role;
use crate::etcd::Url;
use crate::text::{list, shell_quote};

/// The cluster has other peer URLs stored for `member` than the `urls` that it is at.
pub(super) fn correct_urls(target: &Target<'_>, member: &Member, urls: &[Url]) -> Vec<Step> {
    let stored = member.peer_urls.first().map(|url| &url.host);
    let current = urls.first().map(|url| &url.host);
    let back = || {
        let mut steps = etcd_flags::choose_address(target, stored);
        steps.truncate(1);
        only_when("If the node still has the stored address, or can get it back", steps)
    };
    if let Some(Rancher { program, unit }) = Rancher::of(target) {
        let other = if target.members.len() == 1 {
            Step::new("If this is the only server, store its new address by a reset, which keeps the data")
                .run(format!("systemctl stop {unit}"))
                .run(format!("{program} server --cluster-reset"))
                .run(format!("systemctl start {unit}"))
        } else {
            Step::new(
                "If the other servers have a quorum without it, remove it with `kubectl delete node`, \
                 and join it again with its new address as `node-ip`",
            )
        };
        return [back(), vec![other.restarting_etcd().alternative()]].concat();
    }
    match target.distribution {
        Some(Distribution::Talos | Distribution::OpenShift) => {
            etcd_flags::choose_address(target, current)
        }
        Some(Distribution::K0s) => {
            [back(), alternatively(etcd_flags::choose_address(target, current))].concat()
        }
        _ => vec![store_urls(target, Some(member), urls, None)],
    }
}

/// `endpoint` is a client URL that the member list does not have yet.
pub(super) fn store_urls(
    target: &Target<'_>,
    member: Option<&Member>,
    urls: &[Url],
    endpoint: Option<Url>,
) -> Step {
    let Some(id) = member.and_then(|member| member.id) else {
        return Step::new(format!(
            "Store {} as the member's peer URL, with `etcdctl member update ID --peer-urls=URL` on \
             a working member. `etcdctl member list` shows the ID",
            list(urls)
        ));
    };
    let update =
        format!("etcdctl member update {id:x} {}", shell_quote(&unquoted_flag("peer-urls", urls)));
    match etcdctl_environment(target, endpoint) {
        Some(environment) => Step::new("Store the right URL").run(environment).run(update),
        None => Step::new(
            "Store the right URL, adding etcdctl's usual --endpoints and certificate flags",
        )
        .on("a working member")
        .run(update),
    }
}

fn unquoted_flag(name: &str, urls: &[Url]) -> String {
    format!("--{name}={}", urls.iter().map(Url::to_string).collect::<Vec<_>>().join(","))
}

/// Lets `etcdctl` on the node reach whichever member works.
fn etcdctl_environment(target: &Target<'_>, endpoint: Option<Url>) -> Option<String> {
    let listened = target.etcd.into_iter().flat_map(|etcd| &etcd.listen_client_urls).map(|url| {
        let host = if is_wildcard(&url.host) {
            Ipv4Addr::LOCALHOST.to_string()
        } else {
            url.host.to_string()
        };
        Url { host: crate::pki::Host::new(&host), ..url.clone() }
    });
    let stored = target.members.iter().flat_map(|member| member.client_urls.iter().cloned());
    let mut urls: Vec<Url> = Vec::new();
    for url in endpoint.into_iter().chain(stored).chain(listened) {
        // etcdctl uses the first endpoint's scheme for all.
        if !urls.contains(&url) && urls.first().is_none_or(|first| first.tls == url.tls) {
            urls.push(url);
        }
    }
    let endpoints = shell_quote(&urls.iter().map(Url::to_string).collect::<Vec<_>>().join(","));
    let mut line = format!("export ETCDCTL_API=3 ETCDCTL_ENDPOINTS={endpoints}");
    if urls.first()?.tls {
        let file = target.files(&Certificate::Of(Role::Server))?;
        let (ca, cert, key) = (path(&file.ca), path(&file.cert), path(&file.key));
        line += &format!(" ETCDCTL_CACERT={ca} ETCDCTL_CERT={cert} ETCDCTL_KEY={key}");
    }
    Some(line)
}

pub(super) fn match_stored(target: &Target<'_>) -> Vec<Step> {
    let stale = Step::new(
        "If `etcdctl member list` shows a member that is gone or never started, remove it with \
         `etcdctl member remove`; if it shows a wrong URL, correct that with `etcdctl member update`",
    )
    .on("a working member");
    if target.generates_flags() || target.distribution == Some(Distribution::Kubeadm) {
        return vec![stale, Step::new("Join the node again").restarting_etcd()];
    }
    let joiner = target.etcd.and_then(|etcd| etcd.name.as_deref()).unwrap_or("JOINER_NAME");
    let entries = target.members.iter().flat_map(|member| {
        let name = if member.name.is_empty() { joiner } else { &member.name };
        member.peer_urls.iter().map(move |url| format!("{name}={url}"))
    });
    let action = "Give --initial-cluster exactly the stored members, the joiner among them under its \
                  own --name (`etcdctl member add` it first if it is missing)";
    let setting = (!target.members.is_empty()).then(|| flag("initial-cluster", entries));
    vec![
        Step::new(action).on("the joining member").set_all(setting).restarting_etcd(),
        stale.alternative(),
    ]
}

pub(super) fn match_initial_cluster(target: &Target<'_>) -> Vec<Step> {
    let action = "Give this member an entry in --initial-cluster with its own --name and exactly the \
                  URLs of --initial-advertise-peer-urls: scheme, host and port";
    if target.generates_flags() {
        return etcd_flags::choose_address(target, None);
    }
    let setting = target.etcd.filter(|etcd| !etcd.advertise_peer_urls.is_empty());
    let setting = setting.map(|etcd| initial_cluster_with(etcd, &etcd.advertise_peer_urls));
    vec![Step::new(action).set_all(setting).restarting_etcd()]
}

/// `--initial-cluster` with `urls` as this member's entries.
pub(super) fn initial_cluster_with(etcd: &crate::etcd::Settings, urls: &[Url]) -> String {
    let name = etcd.name.as_deref().unwrap_or("default");
    let others =
        etcd.initial_cluster.iter().filter(|(other, url)| other != name && !urls.contains(url));
    let entries =
        urls.iter().map(|url| (name, url)).chain(others.map(|(name, url)| (&**name, url)));
    flag("initial-cluster", entries.map(|(name, url)| format!("{name}={url}")))
}
