//! What a rule concludes: the fault, the node that has it, the evidence and the remedies.

use std::fmt::Display;

use serde::Serialize;

use super::facts::Place;
use super::fixes::Remedy;
use super::symptom::Event;

const MAX_EVIDENCE: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum FindingId {
    AddressNotLocal,
    CertificateExpired,
    CertificateExpiring,
    CertificateFileUnusable,
    DnsSanMismatch,
    DuplicateEndpoint,
    EndpointNotInCertificate,
    ForeignCertificate,
    KeyMismatch,
    LoopbackOnly,
    MissingKeyUsage,
    PeerAddressLocal,
    PeerUnreachable,
    PeerUrlMismatch,
    PlaintextToTls,
    PortProbes,
    ProtectionIncomplete,
    ProxyEnvironment,
    SanCheckDisabled,
    SourceRewritten,
    StaleEndpoint,
    UntrustedCertificate,
    VipAsIdentity,
    WrongSource,
    WrongSourceOnFailover,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Severity {
    Error,
    Warning,
    Info,
}

/// Its strings may hold outside text. The report escapes them.
#[derive(Debug, Clone)]
pub(super) struct Finding<'a> {
    pub(super) id: FindingId,
    pub(super) severity: Severity,
    /// Where the fault is to be mended.
    pub(super) place: Place<'a>,
    pub(super) summary: String,
    pub(super) evidence: Vec<String>,
    pub(super) remedies: Vec<Remedy>,
    /// The log lines or observations that showed the fault.
    pub(super) count: u64,
    /// Findings with one id, one node and one subject are one fault.
    pub(super) subject: String,
    /// The findings that would account for this one, likeliest first.
    pub(super) possible_causes: Vec<(Relation, &'static [FindingId])>,
}

/// What a cause must have in common with its effect.
#[derive(Debug, Clone, Copy)]
pub(super) enum Relation {
    /// The node, unless that of either is not known.
    SameNode,
    SameSubject,
    Anywhere,
}

impl Severity {
    pub(super) fn finding(
        self,
        id: FindingId,
        place: Place<'_>,
        summary: impl Display,
    ) -> Finding<'_> {
        let mut summary = summary.to_string();
        // A sentence that starts with a name, a path or an address keeps its spelling.
        if summary.starts_with("the ") || summary.starts_with("a ") {
            summary[..1].make_ascii_uppercase();
        }
        Finding {
            id,
            severity: self,
            place,
            subject: summary.clone(),
            summary,
            evidence: Vec::new(),
            remedies: Vec::new(),
            count: 0,
            possible_causes: Vec::new(),
        }
    }
}

impl Finding<'_> {
    pub(super) fn about(mut self, subject: impl Display) -> Self {
        self.subject = subject.to_string();
        self
    }

    pub(super) fn seen(mut self, event: &Event) -> Self {
        self.count = self.count.saturating_add(event.count);
        self.because(&event.evidence)
    }

    pub(super) fn because(self, evidence: impl Display) -> Self {
        self.because_all([evidence])
    }

    pub(super) fn because_all(mut self, evidence: impl IntoIterator<Item: Display>) -> Self {
        evidence.into_iter().for_each(|line| self.add_evidence(line.to_string()));
        self
    }

    pub(super) fn remedy(mut self, remedy: Remedy) -> Self {
        self.remedies.push(remedy);
        self
    }

    /// Makes this an effect of a finding with one of these ids, if there is one so related.
    pub(super) fn may_follow(mut self, relation: Relation, causes: &'static [FindingId]) -> Self {
        self.possible_causes.push((relation, causes));
        self
    }

    pub(super) fn is_same_fault(&self, other: &Self) -> bool {
        self.id == other.id && self.place.name == other.place.name && self.subject == other.subject
    }

    /// Takes in another sighting of the same fault. The worse, or else the earlier, gives the words.
    pub(super) fn merge(&mut self, mut other: Self) {
        if other.severity < self.severity {
            std::mem::swap(self, &mut other);
        }
        self.count = self.count.saturating_add(other.count);
        other.evidence.into_iter().for_each(|line| self.add_evidence(line));
    }

    pub(super) fn follows_from(&self, other: &Self, relation: Relation) -> bool {
        match (relation, &self.place.name, &other.place.name) {
            (Relation::SameNode, Some(own), Some(others)) => own == others,
            (Relation::SameSubject, ..) => self.subject == other.subject,
            _ => true,
        }
    }

    fn add_evidence(&mut self, line: String) {
        if self.evidence.len() < MAX_EVIDENCE && !self.evidence.contains(&line) {
            self.evidence.push(line);
        }
    }
}
