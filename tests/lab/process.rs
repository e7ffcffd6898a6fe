//! Running programs, to their end or in the background.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::sandbox::{ROOT, write};
use super::{eventually, eventually_some};

/// The path of a program that `scripts/tools.sh` fetched.
pub fn tool(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
        .join("target/tools/bin")
        .join(name);
    assert!(
        path.exists(),
        "{name} is missing. Run `make tools`, or scripts/tools.sh with the group that names it"
    );
    path
}

pub trait Run {
    /// Runs to the end, whatever the status.
    fn finish(&mut self) -> Finished;
    /// Runs to the end, which must be a success, and returns the standard output.
    fn run(&mut self) -> String;
    /// Starts in the background, with the output captured. `label` names it when a test fails.
    fn background(&mut self, label: &str) -> Process;
}

impl Run for Command {
    #[track_caller]
    fn finish(&mut self) -> Finished {
        let output = self.output().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        Finished {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    #[track_caller]
    fn run(&mut self) -> String {
        let finished = self.finish();
        assert!(
            finished.success(),
            "{self:?} ended with {:?}:\n{}{}",
            finished.code,
            finished.stdout,
            finished.stderr
        );
        finished.stdout
    }

    fn background(&mut self, label: &str) -> Process {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] =
            ["out", "err"].map(|stream| write(format!("{ROOT}/logs/{number}.{stream}"), ""));
        self.stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        let child = self.spawn().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        Process { label: label.to_owned(), child, stdout, stderr }
    }
}

#[derive(Debug)]
pub struct Finished {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn success(&self) -> bool {
        self.code == Some(0)
    }
}

/// A background process. Dropping it kills it, and shows its last output if the test is failing.
pub struct Process {
    label: String,
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        text(&fs::read(&self.stdout).unwrap())
    }

    pub fn stderr(&self) -> String {
        text(&fs::read(&self.stderr).unwrap())
    }

    /// After SIGSTOP or SIGKILL it waits, since each thread runs on until it notices.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().try_into().unwrap()), signal).unwrap();
        let states: &[&str] = match signal {
            Signal::SIGSTOP => &[") T ", ") Z "],
            Signal::SIGKILL => &[") Z "],
            _ => return,
        };
        eventually(&format!("{signal} halts every thread of {}", self.label), || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
            let mut stats =
                threads.filter_map(|it| fs::read_to_string(it.path().join("stat")).ok());
            stats.all(|stat| states.iter().any(|state| stat.contains(state)))
        });
    }

    pub fn is_running(&self) -> bool {
        // Read from /proc, since reaping needs `&mut` and would free the id for another process.
        fs::read_to_string(format!("/proc/{}/stat", self.pid()))
            .is_ok_and(|stat| !stat.contains(") Z "))
    }

    #[track_caller]
    pub fn assert_running(&self) {
        assert!(self.is_running(), "{} has exited", self.label);
    }

    #[track_caller]
    pub fn wait_exit(&mut self) -> ExitStatus {
        eventually_some(&format!("{} exits", self.label), || self.child.try_wait().unwrap())
    }

    /// Waits for `text` on either output.
    #[track_caller]
    pub fn wait_output(&self, text: &str) {
        eventually(&format!("{} prints {text:?}", self.label), || {
            let was_running = self.is_running();
            let found = self.stderr().contains(text) || self.stdout().contains(text);
            assert!(found || was_running, "{} exited without printing {text:?}", self.label);
            found
        });
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if !std::thread::panicking() {
            return;
        }
        for (stream, output) in [("stdout", self.stdout()), ("stderr", self.stderr())] {
            let lines: Vec<&str> = output.lines().collect();
            if !lines.is_empty() {
                eprintln!("---- {}: the end of its {stream}", self.label);
            }
            for line in &lines[lines.len().saturating_sub(8)..] {
                eprintln!("{line:.900}");
            }
        }
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
