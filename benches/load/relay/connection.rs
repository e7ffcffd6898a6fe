//! The traffic that the generator sends, and its checks on what arrives.
//!
//! One thread plays both the client and the server wherever it can, so that the generator spends
//! its core on system calls and not on waking itself.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use super::testbed::Relay;

const MESSAGE: [u8; 256] = [b'm'; 256];
/// One write of a bulk stream. Eight make a megabyte.
pub static CHUNK: [u8; 125_000] = [0; 125_000];

pub struct Connection {
    pub client: TcpStream,
    pub server: TcpStream,
}

/// Opens one after another, so that each client is paired with its own server.
pub fn open_each(relay: &Relay, hello: &[u8], count: usize) -> Vec<Connection> {
    (0..count).flat_map(|_| open_together(relay, hello, 1)).collect()
}

/// Each client sends a ClientHello and gets an answer.
pub fn open_together(relay: &Relay, hello: &[u8], count: usize) -> Vec<Connection> {
    let dial = |_| {
        let mut client = relay.dial();
        client.write_all(hello).unwrap();
        client
    };
    let clients: Vec<_> = (0..count).map(dial).collect();
    let answer = |client| {
        let mut server = relay.accept();
        expect(&server, hello);
        server.write_all(&MESSAGE).unwrap();
        Connection { client, server }
    };
    let connections: Vec<_> = clients.into_iter().map(answer).collect();
    connections.iter().for_each(|connection| expect(&connection.client, &MESSAGE));
    connections
}

/// A message and its answer on every connection, all in flight together.
pub fn exchange(connections: &[Connection]) -> usize {
    for connection in connections {
        (&connection.client).write_all(&MESSAGE).unwrap();
    }
    for connection in connections {
        expect(&connection.server, &MESSAGE);
        (&connection.server).write_all(&MESSAGE).unwrap();
    }
    connections.iter().for_each(|connection| expect(&connection.client, &MESSAGE));
    connections.len()
}

/// Streams some megabytes as fast as they will go, and returns how many.
pub fn stream(from: &mut (impl Write + Send), to: &mut impl Read) -> usize {
    const MEGABYTES: usize = 16;
    thread::scope(|scope| {
        scope.spawn(|| (0..8 * MEGABYTES).for_each(|_| from.write_all(&CHUNK).unwrap()));
        let mut megabyte = vec![0; 8 * CHUNK.len()];
        (0..MEGABYTES).for_each(|_| to.read_exact(&mut megabyte).unwrap());
    });
    MEGABYTES
}

fn expect(mut socket: &TcpStream, bytes: &[u8]) {
    let received = &mut [0; 2048][..bytes.len()];
    socket.read_exact(received).unwrap();
    assert!(received == bytes, "the bytes arrive unchanged");
}
