//! Moves bytes between two legs until both directions end.
//!
//! A half-close carries through as a half-close, and anything else as a reset. An idle connection
//! holds no buffer and no pipe: both are borrowed from the thread while bytes move.

mod forwarder;
mod leg;
mod pipe;
mod plain;

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use forwarder::{ForwardError, Forwarder, Progress};
pub(crate) use leg::{Leg, ReadAhead};
pub(crate) use pipe::release_idle_pipes;
pub(crate) use plain::PlainStream;
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

/// How often a leg that is not being read is asked whether it has been reset.
const ERROR_POLL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Client,
    Upstream,
}

/// The side that broke the stream, and how.
#[derive(Debug)]
pub(crate) struct RelayError {
    pub(crate) side: Endpoint,
    pub(crate) error: io::Error,
}

/// Both legs are reset if this is dropped before [`Relay::run`] has succeeded.
pub(crate) struct Relay<L> {
    client: L,
    upstream: L,
    up: Forwarder,
    down: Forwarder,
    error_poll: Option<Pin<Box<Sleep>>>,
}

impl Relay<PlainStream> {
    pub(crate) fn plain(client: TcpStream, upstream: TcpStream, opening: Vec<u8>) -> Self {
        Self::new(PlainStream::Watched(client), PlainStream::Watched(upstream), opening)
    }
}

impl<L: Leg> Relay<L> {
    /// `opening` has been read from the client already.
    pub(crate) fn new(client: L, upstream: L, opening: Vec<u8>) -> Self {
        Self {
            client,
            upstream,
            up: Forwarder::new(opening),
            down: Forwarder::new(Vec::new()),
            error_poll: None,
        }
    }

    /// `delivered` is told of each chunk of bytes, with the side that sent them.
    pub(crate) async fn run(
        &mut self,
        delivered: impl Fn(Endpoint, usize),
    ) -> Result<(), RelayError> {
        while poll_fn(|cx| self.poll(cx, &delivered)).await? == Progress::QuotaUsed {
            // Unlike a plain wake-up, this lets the runtime poll for I/O first, so a heartbeat
            // waits behind one turn of a bulk stream at most.
            tokio::task::yield_now().await;
        }
        for socket in [self.client.socket(), self.upstream.socket()].into_iter().flatten() {
            crate::socket::close_gracefully(&*socket);
        }
        Ok(())
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        delivered: &impl Fn(Endpoint, usize),
    ) -> Poll<Result<Progress, RelayError>> {
        let up = self.poll_from(Endpoint::Client, cx, delivered)?;
        let down = self.poll_from(Endpoint::Upstream, cx, delivered)?;
        match (up, down) {
            (Poll::Ready(Progress::Done), Poll::Ready(Progress::Done)) => {
                Poll::Ready(Ok(Progress::Done))
            }
            (Poll::Ready(Progress::QuotaUsed), _) | (_, Poll::Ready(Progress::QuotaUsed)) => {
                Poll::Ready(Ok(Progress::QuotaUsed))
            }
            _ => {
                self.unwatch_fast_writers()?;
                self.poll_unread_legs(cx).map(Err)
            }
        }
    }

    /// A leg stays watched while the other direction waits to write to it.
    fn unwatch_fast_writers(&mut self) -> Result<(), RelayError> {
        for (side, leg, forwarder, back) in [
            (Endpoint::Client, &mut self.client, &self.up, &self.down),
            (Endpoint::Upstream, &mut self.upstream, &self.down, &self.up),
        ] {
            if forwarder.is_behind() && back.is_reading() {
                leg.plain()
                    .map_or(Ok(()), PlainStream::unwatch)
                    .map_err(|error| RelayError { side, error })?;
            }
        }
        Ok(())
    }

    fn poll_from(
        &mut self,
        side: Endpoint,
        cx: &mut Context<'_>,
        delivered: &impl Fn(Endpoint, usize),
    ) -> Poll<Result<Progress, RelayError>> {
        let (forwarder, back, from, to) = match side {
            Endpoint::Client => {
                (&mut self.up, &mut self.down, &mut self.client, &mut self.upstream)
            }
            Endpoint::Upstream => {
                (&mut self.down, &mut self.up, &mut self.upstream, &mut self.client)
            }
        };
        let step = forwarder.poll(cx, from, to, back.is_done(), &|bytes| delivered(side, bytes));
        step.map_err(|failure| match failure {
            ForwardError::Reading(error) => RelayError { side, error },
            ForwardError::Writing(error) => {
                // What the broken leg sent last, such as a TLS alert, may still be unread.
                back.deliver_unread(cx, to, from, &|bytes| delivered(side.other(), bytes));
                RelayError { side: side.other(), error }
            }
        })
    }

    /// A reset shows only on a read or a write. A leg that has half-closed, or whose bytes have
    /// nowhere to go, may get neither for ever.
    fn poll_unread_legs(&mut self, cx: &mut Context<'_>) -> Poll<RelayError> {
        if self.up.is_reading() && self.down.is_reading() {
            self.error_poll = None;
            return Poll::Pending;
        }
        loop {
            ready!(
                self.error_poll
                    .get_or_insert_with(|| Box::pin(sleep(ERROR_POLL)))
                    .as_mut()
                    .poll(cx)
            );
            self.error_poll = None;
            for (side, leg) in
                [(Endpoint::Client, &self.client), (Endpoint::Upstream, &self.upstream)]
            {
                if let Ok(Some(error)) = leg.socket().and_then(|socket| socket.take_error()) {
                    return Poll::Ready(RelayError { side, error });
                }
            }
        }
    }
}

impl Endpoint {
    fn other(self) -> Self {
        match self {
            Self::Client => Self::Upstream,
            Self::Upstream => Self::Client,
        }
    }
}
