//! Counts symptoms in bounded memory, and forgets outages that the log shows to be over.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::cues::{Cue, Cues};
use super::{logs, scan};
use crate::doctor::symptom::{Event, Symptom};
use crate::text::Escaped;

/// For each kind of symptom, so that a flood of one cannot hide another.
const MAX_OF_A_KIND: usize = 64;
const MAX_TIMES: usize = 64;
const MAX_EVIDENCE: usize = 240;
const MAX_REMEMBERED: usize = 2048;
const MAX_REMEMBERED_LENGTH: usize = 2048;
const MAX_FATAL: usize = 3;
const MAX_PEERS: usize = 256;
/// A peer's prober goes on reporting it for a few rounds after it is back.
const ECHOES: u64 = 4;

static REJECTED: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("rejected connection"));

#[derive(Default)]
pub(super) struct Tally {
    events: Vec<Event>,
    places: HashMap<Symptom, usize>,
    kinds: HashMap<Discriminant<Symptom>, usize>,
    left_out: u64,
    /// How many rejections were not understood, and the first.
    unread: Option<(u64, String)>,
    /// The last few different fatal lines that were not understood.
    fatal: Vec<String>,
    /// Rejections as they were written, less the time and the port, and their events' places.
    remembered: HashMap<Vec<u8>, Option<usize>>,
    key: Vec<u8>,
    peers: HashMap<u64, Peer>,
}

#[derive(Default)]
struct Peer {
    events: Vec<usize>,
    came_back: bool,
}

impl Tally {
    /// Counts the line if it repeats a rejection, which saves parsing it.
    pub(super) fn count_repeat(&mut self, raw: &[u8]) -> bool {
        if self.remembered.is_empty() || !self.make_key(raw) {
            return false;
        }
        let Some(&place) = self.remembered.get(&self.key) else { return false };
        self.count(place, raw);
        true
    }

    /// Whether the message shows a symptom. `raw` is the line as written, if it is the whole message.
    pub(super) fn add(&mut self, message: &str, cues: Cues, raw: Option<&[u8]>) -> bool {
        if cues.has(Cue::Recovered) {
            self.recover(message);
        }
        let Some(symptom) = logs::symptom(message, cues) else { return false };
        let is_outage = matches!(symptom, Symptom::Unreachable(..) | Symptom::Dropped(_));
        let place = self.place_of(symptom, message);
        self.count(place, message.as_bytes());
        if let Some(place) = place.filter(|_| is_outage && cues.has(Cue::PeerDial))
            && let Some(peer) = self.peer(message).filter(|peer| !peer.events.contains(&place))
        {
            peer.events.push(place);
        }
        if raw.is_some_and(|raw| cues.has(Cue::Rejected) && self.make_key(raw)) {
            if self.remembered.len() == MAX_REMEMBERED {
                self.remembered.clear();
            }
            self.remembered.insert(self.key.clone(), place);
        }
        true
    }

    /// Keeps track of rejections and fatal lines that show no symptom, so that they are not taken for health.
    pub(super) fn pass_over(&mut self, message: &str, cues: Cues) {
        if cues.has(Cue::Rejected) && scan::clock(message.as_bytes()).is_some() {
            self.unread.get_or_insert_with(|| (0, excerpt(message))).0 += 1;
        } else if cues.has(Cue::Fatal) {
            let line = excerpt(message);
            self.fatal.retain(|earlier| *earlier != line);
            if self.fatal.len() == MAX_FATAL {
                self.fatal.remove(0);
            }
            self.fatal.push(line);
        }
    }

    pub(super) fn unread_errors(&self) -> u64 {
        self.unread.as_ref().map_or(0, |(count, _)| *count) + self.fatal.len() as u64
    }

    pub(super) fn notes(&self) -> Vec<String> {
        let unread = self.unread.iter().map(|(count, first)| {
  format!("Rejections that are cut short (try `journalctl --no-pager`) or have a cause with no finding: {count}. The first: {}", Escaped(first))
 });
        let left_out = (self.left_out > 0).then(|| {
            format!(
                "{} lines went uncounted: the text has too many different faults.",
                self.left_out
            )
        });
        let fatal = self
            .fatal
            .iter()
            .map(|line| format!("This fatal line was not understood: {}", Escaped(line)));
        unread.chain(fatal).chain(left_out).collect()
    }

    pub(super) fn finish(mut self) -> Vec<Event> {
        for place in self.peers.values().filter(|peer| peer.came_back).flat_map(|peer| &peer.events)
        {
            if self.events[*place].count <= ECHOES {
                self.events[*place].count = 0;
            }
        }
        self.events.retain(|event| event.count > 0);
        self.events
    }

    fn make_key(&mut self, raw: &[u8]) -> bool {
        let Some(start) = REJECTED.find(raw) else { return false };
        let tail = &raw[start..];
        let port = memchr::memchr_iter(b':', tail).find_map(|colon| {
            let digits = tail[colon + 1..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            let end = colon + 1 + digits;
            (digits > 0 && matches!(tail.get(end), Some(b'"' | b'\\'))).then_some(colon..end)
        });
        let Some(port) = port.filter(|_| tail.len() <= MAX_REMEMBERED_LENGTH) else { return false };
        // Docker's wrapping puts a time at the end.
        let rest = &tail[port.end..];
        let wrapping =
            raw.starts_with(b"{\"log\"").then(|| memchr::memmem::rfind(rest, b"\"time\""));
        self.key.clear();
        self.key.extend_from_slice(&tail[..port.start]);
        self.key.extend_from_slice(&rest[..wrapping.flatten().unwrap_or(rest.len())]);
        true
    }

    fn place_of(&mut self, symptom: Symptom, message: &str) -> Option<usize> {
        if let Some(place) = self.places.get(&symptom) {
            return Some(*place);
        }
        let alike = self.kinds.entry(discriminant(&symptom)).or_default();
        if *alike == MAX_OF_A_KIND {
            return None;
        }
        *alike += 1;
        self.places.insert(symptom.clone(), self.events.len());
        self.events.push(Event { count: 0, ..Event::once(symptom, excerpt(message)) });
        Some(self.events.len() - 1)
    }

    fn count(&mut self, place: Option<usize>, line: &[u8]) {
        let Some(event) = place.map(|place| &mut self.events[place]) else {
            return self.left_out += 1;
        };
        event.count += 1;
        if let Symptom::HungUp(_) = event.symptom {
            if event.times.len() == MAX_TIMES {
                event.times.pop_front();
            }
            event.times.extend(scan::clock(line));
        }
    }

    /// A refused dialler also calls its peers active, as their dials to it succeed. So only an
    /// unreachable peer is cleared by that.
    fn recover(&mut self, message: &str) {
        let Some(peer) = self.peer(message) else { return };
        peer.came_back = true;
        for place in peer.events.clone() {
            if let Symptom::Unreachable(..) = self.events[place].symptom {
                self.events[place].count = 0;
            }
        }
    }

    fn peer(&mut self, message: &str) -> Option<&mut Peer> {
        let id = logs::peer_id(message)?;
        let has_room = self.peers.len() < MAX_PEERS || self.peers.contains_key(&id);
        has_room.then(|| self.peers.entry(id).or_default())
    }
}

/// The message without its prefixes, and with the middle cut out of a long one.
fn excerpt(message: &str) -> String {
    let starts = ["\"msg\":", " | ", "]: ", "grpc: ", "msg="];
    let rest = starts.into_iter().find_map(|start| scan::after(message, start));
    let text = rest.filter(|rest| rest.len() > 30).unwrap_or(message);
    let text: Vec<char> = text.split_whitespace().collect::<Vec<_>>().join(" ").chars().collect();
    match text.len() > MAX_EVIDENCE {
        true => text[..MAX_EVIDENCE / 2]
            .iter()
            .chain(&[' ', '…', ' '])
            .chain(&text[text.len() - MAX_EVIDENCE / 2..])
            .collect(),
        false => text.into_iter().collect(),
    }
}
