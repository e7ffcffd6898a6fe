//! What every load works with.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use crate::contender::Contender;
use crate::meter::Cores;
use crate::results;
use lab::{Ca, Cert, CertSpec, Host, KeyType, Lab, TlsClient};

/// The one address of the host on which the relays are measured.
pub const ADDRESS: &str = "10.0.0.1";
pub const SERVER_NAME: &str = "etcd.internal";
pub const CLIENT_NAME: &str = "kube-apiserver-etcd-client";

pub struct Rig<'a> {
    pub lab: &'a Lab,
    pub sourcepin: PathBuf,
    /// Which binary that is.
    pub build: String,
    pub sizes: Sizes,
    pub cores: Cores,
    pub host: Host,
    pub ca: PathBuf,
    pub server: Cert,
    pub client: Cert,
    /// A real ClientHello, with an SNI, ALPN and a post-quantum key share.
    pub hello: Vec<u8>,
    /// The hosts of each contender's etcd cluster, made on first use.
    pub networks: Mutex<BTreeMap<Contender, Vec<Host>>>,
}

/// How much of everything.
pub struct Sizes {
    /// How long a relay is measured for in one round.
    pub window: Duration,
    /// How long a socket may stall before the sample fails.
    pub patience: Duration,
    /// The leader's. A short one starts a cluster sooner, and a long one survives a busy machine.
    pub election_timeout_ms: u32,
    pub connections: [usize; 2],
    pub watchers: usize,
    pub snapshot_bytes: usize,
    pub log_bytes: usize,
}

impl Sizes {
    pub const FULL: Self = Self {
        window: Duration::from_millis(400),
        patience: Duration::from_secs(10),
        election_timeout_ms: 1000,
        connections: [500, 5000],
        watchers: 1000,
        snapshot_bytes: 200_000_000,
        log_bytes: 1_000_000_000,
    };

    pub const SHORT: Self = Self {
        window: Duration::from_millis(10),
        patience: lab::PATIENCE,
        election_timeout_ms: 2000,
        connections: [8, 80],
        watchers: 10,
        snapshot_bytes: 2_000_000,
        log_bytes: 1_000_000,
    };

    /// Long enough for a relay to finish what a load left it with, such as its queued records.
    pub fn settle(&self) {
        std::thread::sleep(Duration::from_millis(25).min(self.window));
    }
}

impl<'a> Rig<'a> {
    pub fn new(lab: &'a Lab, sourcepin: PathBuf, sizes: Sizes) -> Self {
        let host = lab.host("relay", &[&format!("{ADDRESS}/24")]);
        // Else each contender would search for a free port among the last one's closed sockets.
        host.sysctl("net.ipv4.tcp_max_tw_buckets", "0");
        host.sysctl("net.ipv4.tcp_no_metrics_save", "1");
        use_reno(&host);
        let ca = Ca::with_keys("relay-ca", KeyType::Rsa);
        Self {
            lab,
            build: results::build(&sourcepin),
            sourcepin,
            sizes,
            cores: Cores::allowed(),
            host,
            server: ca.issue("server", CertSpec::node(SERVER_NAME, ADDRESS)),
            client: ca.issue("client", CertSpec::client(CLIENT_NAME)),
            hello: TlsClient::new(&ca.cert, None).alpn(&["h2"]).hello(SERVER_NAME),
            ca: ca.cert,
            networks: Mutex::default(),
        }
    }
}

/// Every kernel has it. Like the usual CUBIC, and unlike BBR, it adds no pacing timers.
pub fn use_reno(host: &Host) {
    host.sysctl("net.ipv4.tcp_congestion_control", "reno");
}
