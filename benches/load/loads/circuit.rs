//! A relay with the generator at both of its ends.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::contender::Contender;
use crate::meter::{self, MEGABYTE};
use crate::relay::{self, Job, Work};
use crate::rig::{ADDRESS, Rig};
use lab::Process;

/// The size of a bulk stream's writes.
pub const CHUNK: usize = 128 * 1024;

pub struct Circuit<'a> {
    pub rig: &'a Rig<'a>,
    /// `None` for a direct connection.
    pub relay: Option<Process>,
    entrance: SocketAddr,
    upstream: Socket,
}

/// What a stretch of work cost.
pub struct Cost {
    /// The relay's CPU for each unit of the work. `None` with no relay.
    pub cpu_us: Option<f64>,
    pub per_second: f64,
}

impl Circuit<'_> {
    /// Starts the relay on its core, and runs `load` on the generator's.
    pub fn run<T: Send>(
        rig: &Rig,
        contender: Contender,
        work: Work,
        load: impl FnOnce(&Circuit) -> T + Send,
    ) -> T {
        rig.host.enter(|| {
            let at = |port| SocketAddr::new(ADDRESS.parse().unwrap(), port);
            let upstream = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            upstream.bind(&at(0).into()).unwrap();
            upstream.listen(4096).unwrap();
            // Accepted sockets inherit these.
            prepare(&upstream, rig.sizes.patience);
            let exit = upstream.local_addr().unwrap().as_socket().unwrap();

            let job = Job {
                host: &rig.host,
                address: ADDRESS,
                upstream: &exit.to_string(),
                work,
                core: Some(rig.cores.relay),
            };
            let relay = (contender != Contender::Direct).then(|| job.start(rig, contender));
            let entrance = if relay.is_some() { at(relay::PORT) } else { exit };
            rig.cores.become_generator();
            load(&Circuit { rig, relay, entrance, upstream })
        })
    }

    pub fn dial(&self) -> TcpStream {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        prepare(&socket, self.rig.sizes.patience);
        socket.connect(&self.entrance.into()).expect("the relay accepts");
        socket.into()
    }

    pub fn accept(&self) -> TcpStream {
        self.upstream.accept().expect("the relay dials its upstream").0.into()
    }

    /// Warms up, and then measures `step` for one window. It returns how many units it did.
    pub fn steady_cost(&self, mut step: impl FnMut() -> usize) -> Cost {
        let window = self.rig.sizes.window;
        meter::repeat(window / 8, &mut step);
        self.cost(|| meter::repeat(window, step))
    }

    pub fn cost(&self, work: impl FnOnce() -> f64) -> Cost {
        let cpu = || {
            // The kernel also brings a thread's clock up to date when it sleeps.
            self.rig.sizes.settle();
            self.relay.as_ref().map(|relay| meter::cpu_time(relay.pid()))
        };
        let before = cpu();
        let start = Instant::now();
        let units = work();
        let per_second = units / start.elapsed().as_secs_f64();
        let spent = cpu().zip(before).map(|(after, before)| after - before);
        Cost { cpu_us: spent.map(|spent| spent.as_secs_f64() * 1e6 / units), per_second }
    }

    /// The cost of a megabyte, streamed as fast as it will go.
    pub fn bulk_cost(&self, from: &mut (impl Write + Send), to: &mut impl Read) -> Cost {
        let window = self.rig.sizes.window;
        stream(from, to, window / 8);
        self.cost(|| stream(from, to, window) / MEGABYTE)
    }

    pub fn resident_kib(&self) -> f64 {
        self.rig.sizes.settle();
        meter::resident_kib(self.relay.as_ref().expect("a relay").pid())
    }
}

pub fn prepare(socket: &Socket, patience: Duration) {
    socket.set_tcp_nodelay(true).unwrap();
    socket.set_read_timeout(Some(patience)).unwrap();
    socket.set_write_timeout(Some(patience)).unwrap();
}

/// Sends for `window`, and returns the number of bytes once all of them have arrived.
fn stream(from: &mut (impl Write + Send), to: &mut impl Read, window: Duration) -> f64 {
    const LAST: u8 = 1;
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let chunk = vec![0; CHUNK];
            let sent = meter::repeat(window, || from.write_all(&chunk).map(|()| CHUNK).unwrap());
            from.write_all(&[LAST]).unwrap();
            sent + 1.0
        });
        let (mut buffer, mut received) = (vec![0; 2 * CHUNK], 0.0);
        loop {
            let length = to.read(&mut buffer).unwrap();
            received += length as f64;
            if *buffer[..length].last().expect("the stream stays open") == LAST {
                assert_eq!(received, sender.join().unwrap(), "every byte arrives");
                return received;
            }
        }
    })
}
