//! The one connection pipeline, and the ways into it.
//!
//! admit ([`Frontend::admit`]) → read the opening → check → dial from the pinned address (all in
//! [`listener`] or [`tunnel`]) → relay → record ([`pipeline`]).

mod budget;
mod callers;
mod handshake;
mod health;
mod listener;
mod opening;
mod pipeline;
mod roster;
mod terminate;
mod tunnel;
mod turns;

use std::net::SocketAddr;
use std::sync::Arc;

use budget::{Budget, Share};
use health::Health;
use roster::MemberCache;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::watch;
use turns::HandshakeLimiter;

use crate::config::{Config, Kind, Listener, Mode, Outbound};
use crate::node::PinState;
use crate::socket::{self, Dialler};
use crate::telemetry::{ConnectionFields, Meter, Outcome, Path, Telemetry};

const MAX_TUNNEL_CONNECTIONS: usize = 10_000;

/// What every connection shares, whatever the config.
pub(crate) struct Proxy {
    telemetry: Arc<Telemetry>,
    pins: watch::Receiver<PinState>,
    /// The thread that does TLS handshakes.
    handshakes: Handle,
    budget: Arc<Budget>,
}

/// A listener or the tunnel, under one config. A connection uses it only until it is relayed.
pub(crate) struct Frontend {
    proxy: Arc<Proxy>,
    pub(crate) config: Arc<Config>,
    pub(crate) listen: SocketAddr,
    pub(crate) path: Path,
    pub(crate) meter: Arc<Meter>,
    way: FrontendKind,
}

enum FrontendKind {
    Listener(ListenerState),
    Tunnel(Outbound),
}

/// A listener, with the state that outlives a reload.
struct ListenerState {
    listener: Arc<Listener>,
    handshakes: Arc<HandshakeLimiter>,
    roster: Arc<MemberCache>,
    health: Health,
}

impl Proxy {
    pub(crate) fn new(
        telemetry: Arc<Telemetry>,
        pins: watch::Receiver<PinState>,
        handshakes: Handle,
    ) -> Arc<Self> {
        Arc::new(Self { telemetry, pins, handshakes, budget: Budget::new() })
    }

    /// The frontends that `config` asks for.
    pub(crate) fn frontends(
        self: &Arc<Self>,
        config: &Arc<Config>,
        old: &[Arc<Frontend>],
    ) -> Vec<Arc<Frontend>> {
        let frontend = |listen, path, name: Option<&str>, way| {
            let meter = self.telemetry.metrics.meter(path, name);
            Arc::new(Frontend {
                proxy: self.clone(),
                config: config.clone(),
                listen,
                path,
                meter,
                way,
            })
        };
        let listeners = config.listeners.iter().map(|listener| {
            let path = match listener.kind {
                Kind::Passthrough(_) => Path::Passthrough,
                Kind::Terminate(_) if listener.is_peers() => Path::Peers,
                Kind::Terminate(_) => Path::Terminate,
            };
            let mut gates = old.iter().filter_map(|frontend| frontend.gate());
            let gate = ListenerState::new(
                listener,
                gates.find(|gate| gate.listener.name == listener.name),
            );
            frontend(listener.listen, path, Some(&listener.name), FrontendKind::Listener(gate))
        });
        let tunnel = config.outbound_in(Mode::Tunnel).map(|outbound| {
            frontend(outbound.listen, Path::Tunnel, None, FrontendKind::Tunnel(outbound.clone()))
        });
        listeners.chain(tunnel).collect()
    }

    /// Connections through any frontend, now.
    pub(crate) fn active(&self) -> usize {
        self.budget.connections()
    }

    /// Takes up a change to the descriptor limit.
    pub(crate) fn review_limits(&self) {
        self.budget.review();
    }
}

impl Frontend {
    /// Starts a connection on its way. One that is over a limit is reset here, and costs no task.
    pub(crate) fn admit(self: &Arc<Self>, client: TcpStream, from: SocketAddr) {
        let dialled = match self.listen.ip().is_unspecified() {
            true => client.local_addr().ok().map(socket::canonical),
            false => Some(self.listen),
        };
        let facts = ConnectionFields {
            client: Some(from),
            from_vip: Some(self.config.vips.contains(from.ip())),
            destination: dialled,
            upstream: self.listener().map(|listener| listener.upstream),
            ..ConnectionFields::default()
        };
        let connection = self.proxy.telemetry.begin(&self.meter, facts);
        let most =
            self.listener().map_or(MAX_TUNNEL_CONNECTIONS, |listener| listener.max_connections);
        if self.meter.active() > most {
            return connection
                .close(Outcome::OverLimit, Some(format!("max_connections is {most}")));
        }
        let carries_raft = matches!(self.path, Path::Peers | Path::Tunnel);
        let Some(slot) =
            self.proxy.budget.slot(if carries_raft { Share::All } else { Share::Clients })
        else {
            let why = "out of file descriptors; raise the limit (RLIMIT_NOFILE)";
            return connection.close(Outcome::OverLimit, Some(why.to_owned()));
        };
        let arrival = pipeline::Arrival { client, from, dialled: dialled.unwrap_or(self.listen) };
        tokio::spawn(pipeline::serve(self.clone(), Box::new(arrival), connection, slot));
    }

    /// `None` for the tunnel.
    pub(crate) fn listener(&self) -> Option<&Listener> {
        self.gate().map(|gate| &*gate.listener)
    }

    /// How the upstream is, in words. It is asked in ways that etcd logs no rejection for.
    pub(crate) async fn upstream_health(&self) -> Result<String, String> {
        match self.gate() {
            Some(gate) => gate.health.of(&gate.listener, self.dialler()).await,
            None => Ok("the tunnel has no single upstream".to_owned()),
        }
    }

    fn gate(&self) -> Option<&ListenerState> {
        match &self.way {
            FrontendKind::Listener(gate) => Some(gate),
            FrontendKind::Tunnel(_) => None,
        }
    }

    fn dialler(&self) -> Dialler {
        let timeouts = self.config.timeouts;
        let pins = self.proxy.pins.borrow().pins();
        Dialler { pins, connect_timeout: timeouts.connect, dead_peer: timeouts.dead_peer }
    }
}

impl ListenerState {
    fn new(listener: &Arc<Listener>, old: Option<&Self>) -> Self {
        let same_limit = old.filter(|old| old.listener.max_handshakes == listener.max_handshakes);
        let same_etcd = old.filter(|old| old.listener.upstream == listener.upstream);
        let fresh = || Arc::new(HandshakeLimiter::new(listener.max_handshakes));
        Self {
            listener: listener.clone(),
            handshakes: same_limit.map_or_else(fresh, |old| old.handshakes.clone()),
            roster: same_etcd.map(|old| old.roster.clone()).unwrap_or_default(),
            health: Health::default(),
        }
    }
}
