//! A listener's part of the pipeline: read the opening, check it, and dial.

use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpStream;
use tokio::time::Instant;

use super::opening::Opening;
use super::pipeline::{Arrival, Established, Legs, Stop};
use super::{Frontend, ListenerState, terminate};
use crate::config::{Kind, Listener};
use crate::pki::{Certificate, Host};
use crate::relay::Relay;
use crate::telemetry::{Basis, Check, CheckName, Connection, Outcome, Verdict};
use crate::wire::Hello;

/// A client whose opening has been read.
pub(super) struct ClientConnection<'a> {
    pub(super) frontend: &'a Frontend,
    pub(super) gate: &'a ListenerState,
    pub(super) connection: &'a Connection,
    /// The PROXY header's where there is one, like `destination`.
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    /// With no SNI and no PROXY header, a proxy in front hides what the client dialled.
    destination_is_certain: bool,
    pub(super) deadline: Instant,
}

pub(super) async fn establish(
    frontend: &Frontend,
    gate: &ListenerState,
    Arrival { mut client, from, dialled }: Arrival,
    connection: &Connection,
) -> Result<Established, Stop> {
    let (listener, vips) = (&*gate.listener, &frontend.config.vips);
    let deadline = Instant::now() + frontend.config.timeouts.handshake;
    let mut opening = Opening::new(Vec::new(), deadline, &frontend.proxy.budget);

    let mut told = None;
    if listener.proxy_protocol_from.contains(from.ip()) {
        told = opening.proxy_header(&mut client).await?.addresses;
    } else {
        allow_from(listener, from)?;
    }
    if let Some((source, destination)) = told {
        connection.note(|facts| {
            (facts.client, facts.destination) = (Some(source), Some(destination));
            facts.from_vip = Some(vips.contains(source.ip()));
        });
    }
    let (source, destination) = told.unwrap_or((from, dialled));
    // A proxy's own health check names the proxy, so it is told from a client first.
    let hello = opening.hello(&mut client, connection).await?;
    allow_from(listener, source)?;

    let visit = ClientConnection {
        frontend,
        gate,
        connection,
        source: source.ip(),
        destination: destination.ip(),
        // A VIP is what clients dial, and never a proxy's back end.
        destination_is_certain: told.is_some()
            || vips.contains(dialled.ip())
            || listener.direct_from.contains(from.ip()),
        deadline,
    };
    visit.check_sni(hello.as_ref())?;
    let opening = opening.into_payload();
    match (&listener.kind, hello) {
        (Kind::Passthrough(expected), hello) => {
            if let Some(hello) = &hello {
                visit.check_server_san(hello, expected.as_ref(), Basis::Predicted)?;
            }
            let relay = Relay::plain(client, visit.dial().await?, opening);
            Ok(Established { legs: Legs::Plain(Box::new(relay)), late_checks: Vec::new() })
        }
        (Kind::Terminate(termination), Some(hello)) => {
            Box::pin(terminate::establish(&visit, termination, &hello, client, opening)).await
        }
        (Kind::Terminate(_), None) => Err(Stop::with(
            Outcome::BadOpening,
            "this listener takes only TLS; use an https:// URL",
        )),
    }
}

fn allow_from(listener: &Listener, source: SocketAddr) -> Result<(), Stop> {
    match &listener.allow_from {
        Some(allowed) if !allowed.contains(source.ip()) => {
            Err(Stop::denied("the client is not in allow_from"))
        }
        _ => Ok(()),
    }
}

impl ClientConnection<'_> {
    pub(super) async fn dial(&self) -> Result<TcpStream, Stop> {
        let (upstream, source) = self.frontend.dialler().dial(self.gate.listener.upstream).await?;
        self.connection.note(|facts| facts.source = Some(source));
        Ok(upstream)
    }

    /// Records a check, and stops the connection if it failed and is enforced.
    pub(super) fn apply(&self, check: Check) -> Result<(), Stop> {
        let (name, failed) = (check.name, check.failed());
        self.connection.add_check(check);
        match failed && self.enforces(name) {
            true => Err(Stop::denied(format_args!("the check {} failed", name.as_str()))),
            false => Ok(()),
        }
    }

    pub(super) fn enforces(&self, check: CheckName) -> bool {
        use CheckName::{OriginalSourceSan, ServerSan, SourceSan};
        !matches!(check, SourceSan | OriginalSourceSan | ServerSan)
            || self.gate.listener.enforce.contains(&check)
    }

    fn check_sni(&self, hello: Option<&Hello>) -> Result<(), Stop> {
        let Some(patterns) = &self.gate.listener.allow_sni else { return Ok(()) };
        let sni = hello.and_then(|hello| hello.sni.as_deref());
        let allowed = sni.is_some_and(|sni| patterns.iter().any(|one| Host::matches(one, sni)));
        self.apply(Check {
            name: CheckName::SniAllowed,
            verdict: allowed.into(),
            basis: Basis::Observed,
            subject: sni.map(|sni| Host::Name(sni.to_owned())),
            sans: None,
        })
    }

    pub(super) fn check_server_san(
        &self,
        hello: &Hello,
        serving: Option<&Certificate>,
        basis: Basis,
    ) -> Result<(), Stop> {
        let dialled = hello.sni.as_deref().map_or_else(|| self.destination.into(), Host::new);
        let covered = serving.map(|certificate| certificate.sans.covers(&dialled));
        // Where TLS ends here, a client that minded would end the handshake, so a pass is safe.
        let certain = hello.sni.is_some()
            || self.destination_is_certain
            || (basis == Basis::Observed && covered == Some(true));
        self.apply(Check {
            name: CheckName::ServerSan,
            verdict: covered.filter(|_| certain).map_or(Verdict::Unknown, Verdict::from),
            basis,
            subject: certain.then_some(dialled),
            sans: serving.map(|certificate| certificate.sans.clone()),
        })
    }
}
