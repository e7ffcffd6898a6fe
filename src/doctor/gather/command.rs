//! Runs another program with limits on its time and its output.

use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

const MAX_STDERR: u64 = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    #[error("cannot run {program}: {cause}")]
    NotRun { program: String, cause: io::Error },
    #[error("no answer within {} s", .0.as_secs())]
    TimedOut(Duration),
    /// With the last line of its standard error.
    #[error("{message}")]
    Failed { code: Option<i32>, message: String },
}

/// The standard output. A program that writes more than `max_bytes` is stopped there.
pub(super) fn output(
    command: &mut Command,
    time_limit: Duration,
    max_bytes: u64,
) -> Result<Vec<u8>, CommandError> {
    let program = command.get_program().to_string_lossy().into_owned();
    let not_run = |cause| CommandError::NotRun { program: program.clone(), cause };
    let deadline = Instant::now() + time_limit;
    // A file, since ssh's shared connection would keep a pipe open long after ssh has ended.
    let mut stderr = tempfile::tempfile().map_err(not_run)?;
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(stderr.try_clone().map_err(not_run)?);
    let mut child = command.spawn().map_err(not_run)?;
    let (sender, receiver) = mpsc::channel();
    let stdout = child.stdout.take();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = stdout.map(|stdout| stdout.take(max_bytes).read_to_end(&mut bytes));
        sender.send(bytes)
    });
    let bytes = receiver.recv_timeout(time_limit);
    let is_full = bytes.as_ref().is_ok_and(|bytes| bytes.len() as u64 == max_bytes);
    while !is_full && Instant::now() < deadline && matches!(child.try_wait(), Ok(None)) {
        thread::sleep(Duration::from_millis(5));
    }
    let status = child.try_wait().ok().flatten();
    let _ = (child.kill(), child.wait());
    match (bytes, status) {
        (Ok(bytes), _) if is_full => Ok(bytes),
        (Ok(bytes), Some(status)) if status.success() => Ok(bytes),
        (_, Some(status)) if !status.success() => {
            let mut said = Vec::new();
            let _ = stderr.rewind().and_then(|()| stderr.take(MAX_STDERR).read_to_end(&mut said));
            let said = String::from_utf8_lossy(&said);
            let mut lines = said.lines().map(str::trim).filter(|line| !line.is_empty());
            // sourcepin's own error is followed by its usage.
            let line = lines.clone().find(|it| it.starts_with("error:")).or(lines.next_back());
            let message =
                line.map_or_else(|| format!("{program} ended with {status}"), str::to_owned);
            Err(CommandError::Failed { code: status.code(), message })
        }
        _ => Err(CommandError::TimedOut(time_limit)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(script: &str, time_limit: Duration) -> Result<Vec<u8>, CommandError> {
        output(Command::new("sh").args(["-c", script]), time_limit, 8)
    }

    #[test]
    fn a_program_is_stopped_at_either_limit_and_its_error_is_kept() {
        let long = Duration::from_secs(60);
        assert_eq!(run("echo a", long).unwrap(), b"a\n");
        assert_eq!(run("exec yes", long).unwrap(), b"y\ny\ny\ny\n");
        assert_eq!(run("echo a >&2; echo b >&2; exit 3", long).unwrap_err().to_string(), "b");
        let late = run("exec sleep 600", Duration::from_millis(50));
        assert!(matches!(late, Err(CommandError::TimedOut(_))), "{late:?}");
    }
}
