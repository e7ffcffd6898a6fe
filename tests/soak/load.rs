//! One writer for each listener of each member.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::deployment::{Deployment, PASSTHROUGH_PORT, TERMINATE_PORT};
use crate::gateway::{Gateway, Key};
use lab::{ADDRESSES, TlsClient, eventually};

const PAUSE: Duration = Duration::from_millis(150);
const TIMEOUT: Duration = Duration::from_secs(5);
/// After this many a writer redials, so that a leak for each connection would show.
const WRITES_A_CONNECTION: usize = 10;

pub struct Load {
    shared: Arc<Shared>,
    writers: Vec<Writer>,
}

#[derive(Default)]
pub struct Written {
    pub acknowledged: Vec<Key>,
    pub failed: usize,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    next_key: AtomicU64,
}

struct Writer {
    endpoint: SocketAddr,
    last_acknowledged: Arc<AtomicU64>,
    thread: JoinHandle<Written>,
}

impl Load {
    pub fn start(deployment: &Deployment) -> Self {
        let shared = Arc::new(Shared::default());
        let mut writers = Vec::new();
        for address in ADDRESSES {
            for port in [PASSTHROUGH_PORT, TERMINATE_PORT] {
                let endpoint = SocketAddr::new(address.parse().unwrap(), port);
                let last_acknowledged = Arc::new(AtomicU64::new(0));
                let (shared, last, tls) =
                    (shared.clone(), last_acknowledged.clone(), deployment.tls());
                let thread =
                    deployment.clients.thread(move || write(endpoint, &tls, &shared, &last));
                writers.push(Writer { endpoint, last_acknowledged, thread });
            }
        }
        Self { shared, writers }
    }

    /// Waits until each writer has had a write acknowledged that it began after this call.
    pub fn wait_until_every_listener_works(&self) {
        let now = self.shared.next_key.load(Relaxed);
        for writer in &self.writers {
            eventually(&format!("a write through {}", writer.endpoint), || {
                writer.last_acknowledged.load(Relaxed) > now
            });
        }
    }

    pub fn stop(self) -> Written {
        self.shared.stop.store(true, Relaxed);
        let mut all = Written::default();
        for writer in self.writers {
            let written = writer.thread.join().unwrap();
            all.acknowledged.extend(written.acknowledged);
            all.failed += written.failed;
        }
        all
    }
}

fn write(endpoint: SocketAddr, tls: &TlsClient, shared: &Shared, last: &AtomicU64) -> Written {
    let mut written = Written::default();
    while !shared.stop.load(Relaxed) {
        let mut session = || -> io::Result<()> {
            let tcp = TcpStream::connect_timeout(&endpoint, TIMEOUT)?;
            let mut etcd = Gateway::open(tls, tcp, &endpoint.ip().to_string(), TIMEOUT)?;
            for _ in 0..WRITES_A_CONNECTION {
                let key = Key(shared.next_key.fetch_add(1, Relaxed));
                etcd.put(key)?;
                written.acknowledged.push(key);
                last.store(key.0, Relaxed);
                thread::sleep(PAUSE);
            }
            Ok(())
        };
        if session().is_err() {
            written.failed += 1;
            thread::sleep(PAUSE);
        }
    }
    written
}
