//! Running COMMAND inside a turn.

use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use base::sys::process::{self, is_in_foreground};
use base::sys::signal::Signal;
use base::{Code, Commits, Context, Error, Result, Txid};
use datastore::undo::Undo;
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
    all_or_nothing: bool,
    interruption: &mut Interruption,
) -> Result<ExitCode> {
    command.envs(opened.variables());
    if let Some(fence) = opened.enclosing_turn()? {
        if all_or_nothing {
            return Err(Error::usage(
                "--all-or-nothing needs a turn of its own, so it cannot run inside a `write`",
            )
            .with_hint("give the flag to the outermost `write` only"));
        }
        let status = attend(spawn(command)?, std::future::pending(), interruption).await?;
        return opened.check_still_inside(fence).map(|()| cli::child_status(status));
    }
    let turn = interruption.begin(opened).await?;
    command.env(FENCE_VAR, turn.ready.fence.to_string());
    let outcome = match all_or_nothing {
        true => run_or_go_back(command, opened, &turn, interruption).await,
        false => turn.publishing(run_and_confirm(command, opened, &turn, interruption)).await,
    };
    turn.release().await;
    outcome.map(cli::child_status)
}

/// Confirms what the command committed, however it ended.
async fn run_and_confirm(
    command: Command,
    opened: &Opened,
    turn: &WriteTurn,
    interruption: &mut Interruption,
) -> Result<ExitStatus> {
    let status = match spawn_in(turn, command) {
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
    } else {
        note_confirmed(txid);
    }
    Ok(status)
}

/// Confirms what the command committed only if it succeeds.
async fn run_or_go_back(
    command: Command,
    opened: &Opened,
    turn: &WriteTurn,
    interruption: &mut Interruption,
) -> Result<ExitStatus> {
    let prepared = unless_interrupted(opened.shown(turn.prepare_to_go_back()), interruption).await;
    if let Err(error) = prepared {
        let _ = turn.close_to_commands();
        return Err(error.during("the command was not run"));
    }
    let ended = async { attend(spawn_in(turn, command)?, turn.lost(), interruption).await }.await;
    let ended =
        turn.close_to_commands().and(ended).and_then(|status| match interruption.received {
            // A shell goes on after Ctrl-C, so at a terminal the command's status decides.
            Some(Signal::SIGINT) if is_in_foreground() => Ok(status),
            // A command that tidies up on a signal may exit with 0, although it has not finished.
            Some(_) if status.success() => {
                Err(Error::of(Code::TurnCancelled, "the command was stopped"))
            }
            _ => Ok(status),
        });
    if ended.as_ref().is_ok_and(ExitStatus::success) {
        Undo::forget(&opened.checkout.copy)?;
        note_confirmed(interruption.confirm(opened, turn).await?);
        return ended;
    }
    let cause = ended.as_ref().map_or(String::new(), |it| format!("the command failed ({it}); "));
    let copy = match unless_interrupted(opened.shown(turn.go_back()), interruption).await {
        Ok(()) => "the copy has gone back".into(),
        Err(error) => format!("the copy goes back at its next turn, not now: {error}"),
    };
    output::note(format!("Warning: {cause}nothing of the command was published, and {copy}"));
    ended.map_err(|error| error.with_commits(Commits::NothingWritten))
}

async fn unless_interrupted(
    step: impl Future<Output = Result<()>>,
    interruption: &mut Interruption,
) -> Result<()> {
    tokio::select! {
        biased;
        cancelled = interruption.cancelled() => Err(cancelled),
        done = step => done,
    }
}

fn note_confirmed(txid: Txid) {
    if io::stderr().is_terminal() {
        output::note(format!("Confirmed at TXID {txid}"));
    }
}

/// The command inherits the lock on the copy.
fn spawn_in(turn: &WriteTurn, command: Command) -> Result<Child> {
    let _lock = process::inheritable(turn.lock_file())?;
    spawn(command)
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
