//! Running COMMAND inside a turn.

use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use base::sys::process::{self, is_in_foreground};
use base::sys::signal::Signal;
use base::{Commits, Context, Error, Result};
use supervisor::turn::WriteTurn;
use tokio::process::Child;

use crate::checkout::{FENCE_VAR, Opened};
use crate::interruption::Interruption;
use crate::{cli, output};

/// How long a command gets between SIGTERM and SIGKILL.
const STOP_WAIT: Duration = Duration::from_secs(5);
const SIGNAL_LAG: Duration = Duration::from_millis(10);

pub async fn run(
    mut command: Command,
    opened: &Opened,
    interruption: &mut Interruption,
) -> Result<ExitCode> {
    command.envs(opened.variables());
    if let Some(fence) = opened.enclosing_turn()? {
        let status = attend(spawn(command)?, std::future::pending(), interruption).await?;
        return opened.check_still_inside(fence).map(|()| cli::child_status(status));
    }
    let turn = interruption.begin(opened).await?;
    let outcome = turn.publishing(run_and_confirm(command, opened, &turn, interruption)).await;
    turn.release().await;
    outcome.map(cli::child_status)
}

/// Confirms what the command committed, however it ended.
async fn run_and_confirm(
    mut command: Command,
    opened: &Opened,
    turn: &WriteTurn,
    interruption: &mut Interruption,
) -> Result<ExitStatus> {
    command.env(FENCE_VAR, turn.ready.fence.to_string());
    let child = process::inheritable(turn.lock_file())
        .map_err(Error::from)
        .and_then(|_lock| spawn(command));
    let status = match child {
        Ok(child) => match attend(child, turn.lost(), interruption).await {
            Err(cause) => return Err(turn.unfinished(cause).await),
            status => status,
        },
        Err(error) => Err(error),
    };
    // The command may have left jobs in the background.
    let closed = turn.close_to_commands();
    let txid = interruption.confirm(opened, turn).await?;
    let status = closed.and(status)?;
    if !status.success() && turn.has_committed().await {
        output::note(format!("Warning: the command failed ({status}); {}", Commits::Acknowledged));
    } else if io::stderr().is_terminal() {
        output::note(format!("Confirmed at TXID {txid}"));
    }
    Ok(status)
}

fn spawn(command: Command) -> Result<Child> {
    let mut command = tokio::process::Command::from(command);
    command.spawn().during(|| format!("cannot run {}", command.as_std().get_program().display()))
}

/// Waits for the command and passes signals on to it. If `lost` resolves, it stops the command.
async fn attend(
    mut child: Child,
    lost: impl Future<Output = Error>,
    interruption: &mut Interruption,
) -> Result<ExitStatus> {
    let mut lost = std::pin::pin!(lost);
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
            lost = &mut lost => {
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
