//! Both ends of a connection through sourcepin. Each end checks every byte that it receives.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use socket2::SockRef;

/// Enough to fill the relay's buffer, which moves it to its bulk path.
pub const BULK: usize = 1 << 20;
pub const SMALL: usize = 100;

/// Every stream is this over and over, from a place of its own. The length is a prime, so a lost or
/// repeated buffer cannot go unseen.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1_000_003];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

pub struct Pair {
    pub client: Endpoint,
    pub upstream: Endpoint,
    /// As in the records.
    pub client_address: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Client,
    Upstream,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Client, Self::Upstream];

    pub fn reset_outcome(self) -> &'static str {
        if self == Self::Client { "client_reset" } else { "upstream_reset" }
    }
}

impl Pair {
    /// That side's end, and then the other.
    pub fn starting_with(self, side: Side) -> (Endpoint, Endpoint) {
        match side {
            Side::Client => (self.client, self.upstream),
            Side::Upstream => (self.upstream, self.client),
        }
    }

    /// Carries `bytes` up, and as many down.
    #[track_caller]
    pub fn exchange(&mut self, bytes: usize) {
        self.client.carry(&mut self.upstream, bytes);
        self.upstream.carry(&mut self.client, bytes);
    }

    /// Closes in good order, the client first.
    #[track_caller]
    pub fn close(mut self) {
        self.client.half_close().unwrap();
        self.upstream.expect_clean_end();
        self.upstream.half_close().unwrap();
        self.client.expect_clean_end();
    }
}

/// Plain or TLS, blocking or not.
pub struct Endpoint {
    pub tcp: TcpStream,
    pub tls: Option<rustls::Connection>,
    pub sent: usize,
    pub received: usize,
    /// Where in [`PATTERN`] the outgoing and the incoming stream begin.
    origins: [usize; 2],
}

impl Endpoint {
    pub fn new(tcp: TcpStream, tls: Option<rustls::Connection>, origins: [usize; 2]) -> Self {
        Self { tcp, tls, sent: 0, received: 0, origins }
    }

    /// Sends `bytes` and has `other` receive them.
    #[track_caller]
    pub fn carry(&mut self, other: &mut Self, bytes: usize) {
        if bytes <= SMALL {
            self.send(bytes);
            return other.receive(bytes);
        }
        thread::scope(|scope| {
            scope.spawn(|| self.send(bytes));
            other.receive(bytes);
        });
    }

    #[track_caller]
    pub fn send(&mut self, bytes: usize) {
        let goal = self.sent + bytes;
        while self.sent < goal {
            self.send_some(goal - self.sent).expect("a write");
        }
        self.flush().expect("a write");
    }

    #[track_caller]
    pub fn receive(&mut self, bytes: usize) {
        let goal = self.received + bytes;
        while self.received < goal {
            let count = self.receive_some(goal - self.received).expect("a read");
            assert!(count > 0, "the stream ended {} bytes short", goal - self.received);
        }
    }

    /// Sends until nothing more is taken for a while, or the connection is cut.
    pub fn send_until_blocked(&mut self) {
        let patience = self.tcp.write_timeout().unwrap();
        self.tcp.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        while self.send_some(BULK).is_ok() {
            assert!(self.sent < 256 * BULK, "nothing holds the writer back");
        }
        self.tcp.set_write_timeout(patience).unwrap();
    }

    pub fn send_some(&mut self, most: usize) -> io::Result<()> {
        self.sent += self.write(pattern(self.origins[0] + self.sent, most))?;
        Ok(())
    }

    /// Zero at a clean end: a FIN or, with TLS, a `close_notify`.
    #[track_caller]
    pub fn receive_some(&mut self, most: usize) -> io::Result<usize> {
        let expected = pattern(self.origins[1] + self.received, most.min(1 << 16));
        let mut bytes = vec![0; expected.len()];
        let count = self.read(&mut bytes)?;
        assert!(bytes[..count] == expected[..count], "corrupt after {} bytes", self.received);
        self.received += count;
        Ok(count)
    }

    #[track_caller]
    pub fn expect_clean_end(&mut self) {
        assert_eq!(self.receive_some(1).expect("a clean end"), 0, "more bytes than were sent");
    }

    /// Reads on until the stream breaks, which must not look like its proper end.
    #[track_caller]
    pub fn expect_cut(&mut self) {
        loop {
            match self.receive_some(BULK) {
                Ok(count) => assert!(count > 0, "a cut stream ended as if it were whole"),
                Err(error) => return assert_ne!(error.kind(), ErrorKind::WouldBlock, "never cut"),
            }
        }
    }

    pub fn half_close(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
        }
        self.flush()?;
        self.tcp.shutdown(Shutdown::Write)
    }

    pub fn reset(self) {
        SockRef::from(&self.tcp).set_linger(Some(Duration::ZERO)).unwrap();
    }
}

// rustls's own `Stream` writes before it reads, so two ends with full buffers would deadlock.
impl Read for Endpoint {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.tcp.read(bytes) };
        loop {
            match tls.reader().read(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    tls.read_tls(&mut self.tcp)?
                }
                other => return other,
            };
            tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for Endpoint {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write(bytes),
            None => self.tcp.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.tcp)?;
        }
        Ok(())
    }
}

fn pattern(offset: usize, most: usize) -> &'static [u8] {
    let rest = &PATTERN[offset % PATTERN.len()..];
    &rest[..most.min(rest.len())]
}
