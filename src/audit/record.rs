//! One record or mark, and how to find it in a line of a log.

use std::net::SocketAddr;
use std::time::Duration;

use memchr::memmem;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::time::Time;
use crate::telemetry::Coverage;

/// The longest host name. Longer text is cut, so that what is kept of a record has a fixed limit.
const MAX_TEXT: usize = 253;

/// The fields that an audit needs. Those that the first release lacked are optional.
#[derive(Debug, Deserialize)]
pub(super) struct Record {
    v: u8,
    pub(super) ts: Time,
    pub(super) event: Text,
    pub(super) run: Text,
    pub(super) seq: Option<u64>,
    pub(super) id: u64,
    pub(super) path: Option<Text>,
    pub(super) listener: Option<Text>,
    pub(super) client: Option<SocketAddr>,
    pub(super) from_vip: Option<bool>,
    pub(super) destination: Option<SocketAddr>,
    pub(super) source: Option<SocketAddr>,
    pub(super) sni: Option<Text>,
    pub(super) checks: Vec<RecordedCheck>,
    pub(super) outcome: Option<Text>,
    duration_ms: Option<u64>,
    pub(super) node: Option<Text>,
    pub(super) covers: Option<Coverage>,
    pub(super) vips: Option<Vec<Text>>,
    pub(super) open_from_vip: Option<u64>,
    pub(super) lost_since: Option<Time>,
}

#[derive(Debug, Deserialize)]
pub(super) struct RecordedCheck {
    pub(super) name: Text,
    pub(super) verdict: Text,
}

#[derive(Debug)]
pub(super) struct Text(pub(super) String);

pub(super) enum Line {
    Record(Box<Record>),
    /// It looks like a record, but is cut short, altered or of a later version.
    Damaged,
    Other,
}

/// Docker's log files and `journalctl -o json` hold each line as a JSON string.
#[derive(Deserialize)]
struct Envelope {
    #[serde(alias = "MESSAGE", alias = "message", alias = "line")]
    log: String,
}

impl Record {
    pub(super) fn began(&self) -> Time {
        self.ts.minus(Duration::from_millis(self.duration_ms.unwrap_or(0)))
    }
}

impl Line {
    /// Whatever precedes the JSON, such as a time and a host name, is skipped.
    pub(super) fn parse(line: &[u8]) -> Self {
        if memmem::find(line, b"\"run\\\"").is_some()
            && let Some(Envelope { log }) = first_object(line, b"{")
        {
            return Self::parse_bare(log.as_bytes());
        }
        Self::parse_bare(line)
    }

    fn parse_bare(line: &[u8]) -> Self {
        if memmem::find(line, b"\"run\"").is_none() || is_own_log_line(line) {
            return Self::Other;
        }
        let record = first_object::<Record>(line, b"{\"v\":").or_else(|| first_object(line, b"{"));
        match record {
            Some(record) if record.v == 1 => Self::Record(Box::new(record)),
            _ if memmem::find(line, b"\"event\"").is_some() => Self::Damaged,
            _ => Self::Other,
        }
    }
}

/// sourcepin's log lines may quote outside text, which must not pass for a record.
fn is_own_log_line(line: &[u8]) -> bool {
    let prefix = line.split(|byte| *byte == b'{').next().unwrap_or_default();
    ["Z  INFO ", "Z  WARN ", "Z ERROR "]
        .iter()
        .any(|it| memmem::find(prefix, it.as_bytes()).is_some())
}

fn first_object<T: DeserializeOwned>(line: &[u8], opening: &[u8]) -> Option<T> {
    let json = &line[memmem::find(line, opening)?..];
    T::deserialize(&mut serde_json::Deserializer::from_slice(json)).ok()
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Ok(Self(if text.len() > MAX_TEXT { text.chars().take(MAX_TEXT).collect() } else { text }))
    }
}
