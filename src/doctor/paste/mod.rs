//! Facts from text: logs, or a whole post with logs, tables, command lines and YAML among prose.
//!
//! Text is read once, a line at a time, and what is kept has a fixed bound. Most lines cost one
//! scan for [`Cue`]s, and a repeated rejection costs less than that.

mod cues;
mod flags;
mod lines;
mod logs;
mod members;
mod pairs;
mod scan;
mod tables;
mod tally;
#[cfg(test)]
mod tests;

use std::io::{self, Read};

use self::cues::{Cue, Cues};
use super::facts::Pasted;
use super::symptom::Event;
use crate::vips::Keepalived;

/// A message that was wrapped or pretty-printed is joined again, up to this many lines.
const MAX_PIECES: usize = 48;

/// What one whole line of a log shows.
pub(super) fn event_in(line: &str) -> Option<Event> {
    let line = lines::clean(line.as_bytes());
    let cues = Cues::of(&line);
    let mut tally = tally::Tally::default();
    if cues.is_of_interest() {
        tally.add(&lines::unescape(&line), cues, None);
    }
    tally.finish().pop()
}

#[derive(Default)]
pub(crate) struct Reader {
    tally: tally::Tally,
    tables: tables::Tables,
    flags: flags::Gatherer,
    members: members::Members,
    keepalived: Keepalived,
    /// The lines so far of a message that has not ended.
    unfinished: Vec<String>,
    saw_etcd_log: bool,
}

impl Reader {
    /// Takes in one file. Any bytes will do: the only errors are the input's own, and compression.
    pub(crate) fn read(&mut self, input: impl Read) -> io::Result<()> {
        let outcome = lines::each(input, |line| self.raw_line(line));
        self.finish_message();
        self.tables.start_node(None);
        outcome
    }

    pub(crate) fn finish(self) -> Pasted {
        let mut pasted = Pasted {
            notes: self.tally.notes(),
            unread_errors: self.tally.unread_errors(),
            events: self.tally.finish(),
            members: self.members.finish(),
            vips: self.keepalived.finish(),
            has_etcd_log: self.saw_etcd_log,
            ..Pasted::default()
        };
        self.tables.finish(&mut pasted);
        self.flags.finish(&mut pasted);
        pasted
    }

    fn raw_line(&mut self, raw: &[u8]) {
        if self.unfinished.is_empty() && self.tally.count_repeat(raw) {
            return;
        }
        let line = lines::clean(raw);
        let cues = Cues::of(&line);
        let is_awaited = !self.unfinished.is_empty()
            || self.keepalived.is_in_block()
            || self.flags.awaits_more();
        self.flags.next_line();
        self.saw_etcd_log |= cues.has(Cue::EtcdLog);
        if !cues.is_of_interest() && !is_awaited && line != "{" {
            return;
        }
        let line = lines::unescape(&line);
        // A whole post can arrive as one JSON string.
        if memchr::memchr_iter(b'\n', line.as_bytes()).nth(1).is_some() {
            line.lines().for_each(|line| self.line(line, Cues::of(line), None));
        } else {
            self.line(&line, cues, Some(raw));
        }
    }

    fn line(&mut self, line: &str, cues: Cues, raw: Option<&[u8]>) {
        let line = line.trim_start_matches("> ").trim_start_matches('>');
        let is_log = scan::clock(line.as_bytes()).is_some();
        self.message(line, cues, is_log, raw);
        if cues.has(Cue::MemberList) {
            self.members.line(line);
        }
        if cues.has(Cue::Startup)
            || (!is_log && (cues.has(Cue::Setting) || self.flags.awaits_more()))
        {
            self.flags.line(line, cues);
        }
        if !is_log && (cues.has(Cue::Keepalived) || self.keepalived.is_in_block()) {
            self.keepalived.line(line);
        }
        if cues.has(Cue::Network) {
            self.tables.line(line);
        }
    }

    /// Gives whole log messages to the tally.
    fn message(&mut self, line: &str, cues: Cues, is_log: bool, raw: Option<&[u8]>) {
        if !self.unfinished.is_empty() {
            let is_pretty = self.unfinished[0] == "{";
            let starts_another = match is_pretty {
                true => !line.starts_with([' ', '}']),
                false => is_log || logs::starts_message(cues) || line.trim().is_empty(),
            };
            if !starts_another && self.unfinished.len() < MAX_PIECES {
                self.unfinished.push(line.to_owned());
                if logs::is_whole(&self.unfinished[0], line) {
                    self.finish_message();
                }
                return;
            }
            self.finish_message();
        }
        let is_long = logs::starts_message(cues) || cues.has(Cue::JoinRefused);
        if line == "{" || (is_long && !logs::is_whole(line, line)) {
            self.unfinished.push(line.to_owned());
        } else if !self.tally.add(line, cues, raw) {
            match logs::may_go_on(line, cues) {
                true => self.unfinished.push(line.to_owned()),
                false => self.tally.pass_over(line, cues),
            }
        }
    }

    /// A terminal breaks a line anywhere, and mail at a space that it then drops.
    fn finish_message(&mut self) {
        let pieces = std::mem::take(&mut self.unfinished);
        let Some((_, full)) = pieces.split_last() else { return };
        let width = |piece: &String| piece.chars().count();
        let is_cut_evenly = full.iter().all(|piece| width(piece) == width(&pieces[0]));
        let glues = if is_cut_evenly { ["", " "] } else { [" ", ""] };
        let messages = glues.iter().take(pieces.len()).map(|glue| pieces.join(glue));
        for message in messages {
            let cues = Cues::of(&message);
            if self.tally.add(&message, cues, None) {
                if cues.has(Cue::MemberList) {
                    self.members.line(&message);
                }
                return;
            }
        }
        let message = pieces.concat();
        self.tally.pass_over(&message, Cues::of(&message));
    }
}
