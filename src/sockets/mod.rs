//! Watches etcd's peer sockets: records them, and destroys those that a departed VIP left behind.

mod accepted;
mod outbound;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::sync::watch;
use tracing::warn;

use self::accepted::AcceptedHistory;
pub(crate) use self::accepted::{AcceptedPeers, accepted_peers};
use self::outbound::PeerSockets;
use crate::config::Config;
use crate::node::{Events, Netlink, PinState};
use crate::telemetry::Telemetry;

/// Runs for ever.
pub(crate) async fn watch(
    config: watch::Receiver<Arc<Config>>,
    pins: watch::Receiver<PinState>,
    accepted: watch::Sender<AcceptedPeers>,
    telemetry: Arc<Telemetry>,
) {
    if let Err(error) = follow(config, pins, accepted, telemetry).await {
        warn!("cannot watch peer sockets: {error}");
    }
}

async fn follow(
    mut configs: watch::Receiver<Arc<Config>>,
    mut pin_states: watch::Receiver<PinState>,
    accepted: watch::Sender<AcceptedPeers>,
    telemetry: Arc<Telemetry>,
) -> io::Result<()> {
    let (netlink, events) = (Netlink::connect()?, Events::subscribe()?);
    let (mut sockets, mut before) =
        (PeerSockets::new(telemetry, AcceptedHistory::new(accepted)), Vec::<IpAddr>::new());
    loop {
        events.forget();
        let config = configs.borrow_and_update().clone();
        let pins = pin_states.borrow_and_update().pins();
        if let Ok(addresses) = netlink.addresses().await {
            let present: Vec<IpAddr> = addresses.iter().map(|own| own.address).collect();
            sockets.follow(&config, pins);
            sockets.poll(&config, &netlink, &addresses).await;
            let is_stranded = |source: IpAddr| {
                let is_other = pins.toward(source).is_some_and(|pin| pin != source);
                let departed = before.contains(&source) && is_other;
                !present.contains(&source) && (departed || config.vips.contains(source))
            };
            sockets.destroy(is_stranded).await;
            before = present;
        }
        tokio::select! {
            Ok(()) = configs.changed() => {}
            Ok(()) = pin_states.changed() => {}
            () = events.changed() => {}
            () = sockets.due() => {}
        }
    }
}
