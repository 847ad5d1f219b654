//! The steps of a write turn that a signal may cut short.

use std::process::ExitCode;

use base::sys::signal::{Signal, Signals};
use base::{Code, Error, Result, Txid};
use supervisor::turn::WriteTurn;

use crate::checkout::Opened;
use crate::cli::{self, Dialect};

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

    pub async fn begin(&mut self, opened: &Opened) -> Result<WriteTurn> {
        let mut begin = std::pin::pin!(opened.begin_write());
        tokio::select! {
            biased;
            _ = self.next() => opened.options.cancel.cancel(),
            turn = &mut begin => return turn,
        }
        begin.await?.release().await;
        Err(Error::of(Code::TurnCancelled, "interrupted; nothing was written"))
    }

    /// A signal gives up on the confirmation. The commits stay in the copy for its next turn.
    pub async fn confirm(&mut self, opened: &Opened, turn: &WriteTurn) -> Result<Txid> {
        let confirm = async {
            tokio::select! {
                biased;
                confirmed = turn.confirm() => confirmed,
                _ = self.next() => Err(
                    Error::of(Code::ReplicationUnconfirmed, "interrupted: the commits are saved locally, but unconfirmed")
                        .with_hint("run `write` on this copy again before another checkout writes")
                ),
            }
        };
        opened.shown(confirm).await
    }
}
