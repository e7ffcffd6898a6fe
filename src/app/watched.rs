//! Tells when it is time to load the config again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::files::Files;

const POLL: Duration = Duration::from_millis(500);
/// A certificate and its key are written one after the other.
const SETTLE: Duration = Duration::from_millis(100);
/// Files that never hold still are loaded all the same, after this many tries.
const MAX_SETTLES: usize = 10;
/// The cause of a refusal, such as a busy port, can pass without any file changing.
const RETRY: Duration = Duration::from_secs(5);

pub(super) struct FileWatcher {
    files: Files,
    retry_at: Option<Instant>,
    retrying: bool,
    was_retry: bool,
}

impl FileWatcher {
    pub(super) fn new(files: Files) -> Self {
        Self { files, retry_at: None, retrying: false, was_retry: false }
    }

    /// After each load, with the files that it tried.
    pub(super) fn reset(&mut self, files: Files, loaded: bool) {
        let retry_at = (!loaded).then(|| Instant::now() + RETRY);
        *self = Self { files, retry_at, retrying: false, was_retry: self.retrying };
    }

    /// After a load that never came back. Only a change or a signal brings another.
    pub(super) async fn give_up(&mut self) {
        *self = Self::new(self.look().await);
    }

    /// Whether nobody asked for the last load.
    pub(super) fn was_retry(&self) -> bool {
        self.was_retry
    }

    pub(super) async fn changed(&mut self) {
        let mut seen = loop {
            sleep(POLL).await;
            let now = self.look().await;
            if now != self.files {
                break now;
            } else if self.retry_at.is_some_and(|at| at <= Instant::now()) {
                self.retrying = true;
                return;
            }
        };
        for _ in 0..MAX_SETTLES {
            sleep(SETTLE).await;
            if std::mem::replace(&mut seen, self.look().await) == seen {
                break;
            }
        }
    }

    /// On another thread, since a dead mount would hang this one, and SIGTERM with it.
    async fn look(&self) -> Files {
        let files = self.files.clone();
        let now = tokio::task::spawn_blocking(move || files.current()).await;
        now.unwrap_or_else(|_| self.files.clone())
    }
}
