//! One connection from its admission to its `close` record.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt, join};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::budget::Slot;
use super::{Frontend, FrontendKind, listener, tunnel};
use crate::relay::{Fault, Leg, Plain, ReadAhead, Relay, Side};
use crate::socket::DialError;
use crate::telemetry::{Check, Connection, Direction, Outcome};
use crate::wire::Malformed;

pub(super) struct Arrival {
    pub(super) client: TcpStream,
    pub(super) from: SocketAddr,
    pub(super) dialled: SocketAddr,
}

/// A connection that has passed its checks and reached its upstream.
pub(super) struct Established {
    pub(super) legs: Legs,
    /// Checks that decide nothing and may wait for look-ups. They run beside the relay.
    pub(super) late_checks: Vec<LateCheck>,
}

pub(super) type LateCheck = BoxFuture<'static, Check>;

/// Boxed, so that the task is only as large as the relay that it runs.
pub(super) enum Legs {
    Plain(Box<Relay<Plain>>),
    Tls(Box<Relay<TlsStream<ReadAhead>>>),
}

/// Why a connection was not relayed to its end.
#[derive(Debug)]
pub(super) enum Stop {
    /// It said nothing, and left.
    Probe,
    With(Outcome, String),
}

pub(super) async fn serve(
    frontend: Arc<Frontend>,
    arrival: Box<Arrival>,
    connection: Connection,
    _slot: Slot,
) {
    // Boxed for the same reason. It also takes the frontend, so no old config is kept alive.
    let result = match Box::pin(establish(frontend, *arrival, &connection)).await {
        Ok(Established { legs, late_checks }) => {
            join(record_open(&connection, late_checks), relay(legs, &connection)).await.1
        }
        Err(stop) => Err(stop),
    };
    match result {
        Ok(()) => connection.close(Outcome::Closed, None),
        Err(Stop::With(outcome, why)) => connection.close(outcome, Some(why)),
        Err(Stop::Probe) => connection.close_as_probe(),
    }
}

async fn establish(
    frontend: Arc<Frontend>,
    arrival: Arrival,
    connection: &Connection,
) -> Result<Established, Stop> {
    match &frontend.way {
        FrontendKind::Listener(gate) => {
            listener::establish(&frontend, gate, arrival, connection).await
        }
        FrontendKind::Tunnel(outbound) => {
            Box::pin(tunnel::establish(&frontend, outbound, arrival, connection)).await
        }
    }
}

async fn record_open(connection: &Connection, late_checks: Vec<LateCheck>) {
    if !late_checks.is_empty() {
        let checks = futures_util::future::join_all(late_checks).boxed().await;
        checks.into_iter().for_each(|check| connection.add_check(check));
    }
    connection.open();
}

async fn relay(legs: Legs, connection: &Connection) -> Result<(), Stop> {
    match legs {
        Legs::Plain(relay) => run(relay, connection).await,
        Legs::Tls(relay) => run(relay, connection).await,
    }
}

async fn run<L: Leg>(mut relay: Box<Relay<L>>, connection: &Connection) -> Result<(), Stop> {
    let count = |from, bytes| {
        let direction = if from == Side::Client { Direction::Up } else { Direction::Down };
        connection.moved(direction, bytes as u64);
    };
    Ok(relay.run(count).await?)
}

impl Stop {
    pub(super) fn with(outcome: Outcome, why: impl Display) -> Self {
        Self::With(outcome, why.to_string())
    }

    pub(super) fn denied(why: impl Display) -> Self {
        Self::with(Outcome::Denied, why)
    }

    pub(super) fn client_error(error: io::Error) -> Self {
        Fault { side: Side::Client, error }.into()
    }
}

impl From<Fault> for Stop {
    fn from(Fault { side, error }: Fault) -> Self {
        let (reset, who) = match side {
            Side::Client => (Outcome::ClientReset, "client"),
            Side::Upstream => (Outcome::UpstreamReset, "upstream"),
        };
        // When retransmission gives up, the kernel reports the last ICMP error if it saw one.
        let silent =
            [ErrorKind::TimedOut, ErrorKind::HostUnreachable, ErrorKind::NetworkUnreachable];
        let outcome = if silent.contains(&error.kind()) { Outcome::TimedOut } else { reset };
        Self::With(outcome, format!("{who}: {error}"))
    }
}

impl From<Malformed> for Stop {
    fn from(malformed: Malformed) -> Self {
        Self::with(Outcome::BadOpening, malformed)
    }
}

impl From<DialError> for Stop {
    fn from(error: DialError) -> Self {
        Self::with(Outcome::DialFailed, error)
    }
}
