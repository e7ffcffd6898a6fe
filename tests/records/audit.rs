//! `sourcepin audit`, on written records and on a real process's.

use std::io::Write;
use std::process::{Command, Stdio};

use lab::{Finished, Run, Signal, Sourcepin, assert_fields, binary, eventually};
use serde_json::{Value, json};

use crate::support::*;

/// The lines of one process, numbered as it would number them.
struct Log {
    run: &'static str,
    node: &'static str,
    covers: Value,
    lines: Vec<String>,
}

fn at(minute: u32) -> String {
    format!("2026-01-02T{:02}:{:02}:00.000Z", minute / 60, minute % 60)
}

impl Log {
    fn start(run: &'static str, node: &'static str, minute: u32) -> Self {
        let covers = json!({"inbound": true, "outbound": true, "complete": true});
        Self { run, node, covers, lines: Vec::new() }.mark(minute, "start", json!({}))
    }

    fn line(mut self, minute: u32, event: &str, fields: [Value; 2]) -> Self {
        let mut line = json!({
            "v": 1, "ts": at(minute), "event": event, "run": self.run,
            "seq": self.lines.len() + 1, "id": 0, "checks": [],
        });
        for fields in fields {
            line.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        }
        self.lines.push(line.to_string());
        self
    }

    fn mark(self, minute: u32, event: &str, more: Value) -> Self {
        let usual = json!({"node": self.node, "covers": self.covers, "vips": ["192.168.9.153"]});
        self.line(minute, event, [usual, more])
    }

    fn set(mut self, minute: u32, key: &str, value: bool) -> Self {
        self.covers[key] = json!(value);
        self.mark(minute, "coverage", json!({}))
    }

    fn open(self, minute: u32, id: u64, fields: Value) -> Self {
        self.line(minute, "open", [fields, json!({"id": id})])
    }

    fn close(self, minute: u32, id: u64, fields: Value) -> Self {
        self.line(minute, "close", [json!({"id": id, "outcome": "ended"}), fields])
    }

    fn stop(self, minute: u32) -> String {
        self.mark(minute, "stop", json!({})).text()
    }

    fn text(self) -> String {
        self.lines.join("\n") + "\n"
    }
}

fn pinned_dial() -> Value {
    json!({
        "path": "route", "client": "192.168.9.150:4000", "source": "192.168.9.150:4000",
        "destination": "192.168.9.152:2380", "from_vip": false, "sni": "etcd-2.test",
        "checks": [
            {"name": "source_san", "verdict": "pass"},
            {"name": "original_source_san", "verdict": "fail"},
        ],
    })
}

fn from_vip(path: &str) -> Value {
    json!({
        "path": path, "listener": (path != "inbound").then_some("client"), "from_vip": true,
        "client": "192.168.9.153:5000", "destination": "192.168.9.150:2379",
    })
}

fn clean_log() -> String {
    let log = Log::start("a", "master1", 0).open(1, 1, pinned_dial()).open(2, 2, pinned_dial());
    log.close(3, 3, from_vip("passthrough")).close(4, 1, pinned_dial()).stop(10)
}

fn audit<T: AsRef<[u8]>>(files: &[T], arguments: &str) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(binary());
    command.current_dir(&folder).arg("audit").args(arguments.split_whitespace());
    for (index, contents) in files.iter().enumerate() {
        lab::write(folder.path().join(index.to_string()), contents);
        command.arg(index.to_string());
    }
    command.finish()
}

#[track_caller]
fn report<T: AsRef<[u8]>>(files: &[T], arguments: &str) -> Value {
    let finished = audit(files, &format!("--json {arguments}"));
    let report: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    assert_eq!(finished.code, Some(if report["passed"] == true { 0 } else { 1 }));
    report
}

/// Each as `NODE REASON FROM TO`, with times of day.
fn gaps(report: &Value) -> Vec<String> {
    let describe = |gap: &Value| {
        let [node, reason, from, to] =
            ["node", "reason", "from", "to"].map(|field| gap[field].as_str().unwrap_or("-"));
        format!("{node} {reason} {} {}", &from[11..19], &to[11..19])
    };
    report["gaps"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn a_clean_log_passes() {
    let finished = audit(&[clean_log()], "");
    assert_eq!(finished.code, Some(0));
    insta::assert_snapshot!(finished.stdout);
    insta::assert_snapshot!(audit(&[clean_log()], "--json").stdout);
}

#[test]
fn each_kind_of_gap_is_named_and_none_is_never_said() {
    let first = Log::start("a", "master1", 0)
        .set(5, "inbound", false)
        .set(7, "inbound", true)
        .mark(10, "lost", json!({"lost": 3, "lost_since": at(9)}))
        .set(12, "complete", false)
        .set(13, "complete", true)
        .mark(15, "alive", json!({}))
        .text();
    let mut second = Log::start("b", "master1", 20).close(22, 1, pinned_dial());
    second = second.close(23, 2, pinned_dial()).close(24, 3, pinned_dial());
    second.lines[2].truncate(300);
    let finished = audit(&[second.stop(30), first], &format!("--until {}", at(31)));
    assert_eq!(finished.code, Some(1));
    assert!(!finished.stdout.contains("none"));
    insta::assert_snapshot!(finished.stdout);
}

#[test]
fn a_direct_connection_from_a_vip_or_a_failed_check_fails_the_audit() {
    let mut failed = from_vip("passthrough");
    failed["checks"] = json!([{"name": "server_san", "verdict": "fail"}]);
    failed["sni"] = json!("\u{1b}[2J");
    let log = Log::start("a", "master1", 0).close(10, 1, from_vip("inbound")).close(20, 2, failed);
    let log = [log.open(30, 3, from_vip("inbound")).stop(40)];
    insta::assert_snapshot!(audit(&log, "").stdout);

    for (since, until, direct, failed) in
        [(0, 9, 0, 0), (9, 11, 1, 0), (11, 21, 0, 1), (35, 36, 1, 0)]
    {
        let report = report(&log, &format!("--since {} --until {}", at(since), at(until)));
        assert_fields(
            &report["totals"],
            json!({"from_vip_direct": direct, "failed_a_check": failed}),
        );
        assert_fields(&report, json!({"covered": true, "passed": direct + failed == 0}));
    }
}

#[test]
fn a_log_that_begins_late_still_shows_what_was_open() {
    let log = Log::start("a", "master1", 0).open(1, 1, from_vip("inbound"));
    let mut log = log.close(2, 2, pinned_dial()).mark(3, "alive", json!({"open_from_vip": 1}));
    log.lines.drain(..2);
    let report = report(&[log.text()], "");
    assert_fields(&report, json!({"covered": true, "passed": false}));
    assert_eq!(report["totals"]["from_vip_unlisted"], 1);
}

#[test]
fn what_the_records_cannot_show_is_not_covered() {
    let other_node = Log::start("b", "master2", 0).stop(6);
    assert_eq!(
        gaps(&report(&[clean_log(), other_node], "")),
        ["master2 not_running 00:06:00 00:10:00"]
    );
    for (bounds, gap) in [
        ("--since 2026-01-01T23:00:00Z", "master1 not_running 23:00:00 00:00:00"),
        ("--since 2026-01-03 --until 2026-01-04", "master1 not_running 00:00:00 00:00:00"),
        ("--until 2026-01-01T12:00", "master1 not_running 12:00:00 12:00:00"),
    ] {
        assert_eq!(gaps(&report(&[clean_log()], bounds)), [gap], "{bounds}");
    }
    assert_fields(&report(&[clean_log()], "--since 2026-01-03"), json!({"covered": false}));
    assert_fields(&report(&["no records\n"], ""), json!({"period": null, "passed": false}));

    let first_release = r#"{"v":1,"ts":"2026-01-02T03:04:05.678Z","event":"open","run":"5f1c9a","id":17,"path":"passthrough","listener":"client","client":"192.168.9.153:44770","from_vip":true,"destination":"192.168.9.153:2379","source":"192.168.9.150:39112","upstream":"127.0.0.1:2379","tls":true,"sni":null,"alpn":["h2"],"client_cert":null,"checks":[]}"#;
    let old = report(&[first_release], "");
    assert_eq!(gaps(&old), ["- unmarked 03:04:05 03:04:05"]);
    assert_eq!(old["from_vip"][0]["client"], "192.168.9.153:44770");

    let no_vips = audit(&[clean_log().replace("[\"192.168.9.153\"]", "[]")], "").stdout;
    assert!(no_vips.contains("not known, since sourcepin knew of no VIP"), "{no_vips}");
    assert!(no_vips.contains("\nPASS, but with no VIP known"), "{no_vips}");
    let undecided = audit(&[clean_log().replace("\"pass\"", "\"unknown\"")], "").stdout;
    assert!(undecided.contains("whose check has the verdict `unknown`: "), "{undecided}");
}

#[test]
fn every_way_of_keeping_the_log_gives_the_same_report() {
    let log = clean_log();
    let expected = report(&[&log], "");
    let forged = Log::start("z", "master1", 99).text();
    let stamp = "2026-01-02T00:00:00.123456789Z";
    let each =
        |wrap: &dyn Fn(&str) -> String| log.lines().map(wrap).collect::<String>().into_bytes();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(log.as_bytes()).unwrap();
    let (older, newer) = log.split_at(log.match_indices('\n').nth(2).unwrap().0 + 1);
    let forms: [(&str, Vec<Vec<u8>>); 15] = [
        (
            "kubelet",
            vec![each(&|line| format!("{stamp} stdout F {line}\n{stamp} stderr F {forged}"))],
        ),
        (
            "kubelet, split",
            vec![each(&|line| {
                let (start, end) = line.split_at(50);
                format!(
                    "{stamp} stdout P {start}\n{stamp} stderr F a log line\n{stamp} stdout F {end}\n"
                )
            })],
        ),
        (
            "docker",
            vec![each(&|line| format!("{}\n", json!({"log": format!("{line}\n"), "time": stamp})))],
        ),
        (
            "journalctl",
            vec![each(&|line| format!("Jan 02 00:00:00 master1 sourcepin[7]: {line}\n"))],
        ),
        (
            "journalctl -o json",
            vec![each(&|line| format!("{}\n", json!({"MESSAGE": line, "_PID": "7"})))],
        ),
        ("among log lines", vec![each(&|line| format!("{stamp}  WARN no name {forged}{line}\n"))]),
        ("CRLF and a BOM", vec![format!("\u{feff}{}", log.replace('\n', "\r\n")).into_bytes()]),
        (
            "UTF-16",
            vec![format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect()],
        ),
        ("a JSON array", vec![format!("[{}]", log.trim_end().replace('\n', ", ")).into()]),
        (
            "an array of journal entries",
            vec![Value::from_iter(log.lines().map(|it| json!({"MESSAGE": it}))).to_string().into()],
        ),
        ("CR alone", vec![log.replace('\n', "\r").into()]),
        ("joined with no newline", vec![format!("{}{newer}", older.trim_end()).into()]),
        ("gzip", vec![gzip.finish().unwrap()]),
        ("rotated, newest first", vec![newer.into(), older.into()]),
        ("overlapping", vec![older.into(), log.clone().into(), newer.into()]),
    ];
    for (name, files) in forms {
        assert_eq!(report(&files, ""), expected, "{name}");
    }
}

#[test]
fn a_line_with_an_altered_word_leaves_its_time_uncovered() {
    let mut rejected = from_vip("inbound");
    rejected["checks"] = json!([{"name": "source_san", "verdict": "fail"}]);
    let log = Log::start("a", "master1", 0).close(1, 1, rejected).stop(2);
    for (word, altered) in
        [(":\"close\"", ":\"Close\""), (":\"inbound\"", ":\"inbound \""), (":\"fail\"", ":\"\"")]
    {
        let report = report(&[log.replace(word, altered)], "");
        assert_eq!(gaps(&report), ["master1 records_lost 00:00:00 00:02:00"], "{altered}");
        assert_eq!(report["damaged_lines"], 1);
    }
}

#[test]
fn a_question_about_the_present_is_told_that_the_records_end_earlier() {
    let log = Log::start("a", "master1", 0).stop(10).replace("2026-", "2020-");
    let warning = "the time since then is not audited";
    assert!(audit(&[&log], "--since 2020-01-02").stderr.contains(warning));
    for bounds in ["", "--since 2020-01-02 --until 2020-01-02T00:05"] {
        assert_eq!(audit(&[&log], bounds).stderr, "", "{bounds}");
    }
    assert_fields(&report(&[&log], "--until now"), json!({"covered": false}));
}

#[test]
fn bad_arguments_are_refused_with_the_cause() {
    for (arguments, cause) in [
        ("absent.log", "cannot read absent.log: No such file"),
        (".", "cannot read .: Is a directory"),
        ("--since 01/02/2026 x", "expected a time such as"),
        ("--since 2026-02-01 --until 2026-01-01 x", "is after --until"),
    ] {
        let finished = audit::<&str>(&[], arguments);
        assert_eq!((finished.code, &*finished.stdout), (Some(2), ""), "{arguments}");
        assert!(finished.stderr.contains(cause), "{finished:?}");
    }
}

#[test]
fn memory_does_not_grow_with_the_input() {
    let mut command = Command::new(binary());
    command.args(["audit", "-"]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut process = command.spawn().unwrap();
    let (mut input, pid) = (process.stdin.take().unwrap(), process.id());
    // Each line has a source of its own, is from a VIP, and follows a missing line.
    let mut heap_after = |lines: std::ops::Range<u32>| {
        for n in lines {
            let (seq, source) = (2 * n, std::net::Ipv4Addr::from(n));
            let line = format!(
                "{{\"v\":1,\"ts\":\"{}\",\"event\":\"close\",\"run\":\"{}\",\"seq\":{seq},\"id\":{n},\
                 \"path\":\"inbound\",\"client\":\"{source}:1\",\"from_vip\":true,\"checks\":[]}}\n",
                at(n % 1440),
                n / 5000,
            );
            input.write_all(line.as_bytes()).unwrap();
        }
        status_kib(pid, "RssAnon")
    };
    let (early, late) = (heap_after(0..5000), heap_after(5000..25_000));
    assert!(late < early + 512, "from {early} to {late} KiB");
    drop(input);
    assert_eq!(process.wait().unwrap().code(), Some(1));
}

#[test]
fn with_no_file_it_reads_this_nodes_own_records() {
    lab::run(|lab| {
        Command::new("mount").args(["-t", "tmpfs", "lab", "/var/log"]).run();
        let (node, peer) = node_and_peer(lab);
        serve(&node, "192.168.9.150:2379");
        let own =
            || -> Value { serde_json::from_str(&command(&node, "audit --json").stdout).unwrap() };
        assert_fields(&own(), json!({"period": null, "passed": false}));

        let config = config(&node, "", "inbound:");
        let killed = Sourcepin::start(&node, &config);
        let member = peer.connect_from(PEER, "192.168.9.150:2379").unwrap();
        killed.record_of("open", member.local_addr().unwrap());
        let from_the_admin_port = own();
        assert_eq!(from_the_admin_port["passed"], true);
        assert_eq!(from_the_admin_port["connections"][0]["source"], PEER);
        killed.signal(Signal::SIGKILL);

        let mut restarted = Sourcepin::start(&node, &config);
        eventually("it has started", || !restarted.marks().is_empty());
        let open_at_the_stop = greet(&peer, "192.168.9.150:2379");
        let client = open_at_the_stop.local_addr().unwrap();
        stop(&mut restarted);
        for (index, sourcepin) in [&killed, &restarted].into_iter().enumerate() {
            let line = |line: &str| format!("2026-01-02T03:04:05.678Z stdout F {line}\n");
            lab::write(
                format!("/var/log/pods/kube-system_sourcepin-node_1234/sourcepin/{index}.log"),
                sourcepin.stdout().lines().map(line).collect::<String>(),
            );
        }
        let report = own();
        assert_fields(&report["from_vip"][0], json!({"client": client, "direct": true}));
        let [gap] = &report["gaps"].as_array().unwrap()[..] else { panic!("{report}") };
        assert_fields(gap, json!({"reason": "not_running", "to": restarted.marks()[0]["ts"]}));
    });
}

#[test]
fn with_no_file_the_running_process_accounts_for_the_time_up_to_now() {
    lab::run(|lab| {
        Command::new("mount").args(["-t", "tmpfs", "lab", "/var/log"]).run();
        let (node, peer) = node_and_peer(lab);
        serve(&node, "192.168.9.150:2379");
        let sourcepin = Sourcepin::start(&node, &config(&node, "", "inbound:"));
        let member = peer.connect_from(PEER, "192.168.9.150:2379").unwrap();
        sourcepin.record_of("open", member.local_addr().unwrap());
        let log = "/var/log/pods/kube-system_sourcepin-node_1234/sourcepin/0.log";
        lab::write(log, sourcepin.stdout());
        let up_to_now = |file: &str| -> Value {
            let audit = command(&node, &format!("audit --json --until now {file}"));
            serde_json::from_str(&audit.stdout).unwrap()
        };
        assert_eq!(up_to_now(log)["covered"], false, "the log alone ends too early");
        let clean = up_to_now("");
        assert_eq!((&clean["passed"], &clean["totals"]["connections"]), (&json!(true), &json!(1)));

        // It stays open, and is not given the time to show in a periodic read of the socket table.
        let just_opened = greet(&peer, "192.168.9.150:2379");
        let report: Value = serde_json::from_str(&command(&node, "audit --json").stdout).unwrap();
        assert_eq!(report["from_vip"][0]["client"], json!(just_opened.local_addr().unwrap()));
        assert_fields(&report, json!({"covered": true, "passed": false}));
    });
}
