//! Deadlines on progress, and retries.
//!
//! An operation fails when it has gone too long without progress. Silence counts towards that, and
//! so do the pauses between attempts; a transfer that moves bytes may take as long as it needs. A
//! back end reports such movement on the [`Progress`] of the attempt that it is running in.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::{SharedClock, SystemClock};
use base::mutex::lock;
use base::{Backoff, Code, Error, Kind, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use crate::layer::{self, Attempt, Call, Layer, Operation};
use crate::{SharedStore, failure, variable, warden};

/// Silence is counted in ticks, so that time for which this process was stopped is not held against
/// the provider.
pub const TICK: Duration = Duration::from_millis(250);
/// Replaces the policies' time without progress.
pub const TIMEOUT_VARIABLE: &str = "SWAMP_SIDECAR_STORE_TIMEOUT_MS";
const PAUSE_FIRST: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryPolicy {
    /// Somebody is waiting for the command: give up after 4 s without progress.
    Brief,
    /// For Litestream's commands: ten attempts, or a minute without progress.
    Long,
}

struct Limits {
    attempts: u32,
    pauses: Backoff,
    /// The silence after which another attempt starts beside the first, on another connection.
    hedge_after: Duration,
    timeout: Duration,
}

fn chosen_timeout() -> Result<Option<Duration>> {
    let millis = variable(TIMEOUT_VARIABLE).map(|text| text.parse::<NonZeroU32>()).transpose();
    let millis = millis
        .map_err(|_| Error::usage(format!("{TIMEOUT_VARIABLE} must be a positive integer")))?;
    Ok(millis.map(|millis| Duration::from_millis(millis.get().into())))
}

impl RetryPolicy {
    pub(crate) fn check_environment() -> Result<()> {
        chosen_timeout().map(drop)
    }

    fn limits(self) -> Limits {
        let (attempts, seconds) = match self {
            Self::Brief => (7, [1, 2, 4]),
            Self::Long => (10, [3, 10, 60]),
        };
        let [longest_pause, hedge_after, timeout] = seconds.map(Duration::from_secs);
        let timeout = chosen_timeout().ok().flatten().unwrap_or(timeout);
        Limits { attempts, pauses: Backoff::new(PAUSE_FIRST, longest_pause), hedge_after, timeout }
    }

    /// Retries and hedges as a store does, for a caller whose attempts must each be another request.
    pub async fn repeat<T, F>(self, clock: SharedClock, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        Retry { policy: self, clock }.within(self.limits(), u32::MAX, attempt).await
    }
}

tokio::task_local! {
    static PROGRESS: Progress;
}

/// Where an attempt reports progress.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<AtomicBool>);

impl Progress {
    /// The handle of the running attempt. Outside an attempt, reports go nowhere.
    pub fn current() -> Self {
        PROGRESS.try_with(Self::clone).unwrap_or_default()
    }

    pub fn report(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Runs work whose steps have deadlines of their own, so that the attempt's does not pass.
    pub async fn left_to<T>(work: impl Future<Output = T>) -> T {
        let mut work = Box::pin(work);
        loop {
            match tokio::time::timeout(TICK, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => Self::current().report(),
            }
        }
    }

    /// Whether progress was reported since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

/// Gives every operation a deadline, and repeats those that end in [`Kind::Unavailable`].
///
/// A streamed upload passes straight through: its back end retries each part.
pub fn retrying(store: SharedStore, policy: RetryPolicy, clock: SharedClock) -> SharedStore {
    layer::wrap(store, Retry { policy, clock })
}

#[derive(Clone)]
pub(super) struct Retry {
    pub policy: RetryPolicy,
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
            operation => {
                let permit_from = if operation.writes() { 2 } else { u32::MAX };
                self.within(self.policy.limits(), permit_from, attempt).await
            }
        }
    }

    async fn around_once<T: Send + 'static>(
        &self,
        _: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> Result<T> {
        self.within(Limits { attempts: 1, ..self.policy.limits() }, u32::MAX, attempt).await
    }
}

impl Retry {
    pub fn new(policy: RetryPolicy) -> Self {
        Self { policy, clock: SystemClock::shared() }
    }

    /// Runs attempts until one has a definite outcome, or the policy gives up.
    pub async fn run<T, F>(&self, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.within(self.policy.limits(), 1, attempt).await
    }

    /// For a step of an upload that cannot be repeated, and still needs a deadline.
    pub async fn once<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let step = Mutex::new(Some(step));
        let attempt = || lock(&step).take().expect("there is one attempt");
        self.within(Limits { attempts: 1, ..self.policy.limits() }, 1, attempt).await
    }

    /// In a guarded write, the attempts from number `permit_from` on need a permit of their own.
    async fn within<T, F>(
        &self,
        mut limits: Limits,
        permit_from: u32,
        attempt: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let began = Instant::now();
        let progress = Progress::default();
        let start = |number| {
            let attempt = PROGRESS.scope(progress.clone(), attempt());
            async move {
                if number >= permit_from {
                    warden::permit_again().await?;
                }
                attempt.await
            }
        };
        let mut running = FuturesUnordered::from_iter([start(1)]);
        let mut attempts = 1;
        // The time without progress in earlier attempts, and how long the running ones have been silent.
        let (mut lost, mut silent) = (Duration::ZERO, Duration::ZERO);
        let last = loop {
            let ticked = Instant::now();
            tokio::select! {
                biased;
                Some(outcome) = running.next() => {
                    let error = match outcome {
                        Err(error) if error.has_code(Code::WriterFenced) => return Err(error),
                        Err(error) if error.kind == Kind::Unavailable => error,
                        definite => return definite,
                    };
                    silent += ticked.elapsed().min(TICK);
                    if !running.is_empty() {
                        continue;
                    }
                    // Up to a quarter shorter, so that many clients do not retry in step.
                    let pause = limits.pauses.pause();
                    let pause = pause - pause * u32::from(self.clock.random() as u8) / 1024;
                    lost += std::mem::take(&mut silent) + pause;
                    if attempts >= limits.attempts || lost >= limits.timeout {
                        break error;
                    }
                    tracing::debug!(%error, attempts, "retrying a storage request");
                    sleep(pause).await;
                    progress.take();
                    attempts += 1;
                    running.push(start(attempts));
                }
                () = sleep(TICK) => {
                    silent = if progress.take() { Duration::ZERO } else { silent + TICK };
                    if lost + silent >= limits.timeout {
                        break failure::unreachable(format!(
                            "timed out: the provider stopped answering; {TIMEOUT_VARIABLE} sets \
                             how long to wait"
                        ));
                    }
                    let overdue = silent >= limits.hedge_after * running.len() as u32;
                    if overdue && attempts < limits.attempts {
                        tracing::warn!(?silent, "storage request timed out, retrying on a new connection");
                        attempts += 1;
                        running.push(start(attempts));
                    }
                }
            }
        };
        let seconds = began.elapsed().as_secs_f64();
        let message = format!("{last} (gave up at attempt {attempts}, after {seconds:.1} s)");
        Err(Error { message, ..last })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::future::pending;

    use super::*;

    /// The outcome, the number of attempts and the seconds taken, where `attempt` gets its number.
    async fn play(
        policy: RetryPolicy,
        attempt: impl AsyncFn(u32) -> Result<()>,
    ) -> (Result<()>, u32, f64) {
        let (attempts, began) = (Cell::new(0), Instant::now());
        let retry = Retry::new(policy);
        let outcome = retry.run(|| attempt(attempts.replace(attempts.get() + 1))).await;
        (outcome, attempts.get(), began.elapsed().as_secs_f64())
    }

    #[tokio::test(start_paused = true)]
    async fn every_shape_of_outage_ends_a_brief_operation_in_about_four_seconds() {
        for refusals in 0..9 {
            for delay_ms in [0, 200, 900, 3000] {
                let (outcome, _, seconds) = play(RetryPolicy::Brief, async |number| {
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
        let (outcome, attempts, _) = play(RetryPolicy::Brief, async |_| {
            for _ in 0..3600 {
                sleep(Duration::from_secs(1)).await;
                Progress::current().report();
            }
            Ok(())
        })
        .await;
        assert_eq!((outcome, attempts), (Ok(()), 1));
    }

    #[tokio::test(start_paused = true)]
    async fn of_a_silent_attempt_and_its_hedge_the_first_to_answer_wins() {
        let swallowed = async |number| if number == 0 { pending().await } else { Ok(()) };
        assert_eq!(play(RetryPolicy::Brief, swallowed).await, (Ok(()), 2, 2.0));
        let slow = async |_| {
            sleep(Duration::from_secs(3)).await;
            Ok(())
        };
        assert_eq!(play(RetryPolicy::Brief, slow).await, (Ok(()), 2, 3.0));
    }

    #[tokio::test(start_paused = true)]
    async fn only_outages_are_retried_and_the_last_cause_is_kept() {
        let (_, attempts, _) =
            play(RetryPolicy::Long, async |_| Err(failure::no_bucket("b"))).await;
        assert_eq!(attempts, 1);
        let (outcome, attempts, _) =
            play(RetryPolicy::Long, async |_| Err(failure::of_status(429, ""))).await;
        assert!(outcome.unwrap_err().has_code(Code::BucketWriteRateLimited));
        assert_eq!(attempts, 10);
    }
}
