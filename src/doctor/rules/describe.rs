//! Names for members and certificates, which several rules share.

use std::net::IpAddr;

use crate::doctor::facts::{Facts, Place};
use crate::doctor::symptom::Symptom;
use crate::pki::Sans;

/// The IP SANs by which one node can be told from another.
pub(super) fn node_ips(sans: &Sans) -> Vec<IpAddr> {
    sans.ips.iter().copied().filter(|ip| !ip.is_loopback() && !ip.is_unspecified()).collect()
}

pub(super) fn node_names(sans: &Sans) -> impl Iterator<Item = &String> {
    sans.dns.iter().filter(|name| !name.starts_with("localhost"))
}

/// `k8s-master1 (192.168.9.150)`, or the address alone.
pub(super) fn member_at(facts: &Facts, address: IpAddr) -> String {
    let in_certificate = || {
        facts.symptoms().find_map(|symptom| match symptom {
            Symptom::SourceRefused { sans, .. } | Symptom::NotCovered { sans, .. }
                if node_ips(sans) == [address] =>
            {
                node_names(sans).next().map(String::as_str)
            }
            _ => None,
        })
    };
    let in_prompt = || facts.node_with(address).filter(|it| !it.is_gathered())?.hostname.as_deref();
    let stored = facts.member_at(address).filter(|name| !name.is_empty());
    match stored.or_else(in_prompt).or_else(in_certificate) {
        Some(name) => format!("{name} ({address})"),
        None => address.to_string(),
    }
}

/// ` on k8s-master1`, or nothing.
pub(super) fn on(place: &Place<'_>) -> String {
    place.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default()
}
