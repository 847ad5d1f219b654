//! The signals that ask a command to end, and those that must not end it.

use std::fs::File;
use std::task::Poll;

use Signal::{SIGABRT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU};
use nix::libc;
pub use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

use super::platform;
use crate::{Error, Result};

/// By default these kill too. Go programs such as Litestream ignore them, and so do we.
const IGNORED: [i32; 7] = [
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGXFSZ,
];

pub struct Signals {
    streams: Vec<(Signal, unix::Signal)>,
    /// Whether SIGHUP counts, asked when one comes.
    is_hangup: fn() -> bool,
    has_had_one: bool,
}

impl Signals {
    /// From here on, only SIGKILL and a crash kill the process. SIGHUP, which log rotation sends
    /// too, is a request to end only if the terminal has gone.
    pub fn listen() -> Result<Self> {
        // A handler, unlike `SIG_IGN`, is not inherited by children. It outlives its stream.
        for signal in IGNORED.into_iter().chain(platform::other_fatal_signals()) {
            let _ = unix::signal(SignalKind::from_raw(signal));
        }
        // Under `nohup` it stays ignored, for children too.
        let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
        let streams = ([SIGINT, SIGTERM, SIGQUIT, SIGABRT, SIGXCPU].into_iter().chain(hangup))
            .map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?)))
            .collect::<Result<_>>()?;
        let is_hangup = if has_terminal() { || !has_terminal() } else { || false };
        Ok(Self { streams, is_hangup, has_had_one: false })
    }

    /// Every SIGHUP is a request to end.
    pub fn and_hangup(self) -> Result<Self> {
        Ok(Self { is_hangup: || true, ..self })
    }

    /// The next request to end.
    pub async fn next(&mut self) -> Signal {
        let signal = std::future::poll_fn(|context| {
            for (signal, stream) in &mut self.streams {
                while let Poll::Ready(Some(())) = stream.poll_recv(context) {
                    if *signal != SIGHUP || (self.is_hangup)() {
                        return Poll::Ready(*signal);
                    }
                }
            }
            Poll::Pending
        })
        .await;
        if signal == SIGHUP {
            // The shell and the kernel each send one, and that is not the user asking twice.
            self.is_hangup = || false;
        }
        self.has_had_one = true;
        signal
    }

    /// The next request to end that is not the first.
    pub async fn repeated(&mut self) -> Signal {
        if !self.has_had_one {
            self.next().await;
        }
        self.next().await
    }

    /// Lets the work finish after a first signal, and drops it at a second.
    pub async fn unless_repeated<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        unless(self.repeated(), work).await
    }

    pub async fn unless_interrupted<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        unless(self.next(), work).await
    }
}

async fn unless<T>(
    signal: impl Future<Output = Signal>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        outcome = work => outcome,
        signal = signal => Err(interrupted(signal)),
    }
}

pub fn interrupted(signal: Signal) -> Error {
    Error::failed(format!("interrupted by {signal}; a restore or an upload was left unfinished"))
}

fn has_terminal() -> bool {
    File::open("/dev/tty").is_ok()
}

#[expect(unsafe_code, reason = "no safe binding reads a signal's action")]
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
