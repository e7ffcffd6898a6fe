//! A node that holds the VIP and a client beside it, with the test playing etcd.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use lab::{
    Ca, CertSpec, Host, Lab, Member, PATIENCE, Sourcepin, TlsClient, VIP, Version, eventually_some,
};

pub const NODE: &str = "192.168.9.150";
pub const NODE_V6: &str = "fd00::150";
pub const CLIENT: &str = "192.168.9.10";
pub const CLIENT_V6: &str = "fd00::10";
/// Where clients find the listener that [`Testbed::start`] makes.
pub const LISTENER: &str = "192.168.9.150:12379";
pub const LISTENER_ON_VIP: &str = "192.168.9.153:12379";

/// The hosts, and an etcd that has its settings and certificates but is not running.
pub struct Hosts {
    pub node: Host,
    pub client: Host,
    pub ca: Ca,
    pub etcd: Member,
}

impl Hosts {
    pub fn new(lab: &Lab, version: Version) -> Self {
        let node = lab.host(
            "k8s-master1",
            &["192.168.9.150/16 metric 100", "192.168.9.153/22", "fd00::150/64"],
        );
        let client = lab.host("client", &["192.168.9.10/16", "fd00::10/64"]);
        let ca = Ca::new("etcd-ca");
        let etcd = Member::new(&node, NODE, &ca, version);
        for stem in ["pki/peer", "pki/server"] {
            let sans = ["k8s-master1", "localhost", NODE, NODE_V6, "127.0.0.1", "::1"];
            ca.issue(node.path(stem), CertSpec::new("k8s-master1", &sans));
        }
        Self { node, client, ca, etcd }
    }

    /// A config with etcd's settings, the VIP and the admin endpoints, and then `rest`.
    pub fn config(&self, rest: &str) -> String {
        format!("version: 1\nvips: [{VIP}]\n{}admin:\n{rest}\n", self.etcd.settings())
    }

    /// Starts sourcepin with the listener `client`, which relays to etcd's loopback address. `options` are
    /// more of its keys, in flow style. `rest` follows it, as further listeners or top-level keys.
    pub fn listen(&self, options: &str, rest: &str) -> Sourcepin {
        let allow_from =
            if options.contains("allow_from") { "" } else { "allow_from: [192.168.0.0/16]," };
        let keys = format!(
            "name: client, listen: 0.0.0.0:12379, upstream: 127.0.0.1:2379, {allow_from} {options}"
        );
        Sourcepin::start(&self.node, &self.config(&format!("listeners:\n  - {{{keys}}}\n{rest}")))
    }

    pub fn tls(&self) -> TlsClient {
        TlsClient::new(&self.ca.cert, Some(&self.etcd.client))
    }
}

pub struct Testbed {
    pub hosts: Hosts,
    pub upstream: Upstream,
    pub sourcepin: Sourcepin,
}

impl Testbed {
    /// See [`Hosts::listen`].
    pub fn start(lab: &Lab, options: &str, rest: &str) -> Self {
        let hosts = Hosts::new(lab, Version::V3_5);
        let upstream = Upstream::new(&hosts.node, "127.0.0.1:2379");
        Self { sourcepin: hosts.listen(options, rest), upstream, hosts }
    }

    pub fn hello(&self, server: &str) -> Vec<u8> {
        self.hosts.tls().alpn(&["h2"]).hello(server)
    }

    pub fn send(&self, to: &str, bytes: &[u8]) -> TcpStream {
        send(&self.hosts.client, to, bytes)
    }

    /// Both ends of a connection through the listener.
    pub fn open(&self) -> (TcpStream, TcpStream) {
        (self.send(LISTENER, b"ping"), self.upstream.expect(b"ping"))
    }

    /// Asserts that `opening` gets through unchanged, and returns the `open` record.
    #[track_caller]
    pub fn assert_relayed(&self, to: &str, opening: &[u8]) -> Value {
        let client = self.send(to, opening);
        let _server = self.upstream.expect(opening);
        self.sourcepin.record_of("open", client.local_addr().unwrap())
    }

    /// Asserts that the connection ends without reaching the upstream, and returns the `close` record.
    #[track_caller]
    pub fn assert_refused(&self, to: &str, opening: &[u8], outcome: &str) -> Value {
        let mut client = self.send(to, opening);
        let address = client.local_addr().unwrap();
        assert_ends(&mut client);
        drop(client);
        let record = self.sourcepin.record_of("close", address);
        assert_eq!(record["outcome"], outcome, "{record}");
        self.upstream.assert_untouched();
        record
    }
}

/// A server that the test drives by hand.
pub struct Upstream(TcpListener);

impl Upstream {
    pub fn new(host: &Host, address: &str) -> Self {
        let listener = host.listen(address);
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    /// Accepts a connection, which must start with `bytes`.
    #[track_caller]
    pub fn expect(&self, bytes: &[u8]) -> TcpStream {
        let (mut stream, _) = eventually_some("the upstream is dialled", || self.0.accept().ok());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        expect(&mut stream, bytes);
        stream
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert!(self.0.accept().is_err(), "the upstream was dialled");
    }
}

pub fn send(from: &Host, to: &str, bytes: &[u8]) -> TcpStream {
    let mut stream = from.connect(to).unwrap();
    // A refusal may cut this short. What arrives is checked at the other end.
    let _ = stream.write_all(bytes);
    stream
}

#[track_caller]
pub fn expect(stream: &mut TcpStream, bytes: &[u8]) {
    let mut received = vec![0; bytes.len()];
    stream.read_exact(&mut received).unwrap();
    assert!(received == bytes, "other bytes arrived than were sent");
}

/// Asserts that the other side closes or resets the connection.
#[track_caller]
pub fn assert_ends(stream: &mut TcpStream) {
    if let Err(error) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
}

pub fn source_of(stream: &TcpStream) -> String {
    stream.peer_addr().unwrap().ip().to_string()
}
