//! The VIP cluster with a sourcepin on each member, and a host for the clients.

use std::env;
use std::io;

use crate::gateway::Gateway;
use crate::usage::Usage;
use lab::{
    ADDRESSES, CertSpec, Cluster, Host, Lab, Member, PATIENCE, Sourcepin, TlsClient, VIP, Version,
    binary,
};

pub const PASSTHROUGH_PORT: u16 = 12379;
pub const TERMINATE_PORT: u16 = 22379;
/// The member whose peer dials take the tunnel. The others take the route.
const TUNNELLED: usize = 2;
/// The one member whose sourcepin is restarted, so that the others' memory tells of the whole run.
pub const RESTARTED: usize = 1;
pub const LONG_LIVED: [usize; 2] = [0, TUNNELLED];

pub struct Deployment {
    pub cluster: Cluster,
    pub sourcepins: Vec<Sourcepin>,
    pub clients: Host,
    pub vip_holder: usize,
}

impl Deployment {
    pub fn start(lab: &Lab) -> Self {
        let mut cluster = Cluster::with_vip(lab, Version::V3_5);
        cluster.set_founders(..);
        cluster.members[TUNNELLED].env("HTTPS_PROXY", "http://127.0.0.1:2390");
        let clients = lab.host("clients", &["192.168.9.10/16"]);
        let mut deployment = Self { cluster, sourcepins: Vec::new(), clients, vip_holder: 0 };
        for index in 0..3 {
            deployment.issue_front_certificate(index);
            deployment.sourcepins.push(deployment.spawn_sourcepin(index));
            deployment.sourcepins[index].wait_ready();
        }
        deployment.cluster.start();
        deployment
    }

    pub fn issue_front_certificate(&self, index: usize) {
        let spec = CertSpec::new("front", &[ADDRESSES[index], VIP]);
        self.cluster.ca.issue(self.cluster.members[index].host.path("pki/front"), spec);
    }

    pub fn spawn_sourcepin(&self, index: usize) -> Sourcepin {
        let host = &self.cluster.members[index].host;
        let binary = env::var_os("SOAK_SOURCEPIN").unwrap_or_else(|| binary().into());
        Sourcepin::spawn_with(host, host.command(binary), &self.config(index, 10_000))
    }

    pub fn config(&self, index: usize, max_connections: usize) -> String {
        let mode = if index == TUNNELLED { "tunnel" } else { "route" };
        format!(
            "version: 1
vips: [{VIP}]
{}outbound: {{mode: {mode}}}
admin:
timeouts: {{handshake: 5s, drain: 1s}}
listeners:
- name: passthrough
  listen: 0.0.0.0:{PASSTHROUGH_PORT}
  upstream: 127.0.0.1:2379
  allow_from: [192.168.0.0/16]
  max_connections: {max_connections}
- name: terminate
  listen: 0.0.0.0:{TERMINATE_PORT}
  upstream: 127.0.0.1:2379
  terminate:
    certificates: [{{cert: pki/front.crt, key: pki/front.key}}]
    ca: pki/ca.crt
    clients: [{{cn: kube-apiserver-etcd-client, cert: pki/client.crt, key: pki/client.key}}]
",
            self.cluster.members[index].settings()
        )
    }

    pub fn wait_healthy(&self) {
        self.sourcepins.iter().for_each(Sourcepin::wait_ready);
        self.cluster.members.iter().for_each(Member::wait_healthy);
    }

    pub fn usage(&self) -> [Usage; 3] {
        [0, 1, 2].map(|index| Usage::of(self.sourcepins[index].pid()))
    }

    pub fn tls(&self) -> TlsClient {
        TlsClient::new(&self.cluster.ca.cert, Some(&self.cluster.members[0].client))
    }

    /// Straight to a member, past sourcepin.
    pub fn gateway(&self, index: usize) -> io::Result<Gateway> {
        let tcp = self.cluster.members[index].host.connect("127.0.0.1:2379")?;
        Gateway::open(&self.tls(), tcp, "127.0.0.1", PATIENCE)
    }
}
