//! The signals that ask a command to end.

use nix::sys::signal::Signal;
use sidecar::{Error, Result};
use tokio::signal::unix::{self, SignalKind};

pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    has_had_one: bool,
}

impl Signals {
    /// From here on, neither kills the process.
    pub fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            has_had_one: false,
        })
    }

    pub async fn next(&mut self) -> Signal {
        let signal = tokio::select! {
            _ = self.interrupt.recv() => Signal::SIGINT,
            _ = self.terminate.recv() => Signal::SIGTERM,
        };
        self.has_had_one = true;
        signal
    }

    /// For work that a first signal would only ask for.
    pub async fn unless_repeated(&mut self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let mut work = std::pin::pin!(work);
        if !self.has_had_one {
            tokio::select! {
                outcome = &mut work => return outcome,
                _ = self.next() => {}
            }
        }
        self.unless_interrupted(work).await
    }

    pub async fn unless_interrupted<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            signal = self.next() => Err(Error::failed(format!(
                "interrupted by {signal}; a restore or an upload was left unfinished"
            ))),
        }
    }
}
