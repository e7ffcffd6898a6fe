//! Each relay's configuration, and starting it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::contender::Contender;
use crate::rig::{CLIENT_NAME, Rig};
use lab::{Cert, Host, Process, Run, tool};

pub const PORT: u16 = 12379;
/// The peers size their tables by this, so it is only a little over what the loads need.
const MAX_CONNECTIONS: usize = 5200;

/// A relay's job: to listen on [`PORT`] of `address`, and to dial `upstream` from `address`.
pub struct Job<'a> {
    pub host: &'a Host,
    pub address: &'a str,
    pub upstream: &'a str,
    pub work: Work,
    /// The core to keep it on.
    pub core: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Passthrough,
    /// Passthrough, with each connection's SNI read and logged.
    Recorded,
    /// Mutual TLS on both sides.
    Terminate,
}

impl Job<'_> {
    /// Every relay runs as one process, so that process's clock and memory are all of its cost.
    pub fn start(&self, rig: &Rig, contender: Contender) -> Process {
        let mut command = match contender {
            Contender::Sourcepin => self.sourcepin(rig),
            Contender::Haproxy2 => self.haproxy(rig, "haproxy", false),
            Contender::Haproxy2Splice => self.haproxy(rig, "haproxy", true),
            Contender::Haproxy3 => self.haproxy(rig, "haproxy-3.0", false),
            Contender::Haproxy3Splice => self.haproxy(rig, "haproxy-3.0", true),
            Contender::Nginx => self.nginx(),
            Contender::Gateway => self.gateway(),
            other => panic!("{other:?} is no relay"),
        };
        let process = command.background(contender.label());
        lab::within(rig.sizes.patience, "the relay listens", || {
            process.assert_running();
            let sockets = self.host.tool("ss").args(["-Hltn", &format!("sport = :{PORT}")]).run();
            (!sockets.is_empty()).then_some(())
        });
        process
    }

    fn sourcepin(&self, rig: &Rig) -> Command {
        let Self { address, upstream, .. } = self;
        let records = if self.work == Work::Recorded { "stdout" } else { "none" };
        let mut config = format!(
            "version: 1\nsource: {address}\nrecords: {{to: {records}}}\n\
             etcd: {{server_cert: {}}}\n\
             listeners:\n- name: bench\n  listen: {address}:{PORT}\n  upstream: {upstream}\n  \
             allow_from: [10.0.0.0/24, 192.168.0.0/16]\n",
            rig.server.cert.display()
        );
        if self.work == Work::Terminate {
            config += &format!(
                "  terminate: {{certificates: [{{{}}}], ca: {}, clients: [{{cn: {CLIENT_NAME}, {}}}]}}\n",
                rig.server.yaml(),
                rig.ca.display(),
                rig.client.yaml()
            );
        }
        let mut command = self.command(rig.sourcepin.clone());
        command.args(["run", "--config"]).arg(self.host.write("relay.yaml", config));
        command
    }

    fn haproxy(&self, rig: &Rig, program: &str, splice: bool) -> Command {
        let Self { address, upstream, .. } = self;
        let (mut options, mut bind, mut server) = Default::default();
        match self.work {
            Work::Passthrough if splice => {
                options = "option splice-request\n option splice-response";
            }
            Work::Passthrough => {}
            Work::Recorded => {
                options = "log stdout format raw daemon
                    log-format \"%t %ci:%cp %fi:%fp %bi:%bp %si:%sp %[var(sess.sni)] %ts %U %B %Tt\"
                    tcp-request inspect-delay 10s
                    tcp-request content set-var(sess.sni) req.ssl_sni
                    tcp-request content accept if { req.ssl_hello_type 1 }";
            }
            Work::Terminate => {
                let tls = |name: &str, cert: &Cert| {
                    let pem = [&cert.cert, &cert.key].map(|path| fs::read(path).unwrap()).concat();
                    let (pem, ca) = (self.host.write(name, pem), rig.ca.display());
                    format!("ssl crt {} ca-file {ca} verify required alpn h2", pem.display())
                };
                // Nobody resumes a session here, so tickets would be wasted work.
                bind = tls("server.pem", &rig.server) + " no-tls-tickets";
                server = tls("client.pem", &rig.client) + " no-ssl-reuse";
            }
        }
        let config = format!(
            "global
                nbthread 1
                maxconn {MAX_CONNECTIONS}
                tune.bufsize 65536
                tune.pipesize 1048576
                tune.ssl.cachesize 0
            listen bench
                mode tcp
                timeout connect 20s
                timeout client 1h
                timeout server 1h
                option tcp-smart-accept
                option tcp-smart-connect
                {options}
                bind {address}:{PORT} {bind}
                server etcd {upstream} source {address} {server}\n"
        );
        let mut command = self.command(tool(program));
        command.args(["-db", "-f"]).arg(self.host.write("haproxy.cfg", config));
        command
    }

    fn nginx(&self) -> Command {
        let Self { address, upstream, .. } = self;
        let module = "../pkg/nginx/usr/lib/nginx/modules/ngx_stream_module.so";
        let config = format!(
            "load_module {};
            daemon off;
            master_process off;
            pid nginx.pid;
            events {{ worker_connections {}; }}
            stream {{
                server {{
                    listen {address}:{PORT} backlog=4096;
                    proxy_pass {upstream};
                    proxy_bind {address};
                    proxy_buffer_size 64k;
                }}
            }}\n",
            tool("nginx").with_file_name(module).display(),
            2 * MAX_CONNECTIONS
        );
        let mut command = self.command(tool("nginx"));
        command.args(["-e", "stderr", "-p"]).arg(self.host.path(""));
        command.arg("-c").arg(self.host.write("nginx.conf", config));
        command
    }

    /// It has no way to bind a source.
    fn gateway(&self) -> Command {
        let mut command = self.command(tool("etcd-3.5"));
        command.args(["gateway", "start", "--endpoints", self.upstream, "--listen-addr"]);
        command.arg(format!("{}:{PORT}", self.address));
        command
    }

    fn command(&self, program: PathBuf) -> Command {
        let Some(core) = self.core else { return self.host.command(program) };
        let mut command = self.host.command("taskset");
        command.args(["--cpu-list", &core.to_string()]).arg(program);
        command
    }
}
