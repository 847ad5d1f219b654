//! The signals that ask a command to end.

use nix::sys::signal::Signal;
use sidecar::{Error, Result};
use tokio::signal::unix::{self, SignalKind};

pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
}

impl Signals {
    /// From here on, neither kills the process.
    pub fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
        })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::SIGINT,
            _ = self.terminate.recv() => Signal::SIGTERM,
        }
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
