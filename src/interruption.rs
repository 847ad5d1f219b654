//! The steps of a write turn that a signal may cut short.

use std::process::ExitCode;

use base::sys::signal::{Signal, Signals};
use base::{Code, Commits, Error, Result, Txid};
use datastore::Fence;
use supervisor::turn::WriteTurn;

use crate::checkout::Opened;
use crate::cli::{self, Dialect};
use crate::output;

/// Ctrl-C, SIGTERM and SIGHUP, which must end a turn in good order.
pub struct Interruption {
    signals: Signals,
    pub received: Option<Signal>,
}

impl Interruption {
    pub fn listen() -> Result<Self> {
        Ok(Self { signals: Signals::listen()?.and_hangup()?, received: None })
    }

    /// A turn that a signal has cancelled ends with that signal's status.
    pub fn conclude(self, outcome: Result<ExitCode>) -> Result<ExitCode> {
        match (outcome, self.received) {
            (Err(error), Some(signal)) if error.has_code(Code::TurnCancelled) => {
                cli::report(&error, Dialect::Own);
                Ok(cli::signal_status(signal as i32))
            }
            (outcome, _) => outcome,
        }
    }

    pub async fn next(&mut self) -> Signal {
        *self.received.insert(self.signals.next().await)
    }

    /// Resolves at the next signal.
    pub async fn cancelled(&mut self) -> Error {
        self.next().await;
        Error::of(Code::TurnCancelled, "interrupted")
    }

    pub async fn begin(&mut self, opened: &Opened) -> Result<WriteTurn> {
        let begin = WriteTurn::begin(opened.checkout.clone(), opened.options.clone());
        let mut begin = std::pin::pin!(opened.shown(begin));
        let cancelled = tokio::select! {
            biased;
            cancelled = self.cancelled() => cancelled,
            turn = &mut begin => return turn,
        };
        // Dropping `begin` could leave a lease behind, so it is asked to end by itself.
        opened.options.cancel.cancel();
        begin.await?.release().await;
        Err(cancelled.with_commits(Commits::NothingWritten))
    }

    /// A signal gives up on the confirmation. The commits stay in the copy for its next turn.
    pub async fn confirm(&mut self, opened: &Opened, turn: &WriteTurn) -> Result<Txid> {
        let confirm = async {
            tokio::select! {
                biased;
                confirmed = turn.confirm() => return confirmed,
                _ = self.next() => {}
            }
            Err(turn.unconfirmed(Error::failed("interrupted")).await)
        };
        opened.shown(confirm).await
    }
}

/// Runs work of this process in a write turn, and prints its result only once that is acknowledged.
/// Inside a `write`, that turn does the acknowledging.
pub async fn write_and_print(
    opened: &Opened,
    work: impl AsyncFnOnce(Fence) -> Result<String>,
) -> Result<ExitCode> {
    let print = |result| output::line(result).map(|()| ExitCode::SUCCESS);
    if let Some(fence) = opened.enclosing_turn()? {
        let result = work(fence).await?;
        return opened.check_still_inside(fence).and_then(|()| print(result));
    }
    let mut interruption = Interruption::listen()?;
    let outcome = async {
        let turn = interruption.begin(opened).await?;
        let outcome =
            turn.publishing(work_and_confirm(opened, &turn, &mut interruption, work)).await;
        turn.release().await;
        print(outcome?)
    };
    let outcome = outcome.await;
    interruption.conclude(outcome)
}

async fn work_and_confirm(
    opened: &Opened,
    turn: &WriteTurn,
    interruption: &mut Interruption,
    work: impl AsyncFnOnce(Fence) -> Result<String>,
) -> Result<String> {
    let ended = tokio::select! {
        biased;
        done = work(turn.ready.fence) => Ok(done),
        lost = turn.lost() => Err(lost),
        cancelled = interruption.cancelled() => Err(cancelled),
    };
    let closed = turn.close_to_commands();
    let done = match ended {
        Ok(done) => done,
        Err(cause) => return Err(turn.unconfirmed(cause).await),
    };
    // Work that fails may have committed a part, as a long `gc` does.
    match (done, interruption.confirm(opened, turn).await) {
        (Ok(result), confirmed) => confirmed.and(closed).map(|()| result),
        (Err(error), _) if !turn.has_committed().await => Err(error),
        (Err(error), Ok(_)) => Err(error.with_commits(Commits::Acknowledged)),
        (Err(error), Err(unconfirmed)) => Err(Error { commits: unconfirmed.commits, ..error }),
    }
}
