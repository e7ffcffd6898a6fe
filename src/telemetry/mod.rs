//! Records, metrics and logs. Nothing here ever blocks its caller on an output.

mod check;
mod connection;
pub(crate) mod log;
mod metrics;
mod outlet;
mod record;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use check::{Basis, Check, Verdict};
use connection::Shared;
pub(crate) use connection::{Connection, Direction};
pub(crate) use metrics::{Meter, Metrics};
use outlet::LineQueue;
use record::Record;
pub(crate) use record::{ConnectionFields, Outcome, Path};

pub(crate) use crate::config::CheckName;
use crate::config::RecordSink;

/// Enough for every connection of a full listener to close at once.
const MAX_QUEUED_RECORDS: usize = 16_384;
const RECENT_RECORDS: usize = 256;
const RECENT_FAILURES: usize = 32;

pub(crate) struct Telemetry {
    pub(crate) metrics: Metrics,
    /// Tells this process's connection ids from an earlier one's.
    pub(crate) run: Arc<str>,
    next_id: AtomicU64,
    to_stdout: AtomicBool,
    stdout: Arc<LineQueue<Record>>,
    books: Mutex<Books>,
}

/// What `/status` and `/records` show.
#[derive(Default)]
struct Books {
    live: BTreeMap<u64, Arc<Shared>>,
    recent: VecDeque<Record>,
    failures: VecDeque<Record>,
    refusals: VecDeque<Record>,
}

impl Telemetry {
    /// Starts the thread that writes records to standard output.
    pub(crate) fn start() -> io::Result<Arc<Self>> {
        let metrics = Metrics::new();
        let dropped = metrics.records_dropped.clone();
        Ok(Arc::new(Self {
            stdout: LineQueue::start("records", io::stdout(), MAX_QUEUED_RECORDS, dropped)?,
            run: format!("{:06x}", RandomState::new().hash_one(0) & 0xff_ffff).into(),
            next_id: AtomicU64::new(1),
            to_stdout: AtomicBool::new(true),
            books: Mutex::default(),
            metrics,
        }))
    }

    pub(crate) fn send_records(&self, sink: RecordSink) {
        self.to_stdout.store(sink == RecordSink::Stdout, Relaxed);
    }

    /// Begins a connection's account. Its `close` record is written when it is dropped.
    pub(crate) fn begin(
        self: &Arc<Self>,
        meter: &Arc<Meter>,
        facts: ConnectionFields,
    ) -> Connection {
        Connection::new(self, meter, self.next_id.fetch_add(1, Relaxed), facts)
    }

    /// The oldest `limit` open connections, shaped as records, and how many there are in all.
    pub(crate) fn live(&self, limit: usize) -> (Vec<serde_json::Value>, usize) {
        let books = lock(&self.books);
        let some: Vec<_> = books.live.values().take(limit).map(Record::so_far).collect();
        let total = books.live.len();
        drop(books);
        (some.iter().map(Record::to_value).collect(), total)
    }

    /// The latest connections that failed a check, oldest first.
    pub(crate) fn recent_failures(&self) -> Vec<serde_json::Value> {
        let failures = lock(&self.books).failures.clone();
        failures.iter().map(Record::to_value).collect()
    }

    /// The latest connections that were never relayed, oldest first.
    pub(crate) fn recent_refusals(&self) -> Vec<serde_json::Value> {
        let refusals = lock(&self.books).refusals.clone();
        refusals.iter().map(Record::to_value).collect()
    }

    /// The latest records, one a line, oldest first.
    pub(crate) fn recent_records(&self) -> Vec<u8> {
        let recent = lock(&self.books).recent.clone();
        let mut lines = Vec::new();
        recent.iter().for_each(|record| outlet::Line::write_to(record, &mut lines));
        lines
    }

    /// Lets the queue take the `close` record of every connection that is cut at shutdown.
    pub(crate) fn prepare_to_stop(&self) {
        self.stdout.make_room(lock(&self.books).live.len() + MAX_QUEUED_RECORDS);
    }

    /// Waits for the queued records, unless the output takes none for `patience`.
    pub(crate) fn flush(&self, patience: Duration) {
        self.stdout.flush(patience);
    }

    /// `failed` is set on a connection's first record only, so that it is listed once.
    fn publish(&self, record: Record, failed: bool) {
        let mut books = lock(&self.books);
        if record.end.is_none() {
            books.live.insert(record.of.id, record.of.clone());
        } else if books.live.remove(&record.of.id).is_none() {
            push_bounded(&mut books.refusals, RECENT_FAILURES, record.clone());
        }
        if failed {
            push_bounded(&mut books.failures, RECENT_FAILURES, record.clone());
        }
        push_bounded(&mut books.recent, RECENT_RECORDS, record.clone());
        drop(books);
        if self.to_stdout.load(Relaxed) {
            self.stdout.push(record);
        }
    }
}

fn push_bounded<T>(ring: &mut VecDeque<T>, limit: usize, item: T) {
    if ring.len() == limit {
        ring.pop_front();
    }
    ring.push_back(item);
}

/// Locks even after a panic elsewhere: none of these locks guards an invariant that one could break.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
