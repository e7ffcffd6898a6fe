//! The pinned dial. If the source cannot be bound, the dial fails: there is no fallback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt::IpBindAddressNoPort};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;

use super::options::prepare_for_relaying;
use crate::node::Pins;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Dialler {
    pub(crate) pins: Pins,
    pub(crate) connect_timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error("no address of that family is pinned, so {0} was not dialled")]
    Unpinned(SocketAddr),
    #[error("cannot bind the pinned address {0}: {1}")]
    Bind(IpAddr, io::Error),
    #[error("cannot connect to {0}: {1}")]
    Connect(SocketAddr, io::Error),
}

impl Dialler {
    /// The stream, and the source that it has.
    pub(crate) async fn dial(self, to: SocketAddr) -> Result<(TcpStream, SocketAddr), DialError> {
        let socket = self.bound_socket(to)?;
        self.connect(socket, to).await.map_err(|cause| DialError::Connect(to, cause))
    }

    /// Whether `to` takes connections, without its listener seeing one. etcd logs a rejection
    /// for every connection that brings no certificate.
    ///
    /// The kernel is still holding back the handshake's last segment, and the reset that closing
    /// sends gets there first.
    pub(crate) async fn probe(self, to: SocketAddr) -> Result<(), DialError> {
        self.dial(to).await.map(drop)
    }

    fn bound_socket(self, to: SocketAddr) -> Result<Socket, DialError> {
        let source = self.pins.toward(to.ip()).ok_or(DialError::Unpinned(to))?;
        let make = || {
            let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
            prepare_for_relaying(&socket)?;
            // The port is then picked at connect time, where each destination has the whole range.
            setsockopt(&socket, IpBindAddressNoPort, &true)?;
            // The handshake's last segment then waits, briefly, to travel with the first data.
            socket.set_tcp_quickack(false)?;
            Ok(socket)
        };
        let socket = make().map_err(|cause| DialError::Connect(to, cause))?;
        let bound = socket.bind(&SocketAddr::new(source, 0).into());
        bound.map(|()| socket).map_err(|cause| DialError::Bind(source, cause))
    }

    async fn connect(self, socket: Socket, to: SocketAddr) -> io::Result<(TcpStream, SocketAddr)> {
        #[expect(clippy::disallowed_methods, reason = "the socket is bound to the pinned address")]
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(Errno::EINPROGRESS as i32) => {
                return Err(error);
            }
            _ => {}
        }
        let stream = TcpStream::from_std(socket.into())?;
        // A local upstream has answered by the time that `connect` returns.
        if stream.peer_addr().is_err() {
            let answered = tokio::time::timeout(self.connect_timeout, stream.writable()).await;
            answered.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))??;
            stream.take_error()?.map_or(Ok(()), Err)?;
        }
        match stream.local_addr()? {
            // With nothing listening, the kernel can pick that very port and connect it to itself.
            source if source == to => Err(io::ErrorKind::ConnectionRefused.into()),
            source => Ok((stream, source)),
        }
    }
}

/// The source that the kernel gives an unbound socket. Connecting UDP sends nothing.
pub(crate) fn usual_source(to: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = match to {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(to).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
