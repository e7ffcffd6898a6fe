//! Runs another program to its end.

use std::process::{Command, Stdio};

use super::error::CommandError;

/// Its standard output.
pub(super) fn run(command: &mut Command) -> Result<String, CommandError> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        Ok(output) => {
            let said = String::from_utf8_lossy(&output.stderr);
            let said = said.lines().next().map_or_else(|| output.status.to_string(), str::to_owned);
            Err(CommandError::Failed { program, said })
        }
        Err(cause) => Err(CommandError::NotStarted { program, cause }),
    }
}
