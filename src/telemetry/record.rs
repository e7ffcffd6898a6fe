//! The record format: one JSON object a line.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};

use super::connection::Shared;
use super::outlet::Line;
use super::{Check, lock};
use crate::pki::Certificate;

/// A CN is recorded before its certificate is trusted, so its size is the sender's choice.
const MAX_CN_CHARS: usize = 256;

/// What is known of a connection. `None` is recorded as null.
#[derive(Debug, Default, Serialize)]
pub(crate) struct ConnectionFields {
    pub(crate) client: Option<SocketAddr>,
    pub(crate) from_vip: Option<bool>,
    pub(crate) destination: Option<SocketAddr>,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) upstream: Option<SocketAddr>,
    pub(crate) tls: Option<bool>,
    pub(crate) sni: Option<String>,
    pub(crate) alpn: Option<Vec<String>>,
    pub(crate) client_cert: Option<Box<ClientCert>>,
    pub(crate) checks: Vec<Check>,
}

#[derive(Debug, Serialize)]
pub(crate) struct ClientCert {
    cn: String,
    serial: String,
    sha256: String,
}

/// The way by which a connection passed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Path {
    Route,
    Tunnel,
    Passthrough,
    Terminate,
    Peers,
}

/// How a connection ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Closed,
    ClientReset,
    UpstreamReset,
    TimedOut,
    Denied,
    BadOpening,
    HandshakeFailed,
    DialFailed,
    OverLimit,
    Shutdown,
}

/// An event of a connection. It is turned into text only where it is wanted, off the relay's thread.
#[derive(Clone)]
pub(super) struct Record {
    pub(super) at: SystemTime,
    pub(super) of: Arc<Shared>,
    pub(super) end: Option<End>,
}

#[derive(Clone)]
pub(super) struct End {
    /// `None` while the connection lives.
    pub(super) outcome: Option<Outcome>,
    pub(super) lasted: Duration,
    pub(super) detail: Option<Arc<str>>,
}

#[derive(Serialize)]
struct Written<'a> {
    v: u8,
    #[serde(serialize_with = "timestamp")]
    ts: SystemTime,
    event: &'static str,
    run: &'a str,
    id: u64,
    path: &'static str,
    listener: Option<&'a str>,
    #[serde(flatten)]
    facts: &'a ConnectionFields,
    #[serde(flatten)]
    end: Option<WrittenEnd<'a>>,
}

#[derive(Serialize)]
struct WrittenEnd<'a> {
    outcome: Option<&'static str>,
    bytes_up: Option<u64>,
    bytes_down: Option<u64>,
    duration_ms: u128,
    detail: Option<&'a str>,
}

impl Record {
    /// A live connection, with its bytes and its age up to now.
    pub(super) fn so_far(of: &Arc<Shared>) -> Self {
        let end = End { outcome: None, lasted: of.began.elapsed(), detail: None };
        Self { at: SystemTime::now() - end.lasted, of: of.clone(), end: Some(end) }
    }

    pub(super) fn to_value(&self) -> serde_json::Value {
        serde_json::to_value(self).unwrap_or_default()
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let closed = self.end.as_ref().is_some_and(|end| end.outcome.is_some());
        let bytes = self.of.bytes();
        let written = Written {
            v: 1,
            ts: self.at,
            event: if closed { "close" } else { "open" },
            run: &self.of.run,
            id: self.of.id,
            path: self.of.meter.path.as_str(),
            listener: self.of.meter.listener.as_deref(),
            facts: &lock(&self.of.facts),
            end: self.end.as_ref().map(|end| WrittenEnd {
                outcome: end.outcome.map(Outcome::as_str),
                bytes_up: bytes.map(|[up, _]| up),
                bytes_down: bytes.map(|[_, down]| down),
                duration_ms: end.lasted.as_millis(),
                detail: end.detail.as_deref(),
            }),
        };
        written.serialize(serializer)
    }
}

impl Line for Record {
    fn write_to(&self, out: &mut Vec<u8>) {
        // Neither writing to memory nor any of these types can fail.
        let _ = self.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, Inert));
        out.push(b'\n');
    }
}

/// JSON escapes only ASCII controls. Records are read on terminals too, so this escapes the rest.
struct Inert;

impl serde_json::ser::Formatter for Inert {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        out.write_all(crate::text::inert_json(text).as_bytes())
    }
}

fn timestamp<S: Serializer>(at: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis((*at).max(SystemTime::UNIX_EPOCH)))
}

impl From<&Certificate> for ClientCert {
    fn from(certificate: &Certificate) -> Self {
        Self {
            cn: certificate.cn.chars().take(MAX_CN_CHARS).collect(),
            serial: certificate.serial.to_string().chars().take(MAX_CN_CHARS).collect(),
            sha256: certificate.sha256(),
        }
    }
}

impl Path {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Route => "route",
            Self::Tunnel => "tunnel",
            Self::Passthrough => "passthrough",
            Self::Terminate => "terminate",
            Self::Peers => "peers",
        }
    }
}

impl Outcome {
    pub(super) const ALL: [Self; 10] = [
        Self::Closed,
        Self::ClientReset,
        Self::UpstreamReset,
        Self::TimedOut,
        Self::Denied,
        Self::BadOpening,
        Self::HandshakeFailed,
        Self::DialFailed,
        Self::OverLimit,
        Self::Shutdown,
    ];

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::ClientReset => "client_reset",
            Self::UpstreamReset => "upstream_reset",
            Self::TimedOut => "timed_out",
            Self::Denied => "denied",
            Self::BadOpening => "bad_opening",
            Self::HandshakeFailed => "handshake_failed",
            Self::DialFailed => "dial_failed",
            Self::OverLimit => "over_limit",
            Self::Shutdown => "shutdown",
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::{Direction, Telemetry};
    use super::*;
    use crate::config::RecordSink;

    #[test]
    fn a_connection_gives_one_open_and_one_close_with_outside_text_escaped() {
        let telemetry = Telemetry::start().unwrap();
        telemetry.send_records(RecordSink::None);
        let meter = telemetry.metrics.meter(Path::Passthrough, Some("client"));
        let sni = "a\"\n\u{1b}\u{9b}\u{202e}";
        let connection = telemetry.begin(
            &meter,
            ConnectionFields { sni: Some(sni.into()), ..ConnectionFields::default() },
        );
        connection.open();
        connection.moved(Direction::Up, 7);
        assert_eq!(telemetry.live(10).1, 1);
        drop(connection);
        assert_eq!(telemetry.live(10).1, 0);

        let text = String::from_utf8(telemetry.recent_records()).unwrap();
        assert!(text.lines().all(|line| line.chars().all(|c| c.is_ascii_graphic())));
        let records: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
        let [open, close] = &records[..] else { panic!("{text}") };
        assert_eq!((&open["event"], &open["sni"]), (&json!("open"), &json!(sni)));
        assert_eq!((open.get("source"), open.get("outcome")), (Some(&Value::Null), None));
        assert_eq!((&close["outcome"], &close["bytes_up"]), (&json!("shutdown"), &json!(7)));
    }
}
