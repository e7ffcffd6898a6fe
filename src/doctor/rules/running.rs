//! What a running sourcepin sees of its peers' sockets, which needs no log.

use super::describe;
use super::refusals::REFUSALS;
use crate::doctor::facts::{DialResult, Facts, Node, PeerSource};
use crate::doctor::finding::FindingId::{SourceRewritten, UntrustedCertificate, WrongSource};
use crate::doctor::finding::Severity::{Error, Warning};
use crate::doctor::finding::{Finding, Relation};
use crate::doctor::fixes::Remedy;

pub(super) fn peer_sources<'a>(facts: &'a Facts, out: &mut Vec<Finding<'a>>) {
    for node in &facts.nodes {
        let seen = node.sourcepin.running.iter().flat_map(|running| &running.peer_sources);
        let seen = seen.filter(|source| !is_known_better(facts, node, source));
        out.extend(seen.filter_map(|source| judge(facts, node, source)));
    }
}

/// The member's own facts say more, and the log knows sooner that a fault has stopped.
fn is_known_better(facts: &Facts, observer: &Node, seen: &PeerSource) -> bool {
    let caller = facts.node_with(seen.member.unwrap_or(seen.address));
    let mut logged = observer.log.events.iter().filter(|it| it.caller() == Some(seen.address));
    let is_logged = seen.dropped > 0 && logged.clone().next().is_some();
    caller.is_some_and(Node::is_gathered)
        || (is_logged
            && (seen.member.is_none() || !logged.any(|it| facts.is_current(observer, it))))
}

fn judge<'a>(facts: &'a Facts, observer: &'a Node, seen: &PeerSource) -> Option<Finding<'a>> {
    let PeerSource { address, member, dropped } = *seen;
    let place = facts.locate(Some(&member.unwrap_or(address).into()), None);
    let who = member.map_or("The VIP's holder".to_owned(), |it| describe::member_at(facts, it));
    let on = describe::on(&facts.place_of(observer));
    let drops = format!("sourcepin{on} saw {dropped} dials in a row from {address} dropped");
    if member == Some(address) {
        let summary =
            format!("etcd{on} keeps dropping the dials of {who}, most likely for its certificate.");
        let finding = Warning.finding(UntrustedCertificate, place, summary).because(drops);
        return Some(finding.remedy(Remedy::RunDoctor).may_follow(Relation::SameNode, REFUSALS));
    }
    let vip_origin = facts.vip_origin(address);
    let finding = if dropped > 0 {
        let vip = if vip_origin.is_some() { "the VIP " } else { "" };
        let summary = format!("{who} dials its peers from {vip}{address}, and is refused.");
        Error
            .finding(WrongSource, place, summary)
            .because(drops)
            .because_all(member.map(|member| format!("{address} has the MAC address of {member}")))
    } else if vip_origin.is_some() {
        let summary = format!(
            "{who} dials its peers from the VIP {address}; those connections will hang when the VIP moves."
        );
        let evidence = format!("sourcepin{on} sees its Raft streams come from {address}");
        Warning.finding(WrongSource, place, summary).because(evidence)
    } else {
        return None;
    };
    let (wrong, right) = (address.into(), member.map(Into::into));
    Some(finding.about(address).remedy(Remedy::CorrectSource { wrong, right, vip_origin }))
}

pub(super) fn local_nat<'a>(facts: &'a Facts, out: &mut Vec<Finding<'a>>) {
    for node in &facts.nodes {
        let Some(seen_as) = node.sourcepin.running.as_ref().and_then(|it| it.seen_as) else {
            continue;
        };
        let place = facts.place_of(node);
        let summary = format!(
            "A NAT rule{} rewrites the source of etcd's peer dials to {seen_as}.",
            describe::on(&place)
        );
        let is_refused = node.peer_links().any(|link| link.result == DialResult::Refused);
        let finding = if is_refused { Error } else { Warning }
            .finding(SourceRewritten, place, summary)
            .about("")
            .because(format!("sourcepin asked conntrack: peers see {seen_as}"))
            .remedy(Remedy::ExemptFromNat { seen: Some(seen_as) });
        out.push(finding);
    }
}
