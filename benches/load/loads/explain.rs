//! `sourcepin explain` on a large log.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::figures;
use crate::catalog::Figures;
use crate::contender::Contender;
use crate::meter::{self, MEGABYTE};
use crate::rig::Rig;
use lab::Run;

/// What a log holds, since `explain` takes another path for each.
#[derive(Clone, Copy, Debug)]
enum Mix {
    /// One line in ten is a rejection.
    Typical,
    Rejections,
    FailedDials,
}

pub fn measure(rig: &Rig, _: Contender) -> Figures {
    let bytes = rig.sizes.log_bytes;
    let [typical, rejections, dials] =
        [(Mix::Typical, bytes), (Mix::Rejections, bytes / 10), (Mix::FailedDials, bytes / 10)]
            .map(|(mix, bytes)| explain(rig, mix, bytes));
    figures([typical.0, rejections.0, dials.0, typical.1.max(rejections.1).max(dials.1)])
}

/// Megabytes a second, and peak memory in MiB.
fn explain(rig: &Rig, mix: Mix, bytes: usize) -> (f64, f64) {
    let log = rig.lab.path(&format!("{mix:?}.log"));
    let faults = write_log(&log, mix, bytes);
    let start = Instant::now();
    let mut command = rig.host.command(&rig.sourcepin);
    let explain = command.args(["explain", "--json"]).arg(&log).background("explain");
    let (status, mut peak) = (format!("/proc/{}/status", explain.pid()), 0.0);
    while explain.is_running() {
        assert!(start.elapsed() < 6 * rig.sizes.patience, "explain is still running");
        peak = meter::kib(&status, "VmHWM").unwrap_or(peak);
        thread::sleep(Duration::from_millis(2));
    }
    let seconds = start.elapsed().as_secs_f64();
    fs::remove_file(log).unwrap();
    let report: serde_json::Value = explain.stdout().parse().unwrap();
    assert_eq!(report["findings"][0]["count"], faults, "explain counts every fault in {mix:?}");
    (bytes as f64 / MEGABYTE / seconds, peak / 1024.0)
}

/// A member's log as the container runtime keeps it. Returns how many lines tell of a fault.
fn write_log(path: &Path, mix: Mix, bytes: usize) -> u64 {
    let mut file = BufWriter::new(File::create(path).unwrap());
    let (mut written, mut number, mut faults) = (0, 0_u64, 0);
    while written < bytes {
        let at = std::time::UNIX_EPOCH + Duration::from_millis(1_767_225_600_000 + number * 7);
        let ts = humantime::format_rfc3339_micros(at);
        let fault = fault(mix, number);
        faults += u64::from(fault.is_some());
        let (level, rest) = fault.map_or_else(|| chatter(number), |rest| ("warn", rest));
        let line = format!("{ts} stderr F {{\"level\":\"{level}\",\"ts\":\"{ts}\",{rest}}}\n");
        file.write_all(line.as_bytes()).unwrap();
        (written, number) = (written + line.len(), number + 1);
    }
    file.flush().unwrap();
    faults
}

fn fault(mix: Mix, number: u64) -> Option<String> {
    let port = 32_768 + number % 28_000;
    match mix {
        Mix::Typical if !number.is_multiple_of(10) => None,
        Mix::Typical | Mix::Rejections => Some(format!(
            r#""caller":"embed/config_logging.go:160","msg":"rejected connection on peer endpoint","remote-addr":"192.168.9.153:{port}","server-name":"","ip-addresses":["192.168.9.150","127.0.0.1","::1"],"dns-names":["k8s-master1","localhost"],"error":"tls: \"192.168.9.153\" does not match any of DNSNames [\"k8s-master1\" \"localhost\"]""#
        )),
        Mix::FailedDials => Some(format!(
            r#""caller":"rafthttp/probing_status.go:68","msg":"prober detected unhealthy status","round-tripper-name":"ROUND_TRIPPER_RAFT_MESSAGE","remote-peer-id":"91a2b3c4d5e6f708","rtt":"1.{port}ms","error":"dial tcp 192.168.9.151:2380: connect: connection refused""#
        )),
    }
}

fn chatter(number: u64) -> (&'static str, String) {
    let noise = number * 2_654_435_761 % 100_000;
    if number.is_multiple_of(2) {
        let rest = format!(
            r#""caller":"etcdserver/util.go:170","msg":"apply request took too long","took":"123.{noise}ms","expected-duration":"100ms","prefix":"read-only range ","request":"key:\"/registry/pods/default/web-{number}\" ","response":"range_response_count:1 size:{noise}""#
        );
        return ("warn", rest);
    }
    let rest = format!(
        r#""caller":"mvcc/kvstore_compaction.go:69","msg":"finished scheduled compaction","compact-revision":{number},"took":"12.{noise}ms""#
    );
    ("info", rest)
}
