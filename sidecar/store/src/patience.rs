//! Deadlines on progress, and retries.
//!
//! An operation has an allowance of wasted time. Silence wastes it, and so do the pauses between
//! attempts; bytes on the move do not, so a slow transfer may take as long as it needs. A back end
//! reports that movement on the [`Pulse`] of the attempt that it is running in.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base::clock::{SharedClock, SystemClock};
use base::{Error, Kind, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::layer::{self, Attempt, Call, Layer, Operation};
use super::{SharedStore, failure};

/// Silence is counted in ticks, so that time for which this process was stopped is not held against
/// the provider.
const TICK: Duration = Duration::from_millis(250);
const PAUSE_FIRST: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// Somebody is waiting for the command: give up after 4 s without progress.
    Brief,
    /// For Litestream's commands: ten attempts, or a minute without progress.
    Long,
}

struct Limits {
    attempts: u32,
    pause: Duration,
    /// The silence after which another attempt starts beside the first, on another connection.
    silence: Duration,
    waste: Duration,
}

impl Patience {
    fn limits(self) -> Limits {
        let secs = Duration::from_secs;
        match self {
            Self::Brief => Limits { attempts: 7, pause: secs(1), silence: secs(2), waste: secs(4) },
            Self::Long => {
                Limits { attempts: 10, pause: secs(3), silence: secs(10), waste: secs(60) }
            }
        }
    }
}

tokio::task_local! {
    static PULSE: Pulse;
}

/// Where an attempt reports progress.
#[derive(Clone, Default)]
pub(super) struct Pulse(Arc<AtomicBool>);

impl Pulse {
    /// That of the running attempt. Outside one, nobody listens to it.
    pub fn current() -> Self {
        PULSE.try_with(Self::clone).unwrap_or_default()
    }

    pub fn beat(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it beat since the last look.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// Gives every operation a deadline, and repeats those that end in [`Kind::Unavailable`].
///
/// A streamed upload passes straight through: its back end retries each part.
pub fn retrying(store: SharedStore, patience: Patience, clock: SharedClock) -> SharedStore {
    layer::wrap(store, Retry { patience, clock })
}

#[derive(Clone)]
pub(super) struct Retry {
    pub patience: Patience,
    clock: SharedClock,
}

impl Layer for Retry {
    async fn around<T: Send + 'static>(
        &self,
        call: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> Result<T> {
        match call.operation {
            Operation::PutChunks => attempt().await,
            _ => self.run(attempt).await,
        }
    }

    async fn around_once<T: Send + 'static>(
        &self,
        _: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> Result<T> {
        self.within(Limits { attempts: 1, ..self.patience.limits() }, attempt).await
    }
}

impl Retry {
    pub fn new(patience: Patience) -> Self {
        Self { patience, clock: SystemClock::shared() }
    }

    /// Runs attempts until one has a definite outcome, or patience ends.
    pub async fn run<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.within(self.patience.limits(), attempt).await
    }

    async fn within<T, F>(&self, limits: Limits, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let began = Instant::now();
        let pulse = Pulse::default();
        let start = || PULSE.scope(pulse.clone(), attempt());
        let mut running = FuturesUnordered::from_iter([start()]);
        let mut attempts = 1;
        // What earlier attempts wasted, and how long the running ones have been silent.
        let (mut wasted, mut silent) = (Duration::ZERO, Duration::ZERO);
        let last = loop {
            let ticked = Instant::now();
            tokio::select! {
                biased;
                Some(outcome) = running.next() => {
                    let error = match outcome {
                        Err(error) if error.kind == Kind::Unavailable => error,
                        definite => return definite,
                    };
                    silent += ticked.elapsed().min(TICK);
                    if !running.is_empty() {
                        continue;
                    }
                    let pause = self.pause(attempts, limits.pause);
                    wasted += std::mem::take(&mut silent) + pause;
                    if attempts >= limits.attempts || wasted >= limits.waste {
                        break error;
                    }
                    tracing::debug!(%error, attempts, "retrying a storage request");
                    sleep(pause).await;
                    pulse.take();
                    attempts += 1;
                    running.push(start());
                }
                () = sleep(TICK) => {
                    silent = if pulse.take() { Duration::ZERO } else { silent + TICK };
                    if wasted + silent >= limits.waste {
                        break failure::unreachable("timed out: the provider stopped answering");
                    }
                    let overdue = silent >= limits.silence * running.len() as u32;
                    if overdue && attempts < limits.attempts {
                        tracing::warn!(?silent, "storage request timed out, retrying on a new connection");
                        attempts += 1;
                        running.push(start());
                    }
                }
            }
        };
        let seconds = began.elapsed().as_secs_f64();
        let message = format!("{last} (gave up at attempt {attempts}, after {seconds:.1} s)");
        Err(Error { message, ..last })
    }

    /// Doubles with each attempt, less up to a quarter so that many clients fall out of step.
    fn pause(&self, attempts: u32, longest: Duration) -> Duration {
        let full = (PAUSE_FIRST * 2u32.pow(attempts - 1)).min(longest);
        full - full * u32::from(self.clock.random() as u8) / 1024
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::pending;

    use super::*;

    /// The outcome, the number of attempts and the seconds taken, where `attempt` gets its number.
    async fn play(
        patience: Patience,
        attempt: impl AsyncFn(u32) -> Result<()>,
    ) -> (Result<()>, u32, f64) {
        let (attempts, began) = (Cell::new(0), Instant::now());
        let retry = Retry::new(patience);
        let outcome = retry.run(|| attempt(attempts.replace(attempts.get() + 1))).await;
        (outcome, attempts.get(), began.elapsed().as_secs_f64())
    }

    #[tokio::test(start_paused = true)]
    async fn every_shape_of_outage_ends_a_brief_operation_in_about_four_seconds() {
        for refusals in 0..9 {
            for delay_ms in [0, 200, 900, 3000] {
                let (outcome, _, seconds) = play(Patience::Brief, async |number| {
                    if number >= refusals {
                        pending::<()>().await;
                    }
                    sleep(Duration::from_millis(delay_ms)).await;
                    Err(failure::of_status(503, ""))
                })
                .await;
                assert_eq!(outcome.unwrap_err().kind, Kind::Unavailable);
                assert!((1.9..5.0).contains(&seconds), "{refusals} of {delay_ms} ms: {seconds}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_transfer_that_moves_is_left_alone() {
        let (outcome, attempts, _) = play(Patience::Brief, async |_| {
            for _ in 0..3600 {
                sleep(Duration::from_secs(1)).await;
                Pulse::current().beat();
            }
            Ok(())
        })
        .await;
        assert_eq!((outcome, attempts), (Ok(()), 1));
    }

    #[tokio::test(start_paused = true)]
    async fn of_a_silent_attempt_and_its_stand_in_the_first_to_answer_wins() {
        let swallowed = async |number| if number == 0 { pending().await } else { Ok(()) };
        assert_eq!(play(Patience::Brief, swallowed).await, (Ok(()), 2, 2.0));
        let slow = async |_| {
            sleep(Duration::from_secs(3)).await;
            Ok(())
        };
        assert_eq!(play(Patience::Brief, slow).await, (Ok(()), 2, 3.0));
    }

    #[tokio::test(start_paused = true)]
    async fn only_outages_are_retried_and_the_last_cause_is_kept() {
        let (_, attempts, _) = play(Patience::Long, async |_| Err(failure::no_bucket("b"))).await;
        assert_eq!(attempts, 1);
        let (outcome, attempts, _) =
            play(Patience::Long, async |_| Err(failure::of_status(429, ""))).await;
        assert!(outcome.unwrap_err().has_code(base::Code::BucketWriteRateLimited));
        assert_eq!(attempts, 10);
    }
}
