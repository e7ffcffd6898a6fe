//! Reads the files that make up a configuration, and remembers them so that a change is noticed.

use std::fs::{self, DirEntry, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use crate::text::decode;

/// The largest config, manifest or certificate file.
pub(crate) const MAX_FILE: u64 = 1 << 20;

/// Every path that was asked for, present or not, as it was when it was read.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Files {
    seen: Vec<(PathBuf, Option<Stamp>)>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", crate::text::path(path))]
pub(crate) struct FileError {
    pub(crate) path: PathBuf,
    pub(crate) cause: io::Error,
}

impl Files {
    /// The file's bytes, up to [`MAX_FILE`].
    pub(crate) fn read(&mut self, path: &Path) -> Result<Vec<u8>, FileError> {
        self.read_up_to(path, MAX_FILE)
    }

    pub(crate) fn read_up_to(&mut self, path: &Path, limit: u64) -> Result<Vec<u8>, FileError> {
        // Stamped before the read, so that a write during it counts as a change.
        if !self.includes(path) {
            self.seen.push((path.to_owned(), Stamp::of(path)));
        }
        read_bounded(path, limit).map_err(|cause| FileError { path: path.to_owned(), cause })
    }

    /// The file as text: UTF-8 or, given a byte-order mark, UTF-16. Lines end in `\n`.
    pub(crate) fn read_text(&mut self, path: &Path) -> Result<String, FileError> {
        decode(&self.read(path)?).map_err(|cause| FileError { path: path.to_owned(), cause })
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.seen.iter().map(|(path, _)| path.as_path())
    }

    pub(crate) fn includes(&self, path: &Path) -> bool {
        self.seen.iter().any(|(seen, _)| seen == path)
    }

    /// The same paths as they are now. It differs from `self` if any of them has changed.
    ///
    /// Comparing what each path resolves to catches a write, a rename and a symlink swap at any
    /// depth alike, which inotify would need a watch on every parent for.
    pub(crate) fn current(&self) -> Self {
        Self { seen: self.seen.iter().map(|(path, _)| (path.clone(), Stamp::of(path))).collect() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Stamp {
    file: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let meta = path.metadata().ok().filter(Metadata::is_file)?;
        Some(Self {
            file: (meta.dev(), meta.ino()),
            size: meta.size(),
            changed: (meta.ctime(), meta.ctime_nsec()),
        })
    }
}

/// What can be listed of a folder: nothing, if it is absent or closed.
pub(crate) fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn read_bounded(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Opening a FIFO with no writer would hang for ever. Once it is open, reads may block, so
    // that `--config <(command)` works.
    let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_SETFL(OFlag::empty()))?;
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let cause = format!("it is larger than the limit of {} MiB", limit >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn notices_a_file_appearing_and_a_directory_symlink_swap() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name: &str| dir.path().join(name);
        for version in ["a", "b"] {
            fs::create_dir(at(version)).unwrap();
            fs::write(at(version).join("f"), "same").unwrap();
        }
        let mut files = Files::default();
        assert!(files.read(&at("live/f")).is_err());
        assert_eq!(files.current(), files);

        symlink("a", at("live")).unwrap();
        let first = files.current();
        assert_ne!(first, files);

        symlink("b", at("next")).unwrap();
        fs::rename(at("next"), at("live")).unwrap();
        assert_ne!(first.current(), first);
    }
}
