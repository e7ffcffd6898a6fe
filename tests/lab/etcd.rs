//! One etcd member, set up as kubeadm would.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fmt, fs};

use serde_json::json;

use super::sandbox::ROOT;
use super::{Ca, Cert, CertSpec, Host, Process, Run, eventually, tool};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    V3_4,
    /// Or the binary that `LAB_ETCD` names.
    V3_5,
}

impl Version {
    pub const BOTH: [Self; 2] = [Self::V3_4, Self::V3_5];

    pub fn etcd(self) -> PathBuf {
        match env::var_os("LAB_ETCD") {
            Some(other) if self == Self::V3_5 => other.into(),
            _ => tool(&format!("etcd-{self}")),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::V3_4 { "3.4" } else { "3.5" })
    }
}

/// Named after its host, whose directory holds `etcd.yaml` and `pki/{ca,peer,server,client}.{crt,key}`.
pub struct Member {
    pub host: Host,
    pub address: String,
    pub version: Version,
    pub ca: PathBuf,
    pub peer: Cert,
    pub server: Cert,
    /// The API server's certificate, with the CN `kube-apiserver-etcd-client`.
    pub client: Cert,
    flags: BTreeMap<String, String>,
    environment: BTreeMap<String, String>,
    process: Option<Process>,
    earlier_log: String,
}

impl Member {
    /// A member, not yet started, whose initial cluster is itself.
    pub fn new(host: &Host, address: &str, ca: &Ca, version: Version) -> Self {
        let issue = |stem: &str, spec| ca.issue(host.path("pki").join(stem), spec);
        let mut member = Self {
            host: host.clone(),
            address: address.to_owned(),
            version,
            ca: host.write("pki/ca.crt", fs::read(&ca.cert).unwrap()),
            peer: issue("peer", CertSpec::node(&host.name, address)),
            server: issue("server", CertSpec::node(&host.name, address)),
            client: issue("client", CertSpec::client("kube-apiserver-etcd-client")),
            flags: BTreeMap::new(),
            environment: BTreeMap::new(),
            process: None,
            earlier_log: String::new(),
        };
        let (dir, name, peer_url, client_url) =
            (host.path(""), &host.name, member.peer_url(), member.client_url());
        let dir = dir.display();
        let flags = format!(
            "name={name} data-dir={dir}data initial-cluster={name}={peer_url}
             advertise-client-urls={client_url} listen-client-urls=https://127.0.0.1:2379,{client_url}
             initial-advertise-peer-urls={peer_url} listen-peer-urls={peer_url}
             listen-metrics-urls=http://127.0.0.1:2381
             client-cert-auth=true trusted-ca-file={dir}pki/ca.crt
             cert-file={dir}pki/server.crt key-file={dir}pki/server.key
             peer-client-cert-auth=true peer-trusted-ca-file={dir}pki/ca.crt
             peer-cert-file={dir}pki/peer.crt peer-key-file={dir}pki/peer.key
             heartbeat-interval=100 election-timeout=2500 strict-reconfig-check=false"
        );
        let pairs = flags.split_whitespace().filter_map(|flag| flag.split_once('='));
        member.flags.extend(pairs.map(|(flag, value)| (flag.to_owned(), value.to_owned())));
        member.write_manifest();
        member
    }

    /// Starts a cluster of one and waits for it. With no peers to hear from, it can elect itself at once.
    pub fn start_alone(&mut self) {
        self.set("heartbeat-interval", "20").set("election-timeout", "100").start();
        self.wait_healthy();
    }

    /// Sets a flag, named without its dashes, for the next start.
    pub fn set(&mut self, flag: &str, value: impl AsRef<OsStr>) -> &mut Self {
        self.flags.insert(flag.to_owned(), value.as_ref().to_str().unwrap().to_owned());
        self.write_manifest()
    }

    pub fn unset(&mut self, flag: &str) -> &mut Self {
        self.flags.remove(flag);
        self.write_manifest()
    }

    /// Turns TLS off between peers. Every member of the cluster needs the same.
    pub fn use_http_for_peers(&mut self) -> &mut Self {
        self.flags.retain(|flag, _| !flag.starts_with("peer-"));
        let is_for_peers = |flag: &String| flag.ends_with("peer-urls") || flag == "initial-cluster";
        for (_, urls) in self.flags.iter_mut().filter(|(flag, _)| is_for_peers(flag)) {
            *urls = urls.replace("https://", "http://");
        }
        self.write_manifest()
    }

    pub fn env(&mut self, name: &str, value: &str) -> &mut Self {
        self.environment.insert(name.to_owned(), value.to_owned());
        self.write_manifest()
    }

    /// The pod manifest, which always has the current flags.
    pub fn manifest(&self) -> PathBuf {
        self.host.path("etcd.yaml")
    }

    /// The `etcd:` line of a sourcepin config.
    pub fn settings(&self) -> String {
        format!("etcd: {{settings: {}}}\n", self.manifest().display())
    }

    fn write_manifest(&mut self) -> &mut Self {
        let command: Vec<_> = ["etcd".to_owned()].into_iter().chain(self.arguments()).collect();
        let env: Vec<_> = self
            .environment
            .iter()
            .map(|(name, value)| json!({"name": name, "value": value}))
            .collect();
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "etcd", "namespace": "kube-system", "labels": {"component": "etcd"}},
            "spec": {
                "hostNetwork": true,
                "containers": [{
                    "name": "etcd", "image": format!("etcd:{}", self.version), "command": command, "env": env,
                    "volumeMounts": [{"name": "lab", "mountPath": ROOT}],
                }],
                "volumes": [{"name": "lab", "hostPath": {"path": ROOT, "type": "DirectoryOrCreate"}}],
            },
        });
        fs::rename(
            self.host.write("etcd.new", serde_yaml::to_string(&pod).unwrap()),
            self.manifest(),
        )
        .unwrap();
        self
    }

    fn arguments(&self) -> impl Iterator<Item = String> {
        self.flags.iter().map(|(flag, value)| format!("--{flag}={value}"))
    }

    /// Starts or restarts etcd, without waiting.
    pub fn start(&mut self) {
        self.stop();
        let mut command = self.host.command(self.version.etcd());
        command.args(self.arguments()).env("TZ", "UTC").envs(&self.environment);
        self.process =
            Some(command.background(&format!("etcd {} on {}", self.version, self.host.name)));
    }

    /// Kills etcd, and keeps its data and its log.
    pub fn stop(&mut self) {
        self.earlier_log = self.log();
        self.process = None;
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("etcd was started")
    }

    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(Process::is_running)
    }

    fn is_healthy(&self) -> bool {
        self.host.get("127.0.0.1:2381", "/health").is_ok_and(|response| response.status == 200)
    }

    /// `/health` can pass sooner. Until then a listener may be reading its certificate and key, and
    /// etcd exits if it meets them half replaced.
    fn serves_every_client_url(&self) -> bool {
        let is_notice = |line: &&str| {
            ["serving client traffic", "client requests on"].iter().any(|it| line.contains(it))
        };
        let serving = self.process().stderr().lines().filter(is_notice).count();
        serving >= self.flags["listen-client-urls"].split(',').count()
    }

    /// `/health` can pass some seconds sooner. Until then a member that tries to join exits.
    fn has_cluster_version(&self) -> bool {
        self.metric("etcd_cluster_version").is_some()
    }

    #[track_caller]
    pub fn wait_healthy(&self) {
        eventually(&format!("etcd on {} is healthy", self.host.name), || {
            self.process().assert_running();
            self.is_healthy() && self.serves_every_client_url() && self.has_cluster_version()
        });
    }

    /// One series of etcd's own metrics, such as `etcd_server_is_leader`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.host.get("127.0.0.1:2381", "/metrics").ok()?.metric(series)
    }

    /// Everything logged, over all starts.
    pub fn log(&self) -> String {
        self.earlier_log.clone() + &self.process.as_ref().map(Process::stderr).unwrap_or_default()
    }

    /// The `rejected connection` lines of the log, from both the peer and the client port.
    pub fn rejections(&self) -> Vec<String> {
        self.log()
            .lines()
            .filter(|line| line.contains("rejected connection"))
            .map(str::to_owned)
            .collect()
    }

    /// The port of the first URL in `--listen-client-urls`.
    pub fn listen_client_port(&self) -> u16 {
        let first = self.flags["listen-client-urls"].split(',').next().unwrap();
        first.rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn peer_url(&self) -> String {
        self.url(2380)
    }

    pub fn client_url(&self) -> String {
        self.url(2379)
    }

    fn url(&self, port: u16) -> String {
        format!("https://{}", SocketAddr::new(self.address.parse().unwrap(), port))
    }

    /// etcdctl on the member's own host, over loopback. `arguments` are split at spaces.
    pub fn etcdctl(&self, arguments: &str) -> Command {
        self.etcdctl_from(&self.host, "https://127.0.0.1:2379", arguments)
    }

    pub fn etcdctl_from(&self, host: &Host, endpoint: &str, arguments: &str) -> Command {
        self.etcdctl_as(&self.client, host, endpoint, arguments)
    }

    /// Its time-outs are long. A flag in `arguments` overrides one that is set here.
    pub fn etcdctl_as(
        &self,
        client: &Cert,
        host: &Host,
        endpoint: &str,
        arguments: &str,
    ) -> Command {
        let mut command = host.tool(&format!("etcdctl-{}", self.version));
        command.args(["--endpoints", endpoint, "--dial-timeout=20s", "--command-timeout=20s"]);
        command
            .arg("--cacert")
            .arg(&self.ca)
            .arg("--cert")
            .arg(&client.cert)
            .arg("--key")
            .arg(&client.key);
        command.args(arguments.split_whitespace());
        command
    }
}
