//! Running COMMAND inside a turn.

use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use base::sys::process::{self, is_in_foreground};
use base::sys::signal::Signal;
use base::{Error, Result};
use supervisor::turn::WriteTurn;
use tokio::process::Child;

use super::Interruption;
use crate::checkout::{FENCE_VAR, Opened};
use crate::{cli, output};

/// How long a command gets between SIGTERM and SIGKILL.
const STOP_WAIT: Duration = Duration::from_secs(5);
const SIGNAL_LAG: Duration = Duration::from_millis(10);

/// Runs the command, and confirms what it committed however it ended.
pub async fn run(
    command: Command,
    opened: &Opened,
    turn: &WriteTurn,
    interruption: &mut Interruption,
) -> Result<ExitCode> {
    let status = match spawn(command, turn) {
        Ok(child) => Ok(attend(child, turn, interruption).await?),
        Err(error) => Err(error),
    };
    // The command may have left jobs in the background.
    let closed = turn.close_to_commands();
    let txid = interruption.confirm(opened, turn).await?;
    closed?;
    let status = status?;
    if io::stderr().is_terminal() {
        output::note(format!("Confirmed at TXID {txid}"));
    }
    Ok(cli::child_status(status))
}

pub fn cannot_run(command: &Command, cause: io::Error) -> Error {
    Error::failed(cause).during(format!("cannot run {}", command.get_program().display()))
}

fn spawn(mut command: Command, turn: &WriteTurn) -> Result<Child> {
    command.env(FENCE_VAR, turn.fence().to_string());
    let _inherited = process::inheritable(turn.lock_fd())?;
    let mut command = tokio::process::Command::from(command);
    command.spawn().map_err(|cause| cannot_run(command.as_std(), cause))
}

/// Waits for the command, passes signals on to it, and stops it if the lease is lost.
async fn attend(
    mut child: Child,
    turn: &WriteTurn,
    interruption: &mut Interruption,
) -> Result<ExitStatus> {
    loop {
        tokio::select! {
            biased;
            // First, so that a Ctrl-C that has ended the command does not also end its confirmation.
            signal = interruption.next() => match signal {
                // A shell or an editor may well go on after Ctrl-C.
                Signal::SIGINT if is_in_foreground() => {}
                Signal::SIGINT => send(&child, signal),
                _ => return stop(child).await,
            },
            status = child.wait() => {
                // A signal to the whole group reaches us both, but we may notice ours second.
                let status = status?;
                if !status.success() {
                    let _ = tokio::time::timeout(SIGNAL_LAG, interruption.next()).await;
                }
                return Ok(status);
            }
            lost = turn.lost() => {
                stop(child).await?;
                return Err(lost.during("the command was stopped"));
            }
        }
    }
}

async fn stop(mut child: Child) -> Result<ExitStatus> {
    send(&child, Signal::SIGTERM);
    if tokio::time::timeout(STOP_WAIT, child.wait()).await.is_err() {
        child.kill().await?;
    }
    Ok(child.wait().await?)
}

/// A child keeps its pid until it has been waited for.
fn send(child: &Child, signal: Signal) {
    if let Some(pid) = child.id() {
        process::send(pid, signal);
    }
}
