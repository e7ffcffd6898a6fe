//! A plain TCP leg, which the event loop can be told to stop watching.
//!
//! tokio watches a socket for its whole life. So while a stream's reader is behind, each
//! segment that arrives from its writer would wake the thread for nothing.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

pub(crate) enum PlainStream {
    Watched(TcpStream),
    /// Used directly, until it would block.
    Unwatched(std::net::TcpStream),
    /// The kernel refused a change between the two, and that closed the socket.
    Lost,
}

impl PlainStream {
    /// Nobody may be waiting for this leg, since they would never be woken.
    pub(super) fn unwatch(&mut self) -> io::Result<()> {
        *self = match std::mem::replace(self, Self::Lost) {
            Self::Watched(stream) => Self::Unwatched(stream.into_std()?),
            other => other,
        };
        Ok(())
    }

    fn watch(&mut self) -> io::Result<&mut TcpStream> {
        *self = match std::mem::replace(self, Self::Lost) {
            Self::Unwatched(stream) => Self::Watched(TcpStream::from_std(stream)?),
            other => other,
        };
        match self {
            Self::Watched(stream) => Ok(stream),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }

    pub(super) fn socket(&self) -> io::Result<SockRef<'_>> {
        match self {
            Self::Watched(stream) => Ok(stream.into()),
            Self::Unwatched(stream) => Ok(stream.into()),
            Self::Lost => Err(ErrorKind::NotConnected.into()),
        }
    }

    /// Makes a system call on the socket, again and again until it does not block.
    pub(super) fn poll_call(
        &mut self,
        cx: &mut Context<'_>,
        interest: Interest,
        mut call: impl FnMut(SockRef<'_>) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if let Some(result) = self.try_unwatched(|stream| call(stream.into())) {
            return Poll::Ready(result);
        }
        let stream = &*self.watch()?;
        loop {
            ready!(if interest.is_readable() {
                stream.poll_read_ready(cx)
            } else {
                stream.poll_write_ready(cx)
            })?;
            if let Some(result) = unless_blocked(stream.try_io(interest, || call(stream.into()))) {
                return Poll::Ready(result);
            }
        }
    }

    fn try_unwatched(
        &self,
        call: impl FnOnce(&std::net::TcpStream) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        let Self::Unwatched(stream) = self else { return None };
        unless_blocked(call(stream))
    }
}

fn unless_blocked(result: io::Result<usize>) -> Option<io::Result<usize>> {
    Some(result).filter(|it| !matches!(it, Err(error) if error.kind() == ErrorKind::WouldBlock))
}

impl AsyncRead for PlainStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.try_unwatched(|mut stream| stream.read(out.initialize_unfilled())) {
            Some(result) => Poll::Ready(result.map(|read| out.advance(read))),
            None => Pin::new(self.watch()?).poll_read(cx, out),
        }
    }
}

impl AsyncWrite for PlainStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.try_unwatched(|mut stream| stream.write(bytes)) {
            Some(result) => Poll::Ready(result),
            None => Pin::new(self.watch()?).poll_write(cx, bytes),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.socket()?.shutdown(Shutdown::Write))
    }
}
