//! Decides who gets through a `terminate` or `peers` listener, once their chain is trusted.
//!
//! etcd sees only our certificate behind these, so every rule that it would apply is applied here.

use std::net::IpAddr;

use futures_util::FutureExt;

use super::listener::ClientConnection;
use super::pipeline::{LateCheck, Stop};
use crate::config::{Callers, Termination};
use crate::etcd::san;
use crate::node::AddrSet;
use crate::pki::{Certificate, Host, Identity};
use crate::telemetry::{Basis, Check, CheckName};

/// What to present upstream for this caller, and the checks that are still to be recorded.
pub(super) async fn admit<'a>(
    visit: &ClientConnection<'_>,
    termination: &'a Termination,
    chain: &[Certificate],
) -> Result<(&'a Identity, Vec<LateCheck>), Stop> {
    let leaf = chain.first().ok_or_else(|| Stop::denied("no client certificate"))?;
    let Termination { allowed_cns: cns, allowed_hostnames: hosts, .. } = termination;
    let etcd_allows = (cns.is_empty() || cns.contains(&leaf.cn))
        && (hosts.is_empty() || hosts.iter().any(|host| leaf.sans.covers(host)));
    let identity = match &termination.callers {
        Callers::Clients(clients) => clients.get(&leaf.cn),
        Callers::Peers { identity, .. } => Some(identity),
    };
    let identity = identity.filter(|_| etcd_allows);
    let cn = Host::Name(leaf.cn.clone());
    visit.apply(observed(CheckName::ClientAllowed, identity.is_some(), cn, leaf))?;
    let identity = identity.ok_or_else(|| Stop::denied("the client is not allowed"))?;

    if let Some(crl) = &termination.crl {
        let serial = Host::Name(leaf.serial.to_string());
        visit.apply(observed(CheckName::NotRevoked, !crl.revokes(chain), serial, leaf))?;
    }
    let mut late = Vec::new();
    if let Callers::Peers { admit_from, .. } = &termination.callers {
        late.extend(admit_peer(visit, termination, admit_from, identity, leaf).await?);
        let pinned = visit.frontend.dialler().pins.toward(visit.gate.listener.upstream.ip());
        let own = source_check(visit, CheckName::SourceSan, &identity.leaf, pinned);
        late.extend(now_if_enforced(visit, CheckName::SourceSan, own).await?);
    }
    Ok((identity, late))
}

/// By etcd's rule on the real source or, from a NAT gateway, by membership.
async fn admit_peer(
    visit: &ClientConnection<'_>,
    termination: &Termination,
    admit_from: &AddrSet,
    own: &Identity,
    leaf: &Certificate,
) -> Result<Option<LateCheck>, Stop> {
    let by_source = source_check(visit, CheckName::OriginalSourceSan, leaf, Some(visit.source));
    let plainly_accepted =
        san::without_lookups(&leaf.sans, visit.source).is_some_and(san::Ruling::accepts);
    let via_gateway = !plainly_accepted && admit_from.contains(visit.source);

    // Membership comes first, so that a peer behind NAT never waits for look-ups that will fail.
    if via_gateway {
        let members = visit.gate.roster.peer_hosts(visit, termination, own).await;
        if let Some(host) = members.into_iter().find(|host| leaf.sans.covers(host)) {
            visit.apply(observed(CheckName::MemberSan, true, host, leaf))?;
            return now_if_enforced(visit, CheckName::OriginalSourceSan, by_source).await;
        }
    }
    let check = by_source.await;
    let accepted = !check.failed();
    visit.connection.add_check(check);
    if accepted {
        return Ok(None);
    }
    if via_gateway {
        let check = observed(CheckName::MemberSan, false, visit.source.into(), leaf);
        visit.connection.add_check(Check { subject: None, ..check });
        return Err(Stop::denied("the certificate covers no current member's peer host"));
    }
    Err(Stop::denied(match visit.frontend.config.vips.contains(visit.source) {
        true => "the peer dialled from a VIP, which its certificate lacks; pin it with `outbound`",
        false => "the certificate does not cover the source, which is not in admit_from",
    }))
}

async fn now_if_enforced(
    visit: &ClientConnection<'_>,
    name: CheckName,
    check: LateCheck,
) -> Result<Option<LateCheck>, Stop> {
    if visit.enforces(name) { visit.apply(check.await).map(|()| None) } else { Ok(Some(check)) }
}

fn source_check(
    visit: &ClientConnection<'_>,
    name: CheckName,
    of: &Certificate,
    source: Option<IpAddr>,
) -> LateCheck {
    let (sans, resolver) = (Some(of.sans.clone()), visit.frontend.config.resolver.clone());
    async move { Check::of_source(name, Basis::Observed, sans, source, &resolver).await }.boxed()
}

fn observed(name: CheckName, passed: bool, subject: Host, leaf: &Certificate) -> Check {
    let (subject, sans) = (Some(subject), Some(leaf.sans.clone()));
    Check { name, verdict: passed.into(), basis: Basis::Observed, subject, sans }
}
