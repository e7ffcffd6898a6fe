//! `tunnel` mode: HTTP CONNECT on loopback, with no privilege.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use serde_json::json;

use crate::loaded_cluster::{san_rejections, use_tunnel};
use crate::support::*;
use lab::{Cluster, Host, Run, Signal, Sourcepin, TlsClient, Version};
use lab::{Process, address, assert_fields, check};

const TUNNEL: &str = "outbound: {mode: tunnel}";

/// Sends a request line, and reads the response's head.
fn request(node: &Host, line: &str) -> (u16, BufReader<TcpStream>) {
    let mut stream = BufReader::new(node.connect("127.0.0.1:2390").unwrap());
    stream
        .get_mut()
        .write_all(format!("{line} HTTP/1.1\r\nHost: peer\r\n\r\n").as_bytes())
        .unwrap();
    let mut head = String::new();
    while stream.read_line(&mut head).unwrap() > "\r\n".len() {}
    (head.split(' ').nth(1).unwrap().parse().unwrap(), stream)
}

/// The source that a stand-in peer sees through the tunnel.
fn tunnelled(node: &Host, to: &str) -> (TcpStream, String) {
    let (status, mut stream) = request(node, &format!("CONNECT {to}"));
    assert_eq!(status, 200);
    let mut seen = String::new();
    stream.read_line(&mut seen).unwrap();
    (stream.into_inner(), seen.trim().to_owned())
}

#[test]
fn dials_are_pinned_in_both_families_with_no_privilege_and_no_route() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        let before = routing(&node);
        let sourcepin =
            Sourcepin::spawn_with(&node, unprivileged(&node), &dual_config(&node, TUNNEL));
        sourcepin.wait_ready();
        for family in FAMILIES {
            assert_eq!(source(&node, family.peer), family.vip);
            let (mut stream, seen) = tunnelled(&node, family.peer);
            assert_eq!(seen, family.pin);

            stream.write_all(b"hello").unwrap();
            let client = stream.local_addr().unwrap();
            drop(stream);
            let close = sourcepin.record_of("close", client);
            assert_fields(
                &close,
                json!({"path": "tunnel", "upstream": family.peer, "outcome": "closed", "bytes_up": 5}),
            );
            assert_eq!(address(&close, "source"), family.pin);
            assert_eq!(check(&close, "source_san")["verdict"], "pass");
            assert_fields(
                check(&close, "original_source_san"),
                json!({"verdict": "fail", "subject": family.vip}),
            );
        }
        assert_eq!(routing(&node), before);
    });
}

#[test]
fn the_sni_is_recorded() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        let sourcepin = Sourcepin::start(&node, &dual_config(&node, TUNNEL));
        let silent = lab.host("silent", &["192.168.9.151/16"]);
        let _listener = silent.listen("192.168.9.151:2380");
        let (status, mut stream) = request(&node, "CONNECT 192.168.9.151:2380");
        assert_eq!(status, 200);
        let hello = TlsClient::new(&node.path("peer.crt"), None).hello("peer.test");
        stream.get_mut().write_all(&hello).unwrap();
        let open = sourcepin.record_of("open", stream.get_ref().local_addr().unwrap());
        assert_fields(&open, json!({"tls": true, "sni": "peer.test"}));
    });
}

#[test]
fn what_is_not_allowed_gets_403_and_a_record() {
    lab::run(|lab| {
        let (node, peer) = holder_and_peer(lab);
        peer.ip("address add 192.168.9.200/16 dev eth0");
        let outbound = "outbound: {mode: tunnel, destinations: [192.168.9.144/28]}";
        let sourcepin = Sourcepin::start(&node, &dual_config(&node, outbound));
        for (line, why) in [
            ("CONNECT 192.168.9.152:2379", "not a peer port"),
            ("CONNECT 192.168.9.200:2380", "destinations"),
            ("GET http://192.168.9.152:2380/", "only CONNECT"),
        ] {
            let (status, mut stream) = request(&node, line);
            let mut body = String::new();
            stream.read_to_string(&mut body).unwrap();
            assert!(status == 403 && body.contains(why), "{line}: {status} {body}");
            let close = sourcepin.record_of("close", stream.get_ref().local_addr().unwrap());
            assert_fields(&close, json!({"outcome": "denied", "source": null}));
        }
        assert_eq!(tunnelled(&node, V4.peer).1, V4.pin);
    });
}

#[test]
fn with_the_pinned_address_gone_a_dial_fails_rather_than_go_unpinned() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        let sourcepin = Sourcepin::start(&node, &config(&node, &[V4.pin], TUNNEL));
        node.ip("address del 192.168.9.150/16 dev eth0");
        assert_eq!(source(&node, V4.peer), V4.vip);
        assert_eq!(request(&node, "CONNECT 192.168.9.152:2380").0, 502);
        sourcepin.record(json!({"outcome": "dial_failed"}));
        node.ip("address add 192.168.9.150/16 dev eth0");
        lab::eventually("dials work again", || {
            request(&node, "CONNECT 192.168.9.152:2380").0 == 200
        });
    });
}

#[test]
fn the_holder_of_the_vip_joins_through_the_tunnel() {
    for version in Version::BOTH {
        lab::run(|lab| {
            let mut cluster = Cluster::with_vip(lab, version);
            cluster.start_founders(1..);
            let joiner = cluster.join(0);
            use_tunnel(joiner);
            let config = format!("version: 1\n{}{TUNNEL}\nadmin:\n", joiner.settings());
            let sourcepin =
                Sourcepin::spawn_with(&joiner.host, unprivileged(&joiner.host), &config);
            sourcepin.wait_ready();
            joiner.start();
            joiner.wait_healthy();
            joiner.etcdctl("put k v").run();
            assert_eq!(cluster.members.iter().map(san_rejections).sum::<usize>(), 0);
            let open = sourcepin.record(json!({"event": "open", "upstream": V4.peer, "tls": true}));
            assert_eq!(check(&open, "original_source_san")["verdict"], "fail");
        });
    }
}

/// Stops one thread as a debugger would, and leaves the rest of its process running.
fn freeze_thread(pid: u32, name: &str) -> Process {
    let mut tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let is_named = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).unwrap().trim() == name
    };
    // PTRACE_SEIZE, PTRACE_INTERRUPT, then reap it with __WALL. The crate has no `unsafe`.
    let script = "($call, $tid) = map { $_ + 0 } @ARGV;
                  syscall($call, $_, $tid, 0, 0) == 0 or die $! for 0x4206, 0x4207;
                  1 while waitpid($tid, 0x40000000) > 0";
    let mut command = Command::new("perl");
    command.args(["-e", script, &nix::libc::SYS_ptrace.to_string()]);
    command.arg(tasks.find(is_named).unwrap().file_name()).background("the tracer")
}

#[test]
fn a_stalled_relay_is_aborted_so_that_its_streams_are_not_stranded() {
    lab::run(|lab| {
        let (node, _peer) = holder_and_peer(lab);
        let mut command = node.command("prlimit");
        command.args(["--core=0", lab::binary()]);
        let mut sourcepin = Sourcepin::spawn_with(&node, command, &dual_config(&node, TUNNEL));
        sourcepin.wait_ready();
        let (mut stream, _) = tunnelled(&node, V4.peer);

        let _tracer = freeze_thread(sourcepin.pid(), "relay");
        assert_eq!(sourcepin.wait_exit().signal(), Some(Signal::SIGABRT as i32));
        assert!(
            sourcepin.stderr().contains("the relay loop has stalled"),
            "{}",
            sourcepin.stderr()
        );
        let ended = stream.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
    });
}
