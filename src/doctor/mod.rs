//! Diagnosis: facts go through pure rules and come out as findings.
//!
//! `doctor` takes its facts from this node ([`live`]) and `explain` from text ([`paste`]). A
//! handshake that `doctor` makes and a log line that `explain` reads give the same
//! [`symptom::Symptom`], so the rules seldom need to know which of them is asking.

mod facts;
mod finding;
mod fixes;
pub(crate) mod live;
mod network;
mod paste;
mod rules;
mod symptom;
mod vips;

use serde::Serialize;

pub(crate) use self::finding::{Finding, Severity};
pub(crate) use self::live::{Request, examine};
pub(crate) use self::paste::Reader;

#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    /// Worst first.
    pub(crate) findings: Vec<Finding>,
    pub(crate) links: Vec<LinkRow>,
    /// The checks that could not be made, and why.
    pub(crate) notes: Vec<String>,
}

/// One connection that this node makes.
#[derive(Debug, Serialize)]
pub(crate) struct LinkRow {
    pub(crate) destination: String,
    pub(crate) source: Option<std::net::IpAddr>,
    pub(crate) verdict: String,
    #[serde(skip)]
    pub(crate) severity: Option<Severity>,
}

impl Report {
    pub(crate) fn has_error(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Error)
    }
}
