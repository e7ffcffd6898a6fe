//! Writes to etcd and reads back, through its JSON gateway.
//!
//! The gateway takes base64. Keys and values here are made of whole base64 groups, so they are
//! sent and compared as they are.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

use lab::{TlsClient, TlsStream};

/// Names one write, and decides its value.
#[derive(Clone, Copy, Debug)]
pub struct Key(pub u64);

impl Key {
    fn name(self) -> String {
        format!("{:016}", self.0)
    }

    /// Mostly small. One in 256 is large enough for the relay's bulk path.
    fn value(self) -> String {
        let mut rng = fastrand::Rng::with_seed(self.0);
        let groups = if rng.u8(..) == 0 { 40_000 } else { rng.usize(1..64) };
        (0..4 * groups).map(|_| rng.alphanumeric()).collect()
    }
}

/// One kept-alive connection.
pub struct Gateway(BufReader<TlsStream>);

impl Gateway {
    pub fn open(
        tls: &TlsClient,
        tcp: TcpStream,
        server: &str,
        patience: Duration,
    ) -> io::Result<Self> {
        tcp.set_read_timeout(Some(patience))?;
        tcp.set_write_timeout(Some(patience))?;
        Ok(Self(BufReader::new(tls.handshake(tcp, server)?)))
    }

    /// `Ok` means that etcd acknowledged the write.
    pub fn put(&mut self, key: Key) -> io::Result<()> {
        let reply = self.post("put", json!({"key": key.name(), "value": key.value()}))?;
        assert!(reply["header"]["revision"].is_string(), "a put was answered with {reply}");
        Ok(())
    }

    /// Those of `keys` that etcd lacks, or holds another value for.
    pub fn lost(&mut self, keys: &[Key]) -> io::Result<Vec<Key>> {
        let mut stored = BTreeMap::new();
        let mut from = Key(0).name();
        loop {
            let page = json!({"key": from, "range_end": "AA==", "limit": 2000});
            let reply = self.post("range", page)?;
            for pair in reply["kvs"].as_array().into_iter().flatten() {
                from = pair["key"].as_str().unwrap().to_owned();
                stored.insert(from.clone(), pair["value"].clone());
            }
            if reply["more"] != true {
                let is_lost = |key: &Key| stored.get(&key.name()) != Some(&key.value().into());
                return Ok(keys.iter().copied().filter(is_lost).collect());
            }
        }
    }

    /// Waits for etcd's `close_notify` and FIN, and then closes.
    #[allow(dead_code, reason = "the soak shares this file")]
    pub fn close_after_etcd(mut self) -> io::Result<()> {
        self.0.read_to_end(&mut Vec::new())?;
        let stream = self.0.get_mut();
        stream.sock.read_to_end(&mut Vec::new())?;
        stream.sock.shutdown(Shutdown::Write)
    }

    fn post(&mut self, call: &str, body: Value) -> io::Result<Value> {
        let body = body.to_string();
        let head = format!("POST /v3/kv/{call} HTTP/1.1\r\nHost: localhost\r\n");
        let request = format!("{head}Content-Length: {}\r\n\r\n{body}", body.len());
        self.0.get_mut().write_all(request.as_bytes())?;
        let (status, body) = self.response()?;
        if !status.contains(" 200 ") {
            return Err(io::Error::other(format!("{status}: {}", String::from_utf8_lossy(&body))));
        }
        Ok(serde_json::from_slice(&body).expect("a whole reply is JSON"))
    }

    fn response(&mut self) -> io::Result<(String, Vec<u8>)> {
        let status = self.line()?;
        let mut body = Vec::new();
        match self.content_length()? {
            Some(length) => self.take(length, &mut body)?,
            None => loop {
                let length = usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?;
                if length == 0 {
                    // Trailers have the shape of headers.
                    self.content_length()?;
                    break;
                }
                self.take(length, &mut body)?;
                self.line()?;
            },
        }
        Ok((status, body))
    }

    /// Reads past the headers.
    fn content_length(&mut self) -> io::Result<Option<usize>> {
        let mut length = None;
        loop {
            match self.line()?.as_str() {
                "" => return Ok(length),
                line => length = length.or(line.strip_prefix("Content-Length: ").and_then(number)),
            }
        }
    }

    fn take(&mut self, length: usize, body: &mut Vec<u8>) -> io::Result<()> {
        let start = body.len();
        body.resize(start + length, 0);
        self.0.read_exact(&mut body[start..])
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        line.strip_suffix("\r\n").map(str::to_owned).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

fn number(text: &str) -> Option<usize> {
    text.parse().ok()
}
