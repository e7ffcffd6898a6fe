//! Facts files, and the whole reports for the inputs in `reports/`.

use std::fs;
use std::path::{Path, PathBuf};

use lab::{Run, binary};

use crate::support::*;

fn inputs_in(folder: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = files.filter(|it| it.extension().unwrap() != "snap").collect();
    files.sort();
    files
}

fn reports() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/doctor/reports")
}

fn holders_facts() -> String {
    fs::read_to_string(reports().join("vip-holder/k8s-master3.json")).unwrap()
}

fn explain_files(files: &[PathBuf], columns: &str) -> String {
    let mut explain = std::process::Command::new(binary());
    explain.arg("explain").args(files).env("COLUMNS", columns).finish().stdout
}

/// To add a case, make a folder of facts files or text, and run this with `INSTA_UPDATE=always`.
#[test]
fn each_folder_of_inputs_has_its_report() {
    for folder in fs::read_dir(reports()).unwrap().map(|entry| entry.unwrap().path()) {
        let report = explain_files(&inputs_in(&folder), "100");
        insta::with_settings!({snapshot_path => folder, prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!("report", report);
        });
    }
}

#[test]
fn prose_wraps_to_the_terminal_and_commands_stay_whole() {
    let files = inputs_in(&reports().join("failing-join"));
    let names: Vec<&str> = files.iter().map(|file| file.to_str().unwrap()).collect();
    let report = Report::of(run_explain(&[&names[..], &["--json"]].concat(), b""));
    let fixes = report.findings.iter().flat_map(|finding| &finding.fix);
    let commands: Vec<&String> = fixes.filter(|line| !line.starts_with('#')).collect();
    let text = explain_files(&files, "72");
    assert!(
        !commands.is_empty() && commands.iter().all(|it| text.contains(&format!("    {it}\n")))
    );
    for line in text.lines().filter(|line| line.chars().count() > 72) {
        assert!(commands.iter().any(|command| line.trim() == *command), "{line}");
    }
}

#[test]
fn the_tables_of_five_members_with_long_names_fit_100_columns() {
    let facts = |number: usize| {
        let mut facts: serde_json::Value = serde_json::from_str(&holders_facts()).unwrap();
        let url = format!("https://[fd00:1111:2222:3333:4444:5555:6666:777{number}]:2380");
        let name = format!("ip-10-120-130-14{number}.ap-southeast-1.compute.internal.example.com");
        facts["node"]["etcd"] = serde_json::json!({"name": name, "advertise_peer_urls": [url]});
        facts["node"]["members"] = serde_json::json!([]);
        facts.to_string()
    };
    let text = run_explain(&[], (1..=5).map(facts).collect::<String>().as_bytes()).stdout;
    let rows: Vec<&str> = text
        .lines()
        .filter(|line| line.starts_with(char::is_numeric) && line.contains("  ip-"))
        .collect();
    assert!(rows.len() >= 10 && rows.iter().all(|row| row.chars().count() <= 100), "{text}");
}

#[test]
fn a_facts_file_reads_the_same_however_it_was_saved_or_sent() {
    let facts = holders_facts();
    let expected = explain(&facts);
    expected.get("wrong-source").on("k8s-master3");
    let utf16 = format!("\u{feff}{facts}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let value: serde_json::Value = serde_json::from_str(&facts).unwrap();
    let sorted =
        format!(r#"{{"format":{},"node":{},"version":1}}"#, value["format"], value["node"]);
    for variant in [
        facts.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{facts}").into_bytes(),
        utf16,
        sorted.into_bytes(),
        format!("Welcome to node 3\n{facts}Connection closed.\n").into_bytes(),
        format!("{}{facts}", "A long ticket comes first.\n".repeat(9000)).into_bytes(),
        facts.repeat(2).into_bytes(),
    ] {
        assert_eq!(explain(variant), expected);
    }
}

#[test]
fn a_facts_file_that_is_cut_later_or_too_large_is_refused() {
    let facts = holders_facts();
    let refused = |input: String, cause: &str| {
        let finished = run_explain(&[], input.as_bytes());
        assert!(finished.code == Some(2) && finished.stdout.is_empty(), "{finished:?}");
        assert!(finished.stderr.contains(cause), "{finished:?}");
    };
    for length in [12, 40, 60, facts.len() / 2, facts.len() - 3] {
        refused(facts[..length].to_owned(), "cut short");
        refused(format!("{facts}{}", &facts[..length]), "cut short");
    }
    refused(facts.replace("\"version\": 1,", "\"version\": 2,"), "of version 2");
    refused(facts.replacen('[', &format!("[{}", " ".repeat(8 << 20)), 1), "8 MiB");
    refused(facts.replacen("\"prefix\": 16", "\"prefix\": 99", 1), "damaged");
    refused(facts.repeat(17), "16 nodes");
    let endpoints = r#""https://10.0.0.1:2379","#.repeat(2048);
    refused(
        facts.replace("_server_endpoints\": [", &format!("_server_endpoints\": [{endpoints}")),
        "over 2048",
    );
}

#[test]
fn text_in_a_facts_file_cannot_steer_the_terminal() {
    let [first, third] = ["k8s-master1", "k8s-master3"].map(|name| {
        let facts = fs::read_to_string(reports().join(format!("vip-holder/{name}.json"))).unwrap();
        facts.replace("k8s-master", r"a\u001b[2J\n\u202e").replace("\"ok\"", r#""\u001b[2J""#)
    });
    for input in [first.clone(), first + &third] {
        let mut explain = std::process::Command::new(binary());
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, input).unwrap();
        let text =
            explain.arg("explain").arg(file.path()).env("CLICOLOR_FORCE", "1").finish().stdout;
        assert!(
            text.contains(r"\u{1b}[2J") && !text.contains("\x1b[2J") && !text.contains('\u{202e}'),
            "{text}"
        );
    }
}

#[test]
fn saved_facts_hold_no_secret_and_give_the_report_that_doctor_gives() {
    lab::run(|lab| {
        let (mut member, _) = lone_member(lab, &["10.0.0.1/16", "10.0.0.9/24"]);
        member.env("HTTPS_PROXY", "http://user:hunter2@proxy.test:3128").env("TOKEN", "hunter2");
        member.set("initial-cluster-token", "hunter2").start_alone();
        member.host.write(
            "etc/keepalived/keepalived.conf",
            "vrrp_instance a {\n authentication {\n auth_pass hunter2\n }\n virtual_ipaddress {\n 10.0.0.9/24\n }\n}\n",
        );
        write_pod_log(&member.host, &member.log());
        let save = |to: &str| {
            let mut doctor = on_node(&member.host, binary());
            doctor.args(["doctor", "--save", to, "--etcd"]).arg(member.manifest()).finish()
        };
        let facts = save("-").stdout;
        let key = fs::read_to_string(&member.peer.key).unwrap();
        assert!(facts.contains("proxy.test") && !facts.contains("hunter2"), "{facts}");
        assert!(key.lines().all(|line| !facts.contains(line)), "{facts}");
        let seen = doctor(&member, "");
        seen.only("wrong-source").on("node1");
        assert_eq!(explain(&facts), seen);
        let failed = save("/absent/facts.json");
        assert!(
            failed.code == Some(2) && failed.stderr.contains("/absent/facts.json"),
            "{failed:?}"
        );
    });
}

#[test]
fn a_long_routing_table_is_saved_without_the_routes_that_do_not_bear_on_etcd() {
    lab::run(|lab| {
        let (member, _) = lone_member(lab, &["10.0.0.1/16", "10.0.0.9/24"]);
        let route =
            |n: u16| format!("route add 10.{}.{}.0/24 via 10.0.0.2\n", 1 + n / 256, n % 256);
        let batch = member.host.write("routes", (0..2000).map(route).collect::<String>());
        member.host.tool("ip").arg("-batch").arg(batch).run();
        let mut doctor = on_node(&member.host, binary());
        let facts = doctor.args(["doctor", "--save", "-", "--etcd"]).arg(member.manifest()).run();
        assert_eq!(facts.matches("\"destination\"").count(), 2, "{facts}");
        explain(facts).only("wrong-source").says("route: 10.0.0.0/24 dev eth0 src 10.0.0.9");
    });
}

#[test]
fn one_nodes_rule_does_not_silence_anothers_fault() {
    let text = fs::read(reports().join("one-node-pinned/ticket.txt")).unwrap();
    explain(text).only("wrong-source").on("cp2");
}
