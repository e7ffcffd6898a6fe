//! A node with two NICs whose etcd is certified for the first, and a client on both networks.

use std::io::{self, Read, Write};

use lab::{Ca, Cert, CertSpec, Host, Lab, Member, Sourcepin, TlsClient, TlsStream, Version};

pub const FIRST: &str = "192.168.126.10";
pub const SECOND: &str = "192.168.144.10";
pub const CLIENT: &str = "192.168.126.20";
/// etcd's own client port.
pub const DIRECT: &str = "192.168.126.10:2379";
/// The `terminate` listener.
pub const TERMINATED: &str = "192.168.144.10:2379";
/// etcd's own peer port, once [`move_peer_port`] has freed 2380.
pub const OWN_PEER_PORT: &str = "192.168.126.10:12380";
/// The `peers` listener.
pub const PEERS: &str = "192.168.126.10:2380";
pub const API_SERVER: &str = "kube-apiserver-etcd-client";

pub struct Testbed {
    pub node: Host,
    pub client: Host,
    pub ca: Ca,
    pub etcd: Member,
    /// The certificate for the second NIC, which sourcepin serves.
    pub serving: Cert,
}

impl Testbed {
    /// etcd is not started yet.
    pub fn new(lab: &Lab, version: Version) -> Self {
        let node = lab.host("node", &["192.168.126.10/24", "fd00::10/64"]);
        node.attach("eth1", "second", &["192.168.144.10/24"]);
        let client = lab.host("client", &["192.168.126.20/24", "fd00::20/64"]);
        client.attach("eth1", "second", &["192.168.144.20/24"]);
        let ca = Ca::new("etcd-ca");
        let etcd = Member::new(&node, FIRST, &ca, version);
        let serving = ca.issue(node.path("pki/nic2"), CertSpec::new("node", &[SECOND]));
        Self { node, client, ca, etcd, serving }
    }

    pub fn started(lab: &Lab) -> Self {
        let mut testbed = Self::new(lab, Version::V3_5);
        testbed.etcd.start_alone();
        testbed
    }

    /// A config whose `terminate` listener is on the second NIC and lets the API server's CN through.
    pub fn terminate_config(&self) -> String {
        format!(
            "version: 1
{}admin:
listeners:
  - name: second-nic
    listen: {TERMINATED}
    upstream: 127.0.0.1:2379
    terminate:
      certificates: [{{cert: pki/nic2.crt, key: pki/nic2.key}}]
      ca: pki/ca.crt
      clients:
        - {{cn: {API_SERVER}, cert: pki/client.crt, key: pki/client.key}}
",
            self.etcd.settings()
        )
    }

    pub fn terminate(&self) -> Sourcepin {
        Sourcepin::start(&self.node, &self.terminate_config())
    }

    /// `keys` go under `peers:`, in flow style.
    pub fn peers_config(&self, keys: &str) -> String {
        let listener = format!(
            "{{name: peers, listen: '[::]:2380', upstream: 127.0.0.1:12380, peers: {{{keys}}}}}"
        );
        format!("version: 1\n{}admin:\nlisteners: [{listener}]\n", self.etcd.settings())
    }

    pub fn tls(&self, identity: &Cert) -> TlsClient {
        TlsClient::new(&self.ca.cert, Some(identity))
    }

    /// Whether a request from the client's usual address gets etcd's answer.
    pub fn admits(&self, tls: &TlsClient, to: &str) -> bool {
        self.open(tls, to).is_ok()
    }

    /// Whether a request from `source` gets etcd's answer. The server must be certified for the first NIC.
    pub fn admits_from(&self, source: &str, tls: &TlsClient, to: &str) -> bool {
        let tcp = self.client.connect_from(source, to).unwrap();
        tls.handshake(tcp, FIRST).and_then(|mut stream| ask_version(&mut stream)).is_ok()
    }

    /// A connection that has carried one request, and stays open for more.
    pub fn open(&self, tls: &TlsClient, to: &str) -> io::Result<TlsStream> {
        let (server, _port) = to.split_once(':').unwrap();
        let mut stream = tls.handshake(self.client.connect(to).unwrap(), server)?;
        ask_version(&mut stream)?;
        Ok(stream)
    }
}

/// Moves etcd's peer listener to port 12380, and leaves its advertised URL alone.
pub fn move_peer_port(etcd: &mut Member) -> &mut Member {
    etcd.set("listen-peer-urls", "https://0.0.0.0:12380")
}

/// One HTTP/1.1 exchange that both of etcd's ports serve.
pub fn ask_version(stream: &mut TlsStream) -> io::Result<()> {
    stream.write_all(b"GET /version HTTP/1.1\r\nHost: etcd\r\n\r\n")?;
    let mut answer = Vec::new();
    while !answer.ends_with(b"}") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        answer.extend(byte);
    }
    let answer = String::from_utf8_lossy(&answer);
    assert!(answer.contains("etcdserver"), "{answer}");
    Ok(())
}
