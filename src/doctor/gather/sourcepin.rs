//! What a sourcepin that runs on this node says of itself.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;

use super::collector::Collector;
use crate::admin::status::Status;
use crate::config::{Config, Mode};
use crate::doctor::facts::Running;

const TIME_LIMIT: Duration = Duration::from_secs(3);

/// `None` if no sourcepin answers on its admin port.
pub(super) async fn status(config: Option<&Config>) -> Option<Status> {
    let admin: SocketAddr = config.and_then(|it| it.admin).unwrap_or(Config::DEFAULT_ADMIN);
    let fetch = async {
        #[expect(clippy::disallowed_methods, reason = "this goes to sourcepin, not to etcd")]
        let stream = TcpStream::connect(admin).await.ok()?;
        let body = crate::http::get(stream, "/status").await.ok()?.ok().ok()?;
        serde_json::from_slice(&body).ok()
    };
    tokio::time::timeout(TIME_LIMIT, fetch).await.ok()?
}

pub(super) fn record(status: Option<Status>, config: Option<&Config>, collector: &mut Collector) {
    let Some(status) = status else { return };
    let outbound = config.and_then(|config| config.outbound.as_ref());
    let is_limited = outbound.is_some_and(|outbound| outbound.destinations.is_some());
    let holds = status.outbound.is_some_and(|it| it.mode == Mode::Route && it.holds);
    collector.node.sourcepin.running =
        Some(Running { version: status.version, pins: holds && !is_limited });
}
