//! A packet capture, as the independent count of a host's TCP connections.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use lab::Host;
use nix::libc::ETH_P_ALL;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, Socket, Type};

const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

pub struct Capture {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Dial>>,
}

/// One IPv4 connection attempt. A repeated SYN belongs to the same one.
#[derive(Debug, Clone, Copy)]
pub struct Dial {
    pub client: SocketAddr,
    pub server: SocketAddr,
    /// The client finished TCP's handshake.
    pub connected: bool,
}

struct Segment {
    from: SocketAddr,
    to: SocketAddr,
    sequence: u32,
    flags: u8,
}

impl Capture {
    pub fn start(host: &Host) -> Self {
        let protocol = i32::from((ETH_P_ALL as u16).to_be()).into();
        let mut socket =
            host.enter(|| Socket::new(Domain::PACKET, Type::DGRAM, Some(protocol))).unwrap();
        // Only the machine's own root may go beyond `net.core.rmem_max`.
        if setsockopt(&socket, RcvBufForce, &(64 << 20)).is_err() {
            socket.set_recv_buffer_size(64 << 20).unwrap();
        }
        socket.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            let (mut attempts, mut connected) = (BTreeSet::new(), BTreeSet::new());
            let mut packet = [0; 128];
            loop {
                let is_last = stopped.load(Relaxed);
                let segment = match socket.read(&mut packet) {
                    Ok(length) => Segment::parse(&packet[..length]),
                    Err(_) if is_last => break,
                    Err(_) => None,
                };
                let Some(Segment { from, to, sequence, flags }) = segment else { continue };
                let attempt = (from, to, sequence.wrapping_sub(1));
                if flags & (SYN | ACK) == SYN {
                    attempts.insert((from, to, sequence));
                } else if flags & (SYN | RST) == 0 && attempts.contains(&attempt) {
                    connected.insert(attempt);
                }
            }
            let dial = |attempt @ (client, server, _)| Dial {
                client,
                server,
                connected: connected.contains(&attempt),
            };
            attempts.into_iter().map(dial).collect()
        });
        Self { stop, thread }
    }

    /// Call it once the host is quiet.
    pub fn finish(self) -> Vec<Dial> {
        self.stop.store(true, Relaxed);
        self.thread.join().unwrap()
    }
}

impl Segment {
    fn parse(packet: &[u8]) -> Option<Self> {
        let ip: &[u8; 20] = packet.first_chunk()?;
        if ip[0] >> 4 != 4 || ip[9] != 6 {
            return None;
        }
        let tcp: &[u8; 14] = packet.get(usize::from(ip[0] & 0xf) * 4..)?.first_chunk()?;
        let end = |address: usize, port: usize| {
            let address: [u8; 4] = ip[address..][..4].try_into().unwrap();
            SocketAddr::from((address, u16::from_be_bytes([tcp[port], tcp[port + 1]])))
        };
        let sequence = u32::from_be_bytes(tcp[4..8].try_into().unwrap());
        Some(Self { from: end(12, 0), to: end(16, 2), sequence, flags: tcp[13] })
    }
}
