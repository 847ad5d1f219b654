//! The signals that ask a command to end.

pub use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

use crate::{Error, Result};

pub struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    hangup: Option<unix::Signal>,
    has_had_one: bool,
}

impl Signals {
    /// From here on, neither kills the process.
    pub fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hangup: None,
            has_had_one: false,
        })
    }

    /// Nor does the loss of the terminal. Under `nohup` it stays ignored, for children too.
    pub fn and_hangup(self) -> Result<Self> {
        let hangup = (!hangup_is_ignored()).then(|| unix::signal(SignalKind::hangup()));
        Ok(Self { hangup: hangup.transpose()?, ..self })
    }

    pub async fn next(&mut self) -> Signal {
        let signal = tokio::select! {
            _ = self.interrupt.recv() => Signal::SIGINT,
            _ = self.terminate.recv() => Signal::SIGTERM,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Signal::SIGHUP,
        };
        // The shell and the kernel each send one, and that is not the user asking twice.
        self.hangup.take_if(|_| signal == Signal::SIGHUP);
        self.has_had_one = true;
        signal
    }

    /// For work that a first signal would only ask for.
    pub async fn unless_repeated<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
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

#[expect(unsafe_code, reason = "no safe binding reads a signal's action")]
fn hangup_is_ignored() -> bool {
    use nix::libc::{SIG_IGN, SIGHUP, sigaction};
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: sigaction = std::mem::zeroed();
        sigaction(SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == SIG_IGN
    }
}
