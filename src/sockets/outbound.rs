//! Records etcd's peer sockets from the kernel's table, and frees those that a VIP left behind.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use nix::time::ClockId;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::accepted::{AcceptedHistory, is_raft_stream};
use crate::config::{CheckName, Config, Mode};
use crate::node::{
    AddrSet, Netlink, NodeAddress, Pins, PortFilter, SocketTable, TcpSocket, TcpState,
};
use crate::telemetry::{Basis, Check, Connection, ConnectionFields, Outcome, Path, Telemetry};

/// A look walks every socket on the node, so the pause is this many times what it cost.
const PAUSE_PER_WORK: u32 = 1200;
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// After a start or a change, when etcd is likely to dial, this many looks come at the least pause.
const EAGER_LOOKS: u8 = 5;
/// etcd has about six for each peer.
const MAX_RECORDED: usize = 4096;

pub(super) struct PeerSockets {
    telemetry: Arc<Telemetry>,
    table: Option<SocketTable>,
    /// `None` outside `route` mode.
    scope: Option<Scope>,
    /// By cookie. Each has a task that writes its records, and that ends when the sender goes.
    known: HashMap<u64, watch::Sender<Seen>>,
    next: Instant,
    eager: u8,
    warned: bool,
    accepted: AcceptedHistory,
}

#[derive(PartialEq)]
struct Scope {
    ports: Vec<u16>,
    pins: Pins,
    vips: AddrSet,
}

struct Seen {
    socket: TcpSocket,
    destroyed: bool,
}

impl PeerSockets {
    pub(super) fn new(telemetry: Arc<Telemetry>, accepted: AcceptedHistory) -> Self {
        let (known, next) = (HashMap::new(), Instant::now());
        Self { telemetry, table: None, scope: None, known, next, eager: 0, warned: false, accepted }
    }

    /// True if there is something new to look for.
    pub(super) fn follow(&mut self, config: &Config, pins: Pins) -> bool {
        let scope = config.outbound_in(Mode::Route).map(|outbound| Scope {
            ports: outbound.peer_ports.iter().copied().collect(),
            pins,
            vips: config.vips.clone(),
        });
        if scope.is_some() {
            // Its series exist from now on.
            self.telemetry.metrics.meter(Path::Route, None);
        }
        let is_new = scope != self.scope;
        if is_new {
            (self.scope, self.eager) = (scope, EAGER_LOOKS);
        }
        is_new
    }

    /// Waits until it is time to [`Self::poll`].
    pub(super) async fn due(&self) {
        match self.scope {
            Some(_) => sleep_until(self.next).await,
            None => std::future::pending().await,
        }
    }

    pub(super) async fn poll(
        &mut self,
        config: &Arc<Config>,
        netlink: &Netlink,
        own: &[NodeAddress],
    ) {
        let began = cpu_time();
        let found = self.read().await;
        let work = cpu_time().saturating_sub(began);
        let most = if self.eager > 0 { MIN_PAUSE } else { MAX_PAUSE };
        self.eager = self.eager.saturating_sub(1);
        self.next = Instant::now() + (work * PAUSE_PER_WORK).clamp(MIN_PAUSE, most);
        let found = match found {
            Ok(found) => found,
            Err(_) if self.warned => return,
            Err(error) => {
                self.warned = true;
                return warn!(
                    "cannot read the kernel's socket table ({error}), so peer connections are \
                     pinned but not recorded; the kernel needs CONFIG_INET_TCP_DIAG"
                );
            }
        };
        let listed = config.outbound.as_ref().and_then(|outbound| outbound.destinations.as_ref());
        let is_peer = |to: IpAddr| {
            let is_local = to.is_loopback() || own.iter().any(|own| own.address == to);
            !is_local && listed.is_none_or(|listed| listed.contains(to))
        };
        let mut earlier = std::mem::take(&mut self.known);
        for socket in found.into_iter().filter(|it| is_peer(it.remote.ip())).take(MAX_RECORDED) {
            let cookie = socket.cookie;
            let sender = match earlier.remove(&cookie) {
                Some(sender) => {
                    sender.send_modify(|seen| seen.socket = socket);
                    sender
                }
                None => self.begin(socket, config, netlink).await,
            };
            self.known.insert(cookie, sender);
        }
    }

    /// Of the sockets in the last poll, those whose source `is_stranded`. Nothing they send can be
    /// answered, and etcd would go on waiting for minutes.
    pub(super) async fn destroy(&self, is_stranded: impl Fn(IpAddr) -> bool) {
        let Some(table) = &self.table else { return };
        for sender in self.known.values() {
            let socket = sender.borrow().socket.clone();
            let TcpSocket { local, remote, .. } = socket;
            if !is_stranded(local.ip()) {
                continue;
            }
            match table.destroy(&socket).await {
                Ok(()) => {
                    info!("destroyed {local} -> {remote}, since its address has left this node");
                    self.telemetry.metrics.sockets_destroyed.inc();
                    sender.send_modify(|seen| seen.destroyed = true);
                }
                Err(error) => warn!(
                    "cannot destroy {local} -> {remote}, whose address has left this node \
                     ({error}); that takes NET_ADMIN and a kernel with CONFIG_INET_DIAG_DESTROY. \
                     Restart etcd, or it may not hear from this peer for minutes"
                ),
            }
        }
    }

    async fn read(&mut self) -> io::Result<Vec<TcpSocket>> {
        let Some(scope) = &self.scope else { return Ok(Vec::new()) };
        let table = match &self.table {
            Some(table) => table,
            None => self.table.insert(SocketTable::connect()?),
        };
        let mut found = Vec::new();
        let ports = PortFilter { local: scope.ports.clone(), remote: scope.ports.clone() };
        let sort = |socket: TcpSocket| {
            if scope.ports.contains(&socket.remote.port()) {
                found.push(socket);
            } else if is_raft_stream(&socket) {
                self.accepted.saw(socket.remote.ip());
            }
        };
        table.for_each(&ports, sort).await?;
        self.accepted.publish();
        Ok(found)
    }

    async fn begin(
        &self,
        socket: TcpSocket,
        config: &Arc<Config>,
        netlink: &Netlink,
    ) -> watch::Sender<Seen> {
        let TcpSocket { local, remote, .. } = socket;
        let from_vip = config.vips.contains(local.ip());
        if from_vip && socket.state != TcpState::Dialling {
            warn!("{local} -> {remote} is bound to a VIP, and is destroyed when the VIP leaves");
        }
        let pin = self.scope.as_ref().and_then(|scope| scope.pins.toward(remote.ip()));
        let original = match pin == Some(local.ip()) {
            true => netlink.usual_source(remote.ip(), None).await.ok(),
            false => Some(local.ip()),
        };
        let facts = ConnectionFields {
            client: Some(local),
            from_vip: Some(from_vip),
            destination: Some(remote),
            source: Some(local),
            upstream: Some(remote),
            ..ConnectionFields::default()
        };
        let meter = self.telemetry.metrics.meter(Path::Route, None);
        let connection = self.telemetry.begin(&meter, facts);
        let (sender, seen) = watch::channel(Seen { socket, destroyed: false });
        let checks = add_checks(connection, config.clone(), local.ip(), original);
        tokio::spawn(async { account(Box::pin(checks).await, seen).await });
        sender
    }
}

/// May wait for name look-ups, which is why each socket has a task.
async fn add_checks(
    connection: Connection,
    config: Arc<Config>,
    source: IpAddr,
    original: Option<IpAddr>,
) -> Connection {
    let check = |name, source| {
        let sans = config.etcd.dial_cert.as_ref().map(|certificate| certificate.sans.clone());
        Check::of_source(name, Basis::Predicted, sans, source, &config.resolver)
    };
    let (used, usual) = tokio::join!(
        check(CheckName::SourceSan, Some(source)),
        check(CheckName::OriginalSourceSan, original)
    );
    connection.add_check(used);
    connection.add_check(usual);
    connection
}

/// The byte counts are those of the last look before the socket went.
async fn account(connection: Connection, mut seen: watch::Receiver<Seen>) {
    let mut opened = false;
    let destroyed = loop {
        let destroyed = {
            let Seen { socket, destroyed } = &*seen.borrow_and_update();
            connection
                .set_bytes(socket.info.bytes_acked.saturating_sub(1), socket.info.bytes_received);
            if socket.state != TcpState::Dialling && !std::mem::replace(&mut opened, true) {
                connection.open();
            }
            *destroyed
        };
        if destroyed || seen.changed().await.is_err() {
            break destroyed;
        }
    };
    let (outcome, detail) = match (destroyed, opened) {
        (true, _) => (Outcome::ClientReset, Some("destroyed, since its address left this node")),
        (false, true) => (Outcome::Closed, None),
        (false, false) => (Outcome::DialFailed, Some("it was never seen connected")),
    };
    connection.close(outcome, detail.map(str::to_owned));
}

/// Of this thread, so that a busy machine does not make the work look greater.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
