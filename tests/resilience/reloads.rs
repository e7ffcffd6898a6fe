//! Changes to the config, and to the files that it names.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::sys::stat::Mode;

use crate::stream::{BULK, SMALL};
use crate::testbed::{CONFIG, Frontend, Testbed, VIP, config_with, front_spec};
use crate::usage::status_field;
use lab::{Cert, PATIENCE, Run, Signal, binary, certificates, eventually};

const EXTRA: &str = "- {name: extra, listen: '10.0.0.9:7004', upstream: '10.0.0.3:2379'}\n";

fn extra_listens(testbed: &Testbed) -> bool {
    testbed.client.connect("10.0.0.9:7004").is_ok()
}

fn serves(testbed: &Testbed, frontend: Frontend, cert: &Cert) -> bool {
    let pair = testbed.pair(frontend);
    let served = pair.client.tls.as_ref().unwrap().peer_certificates().unwrap()[0].clone();
    pair.close();
    served == certificates(&cert.cert)[0]
}

/// Each listening socket's address and inode.
fn listening(testbed: &Testbed) -> Vec<String> {
    let sockets = testbed.node.tool("ss").arg("-Hltne").run();
    let identify = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        format!("{} {}", words[3], words.iter().find(|word| word.starts_with("ino:")).unwrap())
    };
    let mut sockets: Vec<_> = sockets.lines().map(identify).collect();
    sockets.sort();
    sockets
}

fn swap_symlink(link: &Path, target: &str) {
    let next = link.with_file_name("next");
    symlink(target, &next).unwrap();
    fs::rename(next, link).unwrap();
}

#[test]
fn a_thousand_streams_stay_whole_through_100_reloads_half_invalid_and_through_rotations() {
    lab::run(|lab| {
        let testbed = Testbed::start_with(lab, CONFIG, |node| {
            // glibc's caches of freed chunks can pin some MiB of a heap this large, for each thread.
            let mut command = node.command(binary());
            command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
            command
        });
        let baseline = testbed.baseline();
        let sockets = listening(&testbed);
        let mut pairs: Vec<_> =
            Frontend::ALL.repeat(250).into_iter().map(|frontend| testbed.pair(frontend)).collect();
        let (flowing, others) = pairs.split_at_mut(Frontend::ALL.len());
        let (start, done) = (Instant::now(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) && start.elapsed() < 3 * PATIENCE {
                    flowing.iter_mut().for_each(|pair| pair.exchange(BULK / 4));
                    sleep(Duration::from_millis(20));
                }
            });
            for round in 0..100 {
                // A tenth of the streams have bytes under way, in both directions, at each reload.
                let mut busy: Vec<_> = others.iter_mut().skip(round % 10).step_by(10).collect();
                for pair in &mut busy {
                    pair.client.send(SMALL + round);
                    pair.upstream.send(SMALL + round);
                }
                reload_in_round(&testbed, round);
                for pair in busy {
                    pair.client.receive(SMALL + round);
                    pair.upstream.receive(SMALL + round);
                }
            }
            done.store(true, Relaxed);
        });
        assert_eq!(listening(&testbed), sockets, "a listening socket was replaced");

        let closed = "connections_total{outcome=\"closed\"}";
        let closed_before = testbed.count(closed);
        for mut pair in pairs {
            pair.exchange(SMALL);
            pair.close();
        }
        testbed.wait_count(closed, closed_before + 1000);
        // The latest 256 records are kept, and hold on to pages of the heap that they were made in.
        (0..128).for_each(|_| testbed.pair(Frontend::Passthrough).close());
        testbed.assert_back_at(baseline);
    });
}

fn reload_in_round(testbed: &Testbed, round: usize) {
    let invalid = [
        "listeners: [".to_owned(),
        String::new(),
        config_with(&[("admin:", "admim:")]),
        config_with(&[("key: pki/client.key", "key: pki/front.key")]),
        config_with(&[("pki/client.crt", "pki/absent.crt")]),
    ];
    if round.is_multiple_of(2) {
        return testbed.reload("failure", &invalid[round / 2 % invalid.len()]);
    }
    let rotated =
        (round % 10 == 1).then(|| testbed.ca.issue(testbed.node.path("pki/front"), front_spec()));
    let limit = format!("max_connections: {}\n  upstream:", 5000 + round);
    testbed.reload("success", &config_with(&[("upstream:", &limit)]));
    if let Some(cert) = rotated {
        assert!(
            serves(testbed, Frontend::Terminate, &cert) && serves(testbed, Frontend::Peers, &cert)
        );
    }
}

#[test]
fn sighup_reloads_although_nothing_changed() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let sockets = listening(&testbed);
        testbed.reload_after("success", || testbed.sourcepin.signal(Signal::SIGHUP));
        assert_eq!(listening(&testbed), sockets);
    });
}

#[test]
fn a_config_changed_in_place_by_rename_or_by_symlink_swap_is_picked_up_with_no_signal() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let with_extra = CONFIG.to_owned() + EXTRA;
        let expect =
            |listens| eventually("the change takes effect", || extra_listens(&testbed) == listens);
        fs::write(&testbed.sourcepin.config, &with_extra).unwrap();
        expect(true);
        testbed.sourcepin.rewrite(CONFIG);
        expect(false);

        // As kubelet updates a ConfigMap: the file is a link through a link to a directory.
        testbed.node.write("..first/sourcepin.yaml", &with_extra);
        swap_symlink(&testbed.node.path("..data"), "..first");
        swap_symlink(&testbed.sourcepin.config, "..data/sourcepin.yaml");
        expect(true);
        testbed.node.write("..second/sourcepin.yaml", CONFIG);
        swap_symlink(&testbed.node.path("..data"), "..second");
        expect(false);
    });
}

#[test]
fn a_certificate_rotated_by_rename_or_by_symlink_swap_is_served_with_no_signal() {
    lab::run(|lab| {
        let testbed = Testbed::start_with(lab, CONFIG, |node| {
            fs::rename(node.path("pki"), node.path("first")).unwrap();
            symlink("first", node.path("pki")).unwrap();
            node.command(binary())
        });
        let old = Cert {
            cert: testbed
                .node
                .write("old.crt", fs::read(testbed.node.path("pki/front.crt")).unwrap()),
            ..testbed.identity.clone()
        };
        let staged = testbed.ca.issue(testbed.node.path("pki/staged"), front_spec());
        let rename = |from: &Path, to| fs::rename(from, testbed.node.path(to)).unwrap();
        // Between the two renames, the key is not the certificate's.
        testbed.reload_after("failure", || rename(&staged.cert, "pki/front.crt"));
        assert!(serves(&testbed, Frontend::Terminate, &old));
        testbed.reload_after("success", || rename(&staged.key, "pki/front.key"));
        assert!(serves(
            &testbed,
            Frontend::Terminate,
            &Cert { cert: testbed.node.path("pki/front.crt"), ..staged }
        ));

        let second = testbed.ca.issue(testbed.node.path("second/front"), front_spec());
        for name in ["ca.crt", "client.crt", "client.key"] {
            fs::copy(testbed.node.path("first").join(name), testbed.node.path("second").join(name))
                .unwrap();
        }
        testbed.reload_after("success", || swap_symlink(&testbed.node.path("pki"), "second"));
        assert!(
            serves(&testbed, Frontend::Terminate, &second)
                && serves(&testbed, Frontend::Peers, &second)
        );
    });
}

#[test]
fn a_bad_config_keeps_the_old_one_and_shows_in_the_log_status_and_a_metric() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let status = |flags: &[&str]| {
            testbed.node.command(binary()).arg("status").args(flags).finish().stdout
        };
        testbed.reload("failure", &(config_with(&[("admin:", "admim:")]) + EXTRA));
        testbed.sourcepin.wait_output("sourcepin.yaml:5: unknown key `admim`");
        assert!(status(&[]).contains("admim") && status(&["--json"]).contains("admim"));
        assert_eq!(testbed.count("last_reload_successful"), 0);
        assert_eq!(testbed.sourcepin.get("/readyz").status, 200);
        assert!(!extra_listens(&testbed));
        testbed.assert_every_frontend_works();

        testbed.reload_after("failure", || fs::remove_file(&testbed.sourcepin.config).unwrap());
        testbed.assert_every_frontend_works();

        testbed.reload_after("success", || testbed.sourcepin.rewrite(CONFIG));
        assert_eq!(testbed.count("last_reload_successful"), 1);
        assert!(!status(&["--json"]).contains("admim"));
    });
}

#[test]
fn a_reload_with_a_port_that_is_taken_changes_nothing() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let _taken = testbed.node.listen("10.0.0.9:7005");
        let sockets = listening(&testbed);
        let moved = config_with(&[(":7001", ":7006"), (":7003", ":7005")]) + EXTRA;
        testbed.reload("failure", &moved);
        testbed.sourcepin.wait_output("10.0.0.9:7005");
        assert_eq!(listening(&testbed), sockets);
        testbed.assert_every_frontend_works();
    });
}

#[test]
fn connections_outlive_the_listener_that_a_reload_removed() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let live = Frontend::ALL.map(|frontend| testbed.pair(frontend));
        testbed.reload("success", &format!("source: 10.0.0.1\nadmin:\nlisteners:\n{EXTRA}"));
        for frontend in Frontend::ALL {
            eventually("the port is closed", || testbed.node.connect(frontend.address()).is_err());
        }
        assert!(extra_listens(&testbed));
        for mut pair in live {
            let client = pair.client_address;
            pair.exchange(BULK);
            pair.close();
            testbed.assert_outcome(client, "closed");
        }
    });
}

#[test]
fn a_listener_can_be_renamed_or_widened_to_every_address_on_its_own_port() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        for edit in
            [("name: passthrough", "name: other"), ("10.0.0.9:7001", "0.0.0.0:7001"), (VIP, VIP)]
        {
            testbed.reload("success", &config_with(&[edit]));
            testbed.pair(Frontend::Passthrough).close();
        }
    });
}

#[test]
fn a_reload_neither_forgets_nor_cuts_the_connections_that_count_towards_the_limit() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let mut live = [Frontend::Passthrough; 3].map(|frontend| testbed.pair(frontend));
        testbed.reload(
            "success",
            &config_with(&[("name: passthrough", "name: passthrough\n  max_connections: 2")]),
        );
        assert_eq!(testbed.refused(Frontend::Passthrough)["outcome"], "over_limit");
        live.iter_mut().for_each(|pair| pair.exchange(SMALL));
    });
}

#[test]
fn a_file_whose_read_hangs_stalls_neither_traffic_nor_the_exit() {
    lab::run(|lab| {
        let mut testbed = Testbed::start(lab, CONFIG);
        // With a writer that never writes, this is as a file on a dead network mount.
        let hung = testbed.node.path("pki/hung.crt");
        nix::unistd::mkfifo(&hung, Mode::S_IRWXU).unwrap();
        testbed.sourcepin.rewrite(&config_with(&[("pki/client.crt", "pki/hung.crt")]));
        let _keeps_it_open = File::options().read(true).write(true).open(&hung).unwrap();
        testbed.sourcepin.signal(Signal::SIGHUP);
        eventually("sourcepin has the file open", || {
            let descriptors =
                fs::read_dir(format!("/proc/{}/fd", testbed.sourcepin.pid())).unwrap();
            descriptors
                .flatten()
                .any(|entry| fs::read_link(entry.path()).is_ok_and(|to| to == hung))
        });
        testbed.assert_every_frontend_works();
        testbed.sourcepin.signal(Signal::SIGTERM);
        assert_eq!(testbed.sourcepin.wait_exit().code(), Some(0));
    });
}

#[test]
fn a_slip_in_source_or_vips_does_not_take_a_working_pin_away() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let absent = [("source: 10.0.0.1", "source: 10.0.0.11")];
        let swallowed = [("source: 10.0.0.1", "source: auto"), ("[10.0.0.9]", "[10.0.0.0/24]")];
        for slip in [&absent[..], &swallowed] {
            testbed.reload("failure", &config_with(slip));
            testbed.assert_every_frontend_works();
            testbed.reload("success", CONFIG);
        }
    });
}

#[test]
fn status_says_why_a_reloaded_allow_list_refuses_a_client() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let narrow = "name: passthrough\n  allow_from: [192.0.2.1]";
        testbed.reload("success", &config_with(&[("name: passthrough", narrow)]));
        let _held = testbed.client.connect(Frontend::Passthrough.address());
        eventually("status gives the reason", || {
            let screen = testbed.node.command(binary()).arg("status").run();
            screen.contains("10.0.0.2  denied  the client is not in allow_from")
        });
    });
}

#[test]
fn a_listener_is_not_moved_onto_a_port_of_etcd() {
    lab::run(|lab| {
        let settings = lab.write("etcd.env", "ETCD_LISTEN_METRICS_URLS=http://0.0.0.0:2381\n");
        let etcd = ("etcd: {", &*format!("etcd: {{settings: {}, ", settings.display()));
        let testbed = Testbed::start(lab, &config_with(&[etcd]));
        testbed.reload("failure", &config_with(&[etcd, (":7001", ":2381")]));
        testbed.sourcepin.wait_output("listener passthrough cannot move to 10.0.0.9:2381");
        testbed.assert_every_frontend_works();
    });
}

#[test]
fn the_code_that_loads_a_config_does_not_stay_resident() {
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let process = format!("/proc/{}", testbed.sourcepin.pid());
        let kib = |field| status_field(&process, field).parse::<u64>().unwrap();
        let has_shrunk = || kib("VmRSS") + 2048 < kib("VmHWM");
        eventually("the process is smaller than at its start", has_shrunk);
        Frontend::ALL.into_iter().for_each(|frontend| testbed.pair(frontend).close());
    });
}
