//! Being stopped, for good or for a while.

use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::stream::{BULK, SMALL};
use crate::testbed::{CONFIG, Frontend, Testbed, config_with};
use lab::{Signal, Sourcepin, eventually};

#[test]
fn on_sigterm_it_turns_unready_stops_accepting_and_exits_once_live_connections_end() {
    lab::run(|lab| {
        let mut testbed = Testbed::start(lab, CONFIG);
        let live = Frontend::ALL.map(|frontend| testbed.pair(frontend));
        testbed.sourcepin.signal(Signal::SIGTERM);
        testbed.sourcepin.wait_status("/readyz", 503);
        assert_eq!(testbed.sourcepin.get("/readyz/passthrough").status, 503);
        assert_eq!(testbed.sourcepin.get("/livez").status, 200);
        for frontend in Frontend::ALL {
            eventually("the port is closed", || testbed.node.connect(frontend.address()).is_err());
        }
        for mut pair in live {
            let client = pair.client_address;
            pair.exchange(BULK);
            pair.close();
            testbed.assert_outcome(client, "closed");
        }
        // Long before the drain limit.
        assert_eq!(testbed.sourcepin.wait_exit().code(), Some(0));
    });
}

#[test]
fn at_the_drain_limit_each_connection_is_visibly_cut_and_gets_its_close_record() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        lab::run(|lab| {
            let mut testbed = Testbed::start(lab, &config_with(&[("drain: 100s", "drain: 1s")]));
            let live: Vec<_> = Frontend::ALL
                .repeat(25)
                .into_iter()
                .map(|frontend| testbed.pair(frontend))
                .collect();
            let mut opening = testbed.dial(Frontend::Terminate);
            opening.write_all(&[0x16, 3, 1]).unwrap();
            testbed.wait_count("connections_active", live.len() + 1);
            let asked = Instant::now();
            testbed.sourcepin.signal(signal);
            assert_eq!(testbed.sourcepin.wait_exit().code(), Some(0));
            assert!(asked.elapsed() >= Duration::from_secs(1), "it did not drain");

            let mut closes = testbed.sourcepin.records();
            closes.retain(|record| record["event"] == "close");
            assert_eq!(closes.len(), live.len() + 1);
            assert!(closes.iter().all(|record| record["outcome"] == "shutdown"), "{closes:?}");
            for mut pair in live {
                pair.client.expect_cut();
                pair.upstream.expect_cut();
            }
        });
    }
}

#[test]
fn after_a_kill_a_new_process_takes_the_same_ports_at_once() {
    lab::run(|lab| {
        let mut testbed = Testbed::start(lab, CONFIG);
        let _lingering = Frontend::ALL.map(|frontend| testbed.pair(frontend));
        testbed.sourcepin.kill();
        testbed.sourcepin = Sourcepin::start(&testbed.node, CONFIG);
        testbed.assert_every_frontend_works();
    });
}

#[test]
fn the_watchdog_does_not_take_a_frozen_process_for_a_stalled_one() {
    /// Longer than the watchdog waits for the event loop.
    const FROZEN: Duration = Duration::from_secs(12);
    lab::run(|lab| {
        let testbed = Testbed::start(lab, CONFIG);
        let mut live = testbed.pair(Frontend::Passthrough);
        testbed.sourcepin.signal(Signal::SIGSTOP);
        sleep(FROZEN);
        testbed.sourcepin.signal(Signal::SIGCONT);
        // Time for the watchdog to look.
        sleep(Duration::from_secs(2));
        live.exchange(SMALL);
        assert_eq!(testbed.sourcepin.get("/livez").status, 200);
    });
}
