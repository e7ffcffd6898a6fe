//! The cluster's current members, as a `peers` listener asks the local etcd for them.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::handshake;
use super::listener::ClientConnection;
use crate::config::Termination;
use crate::etcd::{Url, members};
use crate::pki::{Host, Identity};

/// A starting etcd takes connections before it answers them, and peers must not wait for that.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct MemberCache(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Callers that arrived before this have had a fetch made for them.
    covers_until: Option<Instant>,
    /// etcd's last answer.
    urls: Option<Vec<Url>>,
}

impl MemberCache {
    /// The hosts in the members' peer URLs, loopback aside.
    ///
    /// Every caller gets an answer that is newer than its call, so a member that has just been
    /// added is admitted and one that has just been removed is not. Callers that wait together
    /// share a fetch. Where etcd does not answer, its last list serves or, with none, the initial
    /// cluster.
    pub(super) async fn peer_hosts(
        &self,
        visit: &ClientConnection<'_>,
        termination: &Termination,
        own: &Identity,
    ) -> Vec<Host> {
        let arrived = Instant::now();
        let mut known = self.0.lock().await;
        if known.covers_until.is_none_or(|until| until <= arrived) {
            let began = Instant::now();
            match fetch(visit, termination, own).await {
                Some(urls) => *known = Known { covers_until: Some(began), urls: Some(urls) },
                None => known.covers_until = Some(Instant::now()),
            }
        }
        let initial =
            visit.frontend.config.etcd.settings.initial_cluster.iter().map(|(_, url)| url);
        let urls: Vec<&Url> =
            known.urls.as_ref().map_or(initial.collect(), |urls| urls.iter().collect());
        let identifies =
            |host: &Host| !host.is_loopback() && !host.ip().is_some_and(|ip| ip.is_unspecified());
        urls.into_iter().map(|url| url.host.clone()).filter(identifies).collect()
    }
}

async fn fetch(
    visit: &ClientConnection<'_>,
    termination: &Termination,
    own: &Identity,
) -> Option<Vec<Url>> {
    let (socket, _) = visit.frontend.dialler().dial(visit.gate.listener.upstream).await.ok()?;
    crate::socket::close_gracefully(&socket);
    let thread = &visit.frontend.proxy.handshakes;
    // The handshake gets longer, since etcd logs a rejection for one that is abandoned.
    let connecting = handshake::connect(thread, termination, own, None, socket);
    let stream = timeout(visit.frontend.config.timeouts.connect, connecting).await.ok()?.ok()?;
    let members = timeout(ANSWER_TIMEOUT, members::fetch(stream)).await.ok()?.ok()?;
    // An etcd that is still replaying its log lists nobody.
    (!members.is_empty()).then(|| members.iter().flat_map(members::Member::peer_urls).collect())
}
