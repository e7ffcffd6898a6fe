//! Tells whether a program is in the middle of rewriting a file in place.
//!
//! The first half of a config is often valid on its own, and would switch off what the second
//! half holds. inotify reports each write and each close, so a file is unfinished between the two.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

/// A writer that has been silent for this long is taken to have finished. Some never close.
pub(super) const MAX_PAUSE: Duration = Duration::from_secs(60);
const WRITTEN: AddWatchFlags = AddWatchFlags::IN_MODIFY;
const FINISHED: AddWatchFlags =
    AddWatchFlags::IN_CLOSE_WRITE.union(AddWatchFlags::IN_MOVED_TO).union(AddWatchFlags::IN_DELETE);

/// A watch on a file, or a watch on its folder with its name.
type EventSource = (WatchDescriptor, Option<OsString>);

pub(super) struct OpenWriters {
    inotify: Inotify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    paths: HashMap<EventSource, PathBuf>,
    /// When each unfinished file was last written to.
    unfinished: HashMap<PathBuf, Instant>,
    writes: u64,
}

impl OpenWriters {
    pub(super) fn new() -> nix::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        Ok(Self { inotify, state: Mutex::default() })
    }

    /// From now on, follows these paths and no others. It can block on a dead mount.
    pub(super) fn follow<'a>(&self, paths: impl Iterator<Item = &'a Path>) {
        let watch = |path: &Path| self.inotify.add_watch(path, WRITTEN | FINISHED).ok();
        let mut followed = HashMap::new();
        for path in paths {
            let Ok(path) = path.canonicalize().or_else(|_| std::path::absolute(path)) else {
                continue;
            };
            // The folder shows a file that is made anew. The file shows a write through a bind mount.
            let name = path.file_name().map(OsString::from);
            let in_folder = path.parent().and_then(watch).map(|folder| (folder, name));
            let itself = path.is_file().then(|| watch(&path)).flatten().map(|file| (file, None));
            followed.extend(in_folder.into_iter().chain(itself).map(|it| (it, path.clone())));
        }
        let mut state = self.read_events();
        state.unfinished.retain(|path, _| followed.values().any(|kept| kept == path));
        for (old, _) in state.paths.keys() {
            if followed.keys().all(|(kept, _)| kept != old) {
                let _ = self.inotify.rm_watch(*old);
            }
        }
        state.paths = followed;
    }

    /// A file that has been written to, and not closed since.
    pub(super) fn unfinished(&self) -> Option<PathBuf> {
        let mut state = self.read_events();
        state.unfinished.retain(|_, written| written.elapsed() < MAX_PAUSE);
        state.unfinished.keys().min().cloned()
    }

    /// A count that grows with each write to a followed file.
    pub(super) fn writes(&self) -> u64 {
        self.read_events().writes
    }

    fn read_events(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        // The kernel's queue holds 16384 events. The bound keeps a busy folder from holding us here.
        for event in std::iter::from_fn(|| self.inotify.read_events().ok()).flatten().take(1 << 15)
        {
            let Some(path) = state.paths.get(&(event.wd, event.name)).cloned() else { continue };
            if event.mask.intersects(FINISHED) {
                state.unfinished.remove(&path);
            } else if event.mask.intersects(WRITTEN) {
                state.unfinished.insert(path, Instant::now());
                state.writes += 1;
            }
        }
        state
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_is_unfinished_from_its_first_write_until_it_is_closed_or_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let [path, other] =
            ["f", "other"].map(|name| dir.path().canonicalize().unwrap().join(name));
        let writers = OpenWriters::new().unwrap();
        writers.follow([&*path].into_iter());
        let mut unrelated = File::create(&other).unwrap();
        unrelated.write_all(b"x").unwrap();
        assert_eq!(writers.unfinished(), None);

        let mut file = File::create(&path).unwrap();
        file.write_all(b"x").unwrap();
        assert_eq!(writers.unfinished(), Some(path.clone()));
        drop(file);
        lab::eventually("the close is seen", || writers.unfinished().is_none());

        let _truncating = File::create(&path).unwrap();
        assert_eq!(writers.unfinished(), Some(path.clone()));
        fs::rename(other, path).unwrap();
        assert_eq!(writers.unfinished(), None);
    }
}
