//! Connections with a healthy member that end, and must not be taken for rejections.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::Duration;

use lab::{Host, Lab, Sourcepin, eventually};

use crate::support::{closes, config, node_and_peer, wait_screen};

/// How often etcd redials a stream that is rejected.
const REDIAL: Duration = Duration::from_millis(100);

#[test]
fn connections_that_end_together_are_not_rejections() {
    lab::run(|lab| {
        let pair = Pair::new(lab);
        // About this many end each way when a member stops.
        drop([(); 6].map(|()| pair.connect_both_ways()));
        pair.wait_ended(6);
        pair.assert_only_more_ends_raise_the_alarms();
    });
}

#[test]
fn the_end_of_a_raft_stream_breaks_a_series_of_short_connections() {
    lab::run(|lab| {
        let pair = Pair::new(lab);
        let streams = pair.connect_both_ways();
        // A stream is known by a heartbeat that comes long after the request.
        sleep(Duration::from_millis(1500));
        streams.iter().for_each(|stream| (&stream.accepted).write_all(b"heartbeat").unwrap());
        wait_screen(&pair.sourcepin, &["dials us from 192.168.9.151"]);

        let three_short_ones = || {
            for _ in 0..3 {
                pair.connect_both_ways();
                sleep(REDIAL);
            }
        };
        three_short_ones();
        pair.wait_ended(3);
        drop(streams);
        pair.wait_ended(4);
        three_short_ones();
        pair.wait_ended(7);
        pair.assert_only_more_ends_raise_the_alarms();
    });
}

/// sourcepin's node and another member, each with a peer port.
struct Pair {
    sourcepin: Sourcepin,
    member: Host,
    members_port: TcpListener,
    own_port: TcpListener,
}

/// Both ends of a connection that has had a request and its answer.
struct Connection {
    _dialled: TcpStream,
    accepted: TcpStream,
}

impl Pair {
    fn new(lab: &Lab) -> Self {
        let (node, _holder) = node_and_peer(lab);
        let member = lab.host("member", &["192.168.9.151/16"]);
        let members = ", initial_cluster: ['https://192.168.9.151:2380']";
        let sourcepin = Sourcepin::start(&node, &config(&node, members, "inbound:"));
        eventually("it has started", || !sourcepin.marks().is_empty());
        let members_port = member.listen("192.168.9.151:2380");
        Self { sourcepin, member, members_port, own_port: node.listen("192.168.9.150:2380") }
    }

    fn connect_both_ways(&self) -> [Connection; 2] {
        let ways = [(&self.sourcepin.host, &self.members_port), (&self.member, &self.own_port)];
        ways.map(|(host, port)| {
            let mut dialled = host.connect(&port.local_addr().unwrap().to_string()).unwrap();
            let (mut accepted, _) = port.accept().unwrap();
            dialled.write_all(b"hello").unwrap();
            accepted.read_exact(&mut [0; 5]).unwrap();
            accepted.write_all(b"hi").unwrap();
            dialled.read_exact(&mut [0; 2]).unwrap();
            Connection { _dialled: dialled, accepted }
        })
    }

    #[track_caller]
    fn wait_ended(&self, each_way: usize) {
        eventually("each has its record", || {
            ["route", "inbound"].iter().all(|path| closes(&self.sourcepin, path).len() == each_way)
        });
    }

    #[track_caller]
    fn assert_only_more_ends_raise_the_alarms(&self) {
        let alarms = || {
            ["sourcepin_peers{state=\"dropped\"}", "sourcepin_rejected_sources"]
                .map(|series| self.sourcepin.metric(series).unwrap())
        };
        for _ in 0..10 {
            sleep(REDIAL);
            assert_eq!(alarms(), [0.0, 0.0]);
        }
        eventually("connections that keep ending are reported", || {
            self.connect_both_ways();
            alarms() == [1.0, 1.0]
        });
    }
}
