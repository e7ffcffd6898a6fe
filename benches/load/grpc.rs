//! Just enough gRPC to load etcd. It decodes no headers and no answers, so that it takes little of
//! the CPU that it shares with the cluster.

use std::collections::VecDeque;
use std::io::{BufReader, Read, Write};
use std::os::fd::{AsRawFd, RawFd};

use lab::TlsStream;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

const SETTINGS_INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];
const DEFAULT_WINDOW: u32 = 65_535;
/// Granted once, and more than any load receives on one connection.
const RECEIVE_WINDOW: u32 = i32::MAX as u32;
const MAX_FRAME: usize = 16_384;

pub type StreamId = u32;

/// A call that fails ends with no data.
pub enum Event {
    Data(StreamId, Vec<u8>),
    End(StreamId),
}

pub struct Channel {
    tls: BufReader<TlsStream>,
    unsent: Vec<u8>,
    events: VecDeque<Event>,
    next_stream: StreamId,
    send_window: usize,
}

impl Channel {
    pub fn new(tls: TlsStream) -> Self {
        let mut channel = Self {
            tls: BufReader::with_capacity(2 * MAX_FRAME, tls),
            unsent: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            events: VecDeque::new(),
            next_stream: 1,
            send_window: DEFAULT_WINDOW as usize,
        };
        let settings = [&SETTINGS_INITIAL_WINDOW_SIZE[..], &RECEIVE_WINDOW.to_be_bytes()].concat();
        channel.queue(SETTINGS, 0, 0, &settings);
        channel.queue(WINDOW_UPDATE, 0, 0, &(RECEIVE_WINDOW - DEFAULT_WINDOW).to_be_bytes());
        channel
    }

    /// Queues a call with one request, such as `KV/Put`. It is sent when the channel next waits.
    pub fn call(&mut self, method: &str, request: &[u8]) -> StreamId {
        self.start(method, request, END_STREAM)
    }

    /// The same, for a method that takes a stream of requests.
    pub fn open(&mut self, method: &str, request: &[u8]) -> StreamId {
        self.start(method, request, 0)
    }

    pub fn next(&mut self) -> Event {
        loop {
            match self.events.pop_front() {
                Some(event) => return event,
                None => self.read_frame(),
            }
        }
    }

    pub fn next_data(&mut self) -> Vec<u8> {
        match self.next() {
            Event::Data(_, data) => data,
            Event::End(_) => panic!("etcd ended the call"),
        }
    }

    pub fn flush(&mut self) {
        if !self.unsent.is_empty() {
            self.tls.get_mut().write_all(&self.unsent).unwrap();
            self.unsent.clear();
        }
    }

    pub fn socket(&self) -> RawFd {
        self.tls.get_ref().sock.as_raw_fd()
    }

    fn start(&mut self, method: &str, request: &[u8], flags: u8) -> StreamId {
        let message = [&[0], &(request.len() as u32).to_be_bytes()[..], request].concat();
        assert!(message.len() <= MAX_FRAME);
        while self.send_window < message.len() {
            self.read_frame();
        }
        self.send_window -= message.len();

        let mut block = Vec::with_capacity(160);
        for (name, value) in [
            (":method", "POST"),
            (":scheme", "https"),
            (":authority", "etcd"),
            (":path", &format!("/etcdserverpb.{method}")),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ] {
            // HPACK's literal that is not indexed, with lengths under 127.
            block.extend([0, name.len() as u8]);
            block.extend(name.as_bytes());
            block.push(value.len() as u8);
            block.extend(value.as_bytes());
        }
        let stream = self.next_stream;
        self.next_stream += 2;
        self.queue(HEADERS, END_HEADERS, stream, &block);
        self.queue(DATA, flags, stream, &message);
        stream
    }

    fn queue(&mut self, kind: u8, flags: u8, stream: StreamId, payload: &[u8]) {
        self.unsent.extend(&(payload.len() as u32).to_be_bytes()[1..]);
        self.unsent.extend([kind, flags]);
        self.unsent.extend(stream.to_be_bytes());
        self.unsent.extend(payload);
    }

    fn read_frame(&mut self) {
        if self.tls.buffer().is_empty() {
            self.flush();
        }
        let mut head = [0; 9];
        self.tls.read_exact(&mut head).expect("etcd answers");
        let [high, middle, low, kind, flags, stream @ ..] = head;
        let stream = StreamId::from_be_bytes(stream);
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        self.tls.read_exact(&mut payload).unwrap();
        match kind {
            DATA => self.events.push_back(Event::Data(stream, payload)),
            HEADERS if flags & END_STREAM != 0 => self.events.push_back(Event::End(stream)),
            SETTINGS if flags & ACK == 0 => self.queue(SETTINGS, ACK, 0, &[]),
            PING if flags & ACK == 0 => self.queue(PING, ACK, 0, &payload),
            WINDOW_UPDATE if stream == 0 => {
                self.send_window += u32::from_be_bytes(payload.try_into().unwrap()) as usize;
            }
            RST_STREAM if payload != [0; 4] => panic!("etcd reset a call: {payload:?}"),
            GOAWAY => panic!("etcd hung up: {}", payload.escape_ascii()),
            _ => {}
        }
    }
}

/// A protobuf field of bytes, or of a nested message.
pub fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let (mut encoded, mut length) = (vec![number << 3 | 2], bytes.len());
    while length >= 0x80 {
        encoded.push(length as u8 | 0x80);
        length >>= 7;
    }
    encoded.push(length as u8);
    encoded.extend(bytes);
    encoded
}
