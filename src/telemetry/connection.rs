//! One connection's account, from accept to close.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use super::record::{End, Record};
use super::{Check, ConnectionFields, Meter, Outcome, Path, Telemetry, lock};

/// Writes its `close` record when dropped, so no way out of a task can lose it. One that is
/// dropped without [`Connection::close`] was cut by shutdown.
pub(crate) struct Connection {
    telemetry: Arc<Telemetry>,
    shared: Arc<Shared>,
    ending: Ending,
}

enum Ending {
    Recorded(Outcome, Option<Arc<str>>),
    Probe,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Direction {
    /// From the client to the upstream.
    Up,
    Down,
}

/// The part that queued records and `/status` refer to.
pub(super) struct Shared {
    pub(super) id: u64,
    pub(super) run: Arc<str>,
    pub(super) began: Instant,
    pub(super) meter: Arc<Meter>,
    pub(super) facts: Mutex<ConnectionFields>,
    bytes: [AtomicU64; 2],
    bytes_known: AtomicBool,
    opened: AtomicBool,
}

impl Connection {
    pub(super) fn new(
        telemetry: &Arc<Telemetry>,
        meter: &Arc<Meter>,
        id: u64,
        facts: ConnectionFields,
    ) -> Self {
        let shared = Shared {
            id,
            run: telemetry.run.clone(),
            began: Instant::now(),
            meter: meter.clone(),
            facts: Mutex::new(facts),
            bytes: Default::default(),
            // No byte of a routed connection passes here; the kernel may or may not tell.
            bytes_known: AtomicBool::new(meter.path != Path::Route),
            opened: AtomicBool::new(false),
        };
        meter.active.inc();
        let ending = Ending::Recorded(Outcome::Shutdown, None);
        Self { telemetry: telemetry.clone(), shared: Arc::new(shared), ending }
    }

    /// Adds to what is known. Call it before [`Connection::open`].
    pub(crate) fn note(&self, edit: impl FnOnce(&mut ConnectionFields)) {
        edit(&mut lock(&self.shared.facts));
    }

    pub(crate) fn add_check(&self, check: Check) {
        self.note(|facts| {
            // Exact, since this is kept for as long as the connection lives.
            facts.checks.reserve_exact(1);
            facts.checks.push(check);
        });
    }

    /// The upstream is reached: writes the `open` record.
    pub(crate) fn open(&self) {
        self.publish(None);
    }

    pub(crate) fn moved(&self, direction: Direction, bytes: u64) {
        self.shared.bytes[direction as usize].fetch_add(bytes, Relaxed);
        self.shared.meter.bytes[direction as usize].inc_by(bytes);
    }

    /// For totals that the kernel counted.
    pub(crate) fn set_bytes(&self, up: u64, down: u64) {
        self.shared.bytes_known.store(true, Relaxed);
        for (direction, total) in [(Direction::Up, up), (Direction::Down, down)] {
            let counted = self.shared.bytes[direction as usize].load(Relaxed);
            self.moved(direction, total.saturating_sub(counted));
        }
    }

    /// `detail` says why, in words.
    pub(crate) fn close(mut self, outcome: Outcome, detail: Option<String>) {
        self.ending = Ending::Recorded(outcome, detail.map(Arc::from));
    }

    /// It was a bare port probe, which is counted and not recorded.
    pub(crate) fn close_as_probe(mut self) {
        self.ending = Ending::Probe;
    }

    fn publish(&self, end: Option<End>) {
        let mut failed = false;
        if !self.shared.opened.swap(true, Relaxed) {
            for check in &lock(&self.shared.facts).checks {
                self.shared.meter.count_check(check);
                failed |= check.failed();
            }
        }
        let record = Record { at: SystemTime::now(), of: self.shared.clone(), end };
        self.telemetry.publish(record, failed);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let meter = &self.shared.meter;
        meter.active.dec();
        match std::mem::replace(&mut self.ending, Ending::Probe) {
            Ending::Probe => drop(meter.probes.inc()),
            Ending::Recorded(outcome, detail) => {
                meter.outcomes[outcome as usize].inc();
                let lasted = self.shared.began.elapsed();
                self.publish(Some(End { outcome: Some(outcome), lasted, detail }));
            }
        }
    }
}

impl Shared {
    pub(super) fn bytes(&self) -> Option<[u64; 2]> {
        self.bytes_known.load(Relaxed).then(|| self.bytes.each_ref().map(|n| n.load(Relaxed)))
    }
}
