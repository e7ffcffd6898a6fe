//! `sourcepin explain` on a large log.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use lab::Run;

use crate::bench::Bench;
use crate::contender::Contender;
use crate::machine::peak_resident_mib;
use crate::results::{Row, Target};

/// The contenders take turns, since the target is far from the noise.
pub fn large_log(bench: &Bench) -> Vec<Row> {
    let (log, bytes) = (bench.lab.path("etcd.log"), bench.size(1_000_000_000, 5_000_000));
    let rejections = write_log(&log, bytes);
    let explain = |contender: &Contender| {
        let (start, mut peak) = (Instant::now(), 0.0);
        let mut command = Command::new(&bench.binaries[contender]);
        let process = command.args(["explain", "--json"]).arg(&log).background("explain");
        while let Some(so_far) = peak_resident_mib(process.pid()) {
            assert!(start.elapsed() < lab::PATIENCE, "explain is still running");
            peak = so_far;
            thread::sleep(Duration::from_millis(2));
        }
        let report: serde_json::Value = process.stdout().parse().unwrap();
        assert_eq!(report["findings"][0]["count"], rejections, "explain counts every rejection");
        [start.elapsed().as_secs_f64(), peak]
    };
    let rows = [
        Row::new("`explain` on 1 GB of logs: time", "s", Target::Limit(10.0)),
        Row::new("`explain` on 1 GB of logs: peak memory", "MiB", Target::Limit(50.0)),
    ];
    let rows = bench.rounds(1, &[], rows, |contenders| contenders.iter().map(explain).collect());
    fs::remove_file(&log).unwrap();
    rows
}

/// A member's log as the container runtime keeps it. One line in ten is a rejection, and their
/// number is returned.
fn write_log(path: &Path, bytes: usize) -> u64 {
    let mut file = BufWriter::new(File::create(path).unwrap());
    let (mut written, mut number) = (0, 0_u64);
    while written < bytes {
        let at = UNIX_EPOCH + Duration::from_millis(1_767_225_600_000 + number * 7);
        let (ts, rest) = (humantime::format_rfc3339_micros(at), log_fields(number));
        let line = format!("{ts} stderr F {{\"level\":\"warn\",\"ts\":\"{ts}\",{rest}}}\n");
        file.write_all(line.as_bytes()).unwrap();
        (written, number) = (written + line.len(), number + 1);
    }
    file.flush().unwrap();
    number.div_ceil(10)
}

fn log_fields(number: u64) -> String {
    let (port, noise) = (32_768 + number % 28_000, number * 2_654_435_761 % 100_000);
    match number % 10 {
        0 => format!(
            r#""caller":"embed/config_logging.go:160","msg":"rejected connection on peer endpoint","remote-addr":"192.168.9.153:{port}","server-name":"","ip-addresses":["192.168.9.150","127.0.0.1","::1"],"dns-names":["k8s-master1","localhost"],"error":"tls: \"192.168.9.153\" does not match any of DNSNames [\"k8s-master1\" \"localhost\"]""#
        ),
        2 | 4 | 6 | 8 => format!(
            r#""caller":"etcdserver/util.go:170","msg":"apply request took too long","took":"123.{noise}ms","expected-duration":"100ms","prefix":"read-only range ","request":"key:\"/registry/pods/default/web-{number}\" ","response":"range_response_count:1 size:{noise}""#
        ),
        _ => format!(
            r#""caller":"mvcc/kvstore_compaction.go:69","msg":"finished scheduled compaction","compact-revision":{number},"took":"12.{noise}ms""#
        ),
    }
}
