//! Loads on a passthrough relay.
//!
//! One thread plays both the client and the server wherever it can, so that the generator spends
//! its core on system calls and not on waking itself.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::socket::{MsgFlags, recv};

use super::circuit::{CHUNK, Circuit};
use super::figures;
use crate::catalog::Figures;
use crate::contender::Contender;
use crate::meter::{self, MEGABYTE};
use crate::relay::Work;
use crate::rig::{Rig, SERVER_NAME};

const MESSAGE: [u8; 256] = [b'm'; 256];
const MICROSECOND: Duration = Duration::from_micros(1);
/// 4,000 messages a second.
const LATENCY_PERIOD: Duration = Duration::from_micros(250);
const HEARTBEAT_PERIOD: Duration = Duration::from_millis(1);
const CONNECTING_AT_ONCE: usize = 16;
const TALKING_AT_ONCE: usize = 64;

/// A client's socket and a server's.
struct Pair {
    client: TcpStream,
    server: TcpStream,
}

pub fn messages<const CONNECTIONS: usize>(rig: &Rig, contender: Contender) -> Figures {
    Circuit::run(rig, contender, Work::Passthrough, |circuit| {
        let pairs = open_each(circuit, CONNECTIONS);
        vec![circuit.steady_cost(|| exchange(&pairs)).cpu_us]
    })
}

/// A round trip counts from when it was due, so a stall is charged to every message that it delays.
pub fn latency(rig: &Rig, contender: Contender) -> Figures {
    Circuit::run(rig, contender, Work::Passthrough, |circuit| {
        let pair = open_each(circuit, 1);
        meter::repeat(rig.sizes.window / 8, || exchange(&pair));
        let (mut due, mut waits) = (Instant::now(), Vec::new());
        meter::repeat(rig.sizes.window, || {
            due += LATENCY_PERIOD;
            // A sleep would add the timer's own lateness.
            while Instant::now() < due {}
            exchange(&pair);
            waits.push(due.elapsed());
            1
        });
        figures(meter::p50_p99(&waits, MICROSECOND))
    })
}

pub fn connect(rig: &Rig, contender: Contender) -> Figures {
    Circuit::run(rig, contender, Work::Passthrough, |circuit| {
        vec![circuit.steady_cost(|| open_and_close(circuit)).cpu_us]
    })
}

pub fn connect_recorded(rig: &Rig, contender: Contender) -> Figures {
    Circuit::run(rig, contender, Work::Recorded, |circuit| {
        let mut connections = 0;
        let cost = circuit.steady_cost(|| {
            connections += CONNECTING_AT_ONCE;
            open_and_close(circuit)
        });
        lab::within(rig.sizes.patience, "every connection is logged with its SNI", || {
            let log = circuit.relay.as_ref()?.stdout();
            let closes = log.lines().filter(|line| !line.contains(r#""event":"open""#));
            (closes.filter(|line| line.contains(SERVER_NAME)).count() == connections).then_some(())
        });
        vec![cost.cpu_us]
    })
}

/// From the server to the client, as a snapshot goes.
pub fn bulk(rig: &Rig, contender: Contender) -> Figures {
    Circuit::run(rig, contender, Work::Passthrough, |circuit| {
        let mut pair = open_each(circuit, 1).remove(0);
        let cost = circuit.bulk_cost(&mut pair.server, &mut pair.client);
        vec![cost.cpu_us, Some(cost.per_second)]
    })
}

/// One polling thread drives both connections, so a heartbeat never waits for the generator to be
/// scheduled. It discards the bulk in the kernel, which lets it press the relay harder.
pub fn heartbeat(rig: &Rig, contender: Contender) -> Figures {
    Circuit::run(rig, contender, Work::Passthrough, |circuit| {
        let pairs = open_each(circuit, 2);
        for socket in pairs.iter().flat_map(|pair| [&pair.client, &pair.server]) {
            socket.set_nonblocking(true).unwrap();
        }
        let (bulk, beat) = (&pairs[0], &pairs[1]);
        let (mut buffer, mut moved, mut waits) = (vec![0; 8 * CHUNK], 0, Vec::new());
        let (start, mut sent) = (Instant::now(), None::<Instant>);
        while start.elapsed() < rig.sizes.window || sent.is_some() || waits.is_empty() {
            if sent.is_none() && start.elapsed() > HEARTBEAT_PERIOD * (waits.len() as u32 + 1) {
                sent = Some(Instant::now());
                (&beat.client).write_all(b"?").unwrap();
            }
            or_none((&bulk.server).write(&buffer[..CHUNK]));
            let discarded = recv(bulk.client.as_raw_fd(), &mut buffer, MsgFlags::MSG_TRUNC);
            moved += or_none(discarded.map_err(io::Error::from));
            let Some(since) = sent else { continue };
            assert!(since.elapsed() < rig.sizes.patience, "the heartbeat is starved");
            if or_none((&beat.server).read(&mut [0])) == 1 {
                (&beat.server).write_all(b"!").unwrap();
            }
            if or_none((&beat.client).read(&mut [0])) == 1 {
                waits.push(since.elapsed());
                sent = None;
            }
        }
        let [p50, p99] = meter::p50_p99(&waits, MICROSECOND);
        figures([p50, p99, moved as f64 / MEGABYTE / start.elapsed().as_secs_f64()])
    })
}

/// After one connection, so that the code which serves it is resident.
pub fn at_rest(rig: &Rig, contender: Contender) -> Figures {
    Circuit::run(rig, contender, Work::Passthrough, |circuit| {
        drop(open_each(circuit, 1));
        figures([circuit.resident_kib() / 1024.0])
    })
}

/// The cost of each of many connections, and then of each of ten times as many.
pub fn many(rig: &Rig, contender: Contender) -> Figures {
    let measure = |count: usize| {
        Circuit::run(rig, contender, Work::Passthrough, |circuit| {
            let _first = open_each(circuit, 1);
            let before = circuit.resident_kib();
            let mut pairs = Vec::new();
            let opening = circuit.cost(|| {
                pairs = open_each(circuit, count);
                count as f64
            });
            let memory = (circuit.resident_kib() - before) / count as f64;
            let mut turns = pairs.chunks(TALKING_AT_ONCE).cycle();
            let talking = circuit.steady_cost(|| exchange(turns.next().unwrap()));
            [Some(memory), opening.cpu_us, talking.cpu_us]
        })
    };
    rig.sizes.connections.into_iter().flat_map(measure).collect()
}

/// One after another, so that each pair is the two ends of one connection.
fn open_each(circuit: &Circuit, count: usize) -> Vec<Pair> {
    (0..count).flat_map(|_| open_together(circuit, 1)).collect()
}

/// Each client sends a ClientHello and gets an answer.
fn open_together(circuit: &Circuit, count: usize) -> Vec<Pair> {
    let hello = &circuit.rig.hello;
    let dial = |_| {
        let mut client = circuit.dial();
        client.write_all(hello).unwrap();
        client
    };
    let clients: Vec<_> = (0..count).map(dial).collect();
    let mut arrived = vec![0; hello.len()];
    let answer = |client| {
        let mut server = circuit.accept();
        server.read_exact(&mut arrived).unwrap();
        assert!(arrived == *hello, "the ClientHello arrives unchanged");
        server.write_all(&MESSAGE).unwrap();
        Pair { client, server }
    };
    let pairs: Vec<_> = clients.into_iter().map(answer).collect();
    pairs.iter().for_each(|pair| receive(&pair.client));
    pairs
}

fn open_and_close(circuit: &Circuit) -> usize {
    let pairs = open_together(circuit, CONNECTING_AT_ONCE);
    let servers: Vec<_> = pairs.into_iter().map(|pair| pair.server).collect();
    for mut server in servers {
        let end = server.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "no close, but {end:?}");
    }
    CONNECTING_AT_ONCE
}

/// A message and its answer on every pair, all in flight together.
fn exchange(pairs: &[Pair]) -> usize {
    for pair in pairs {
        (&pair.client).write_all(&MESSAGE).unwrap();
    }
    for pair in pairs {
        receive(&pair.server);
        (&pair.server).write_all(&MESSAGE).unwrap();
    }
    pairs.iter().for_each(|pair| receive(&pair.client));
    pairs.len()
}

fn receive(mut socket: &TcpStream) {
    let mut message = [0; MESSAGE.len()];
    socket.read_exact(&mut message).unwrap();
    assert!(message == MESSAGE, "the message arrives unchanged");
}

/// The bytes that a non-blocking call moved.
fn or_none(result: io::Result<usize>) -> usize {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        other => other.unwrap(),
    }
}
