//! Noticing commits, and checkpointing. It goes on whatever becomes of the replica.
//!
//! A file event comes before SQLite publishes the commit, so after one we look again at growing
//! intervals. A busy database is polled instead, since it would send an event for every frame.

use std::sync::Arc;
use std::time::Duration;

use base::Error;
use futures::FutureExt;
use tokio::time::{Instant, sleep};

use super::shared::{Attached, Shared};
use crate::capture::wal::{Frames, Index};
use crate::capture::{Access, Checkpointer, Outcome, Thresholds, WalStatus, Watch};

const AFTER_EVENT: Duration = Duration::from_millis(1);
const BACKOFF: u32 = 4;
/// Noting this many frames takes less time than waking a thread does.
const FRAMES_IN_PLACE_MAX: u32 = 128;
/// The event of a second commit may have been spent on the first.
const AFTER_CHANGE: Duration = Duration::from_millis(250);
/// Commits closer together than this make a database busy.
const BUSY_GAP: Duration = Duration::from_millis(100);
const BUSY_POLL: Duration = Duration::from_millis(40);
const CHECKPOINT_RETRY: Duration = Duration::from_secs(1);

pub async fn run(shared: &Arc<Shared>) -> Error {
    let interval = shared.settings.monitor_interval;
    let mut follower = Follower { shared, seen: None, attaches: 0, watch: None, last_change: None };
    let mut pause = interval;
    let mut woken = false;
    loop {
        pause = match follower.look().await {
            Found::Busy => BUSY_POLL,
            Found::Change => AFTER_CHANGE,
            Found::Nothing if woken => AFTER_EVENT,
            Found::Nothing => pause.saturating_mul(BACKOFF),
        }
        .min(interval);
        woken = tokio::select! {
            biased;
            () = shared.wake.notified() => true,
            () = sleep(in_step(pause, shared)), if !interval.is_zero() => false,
        };
        if woken {
            sleep(AFTER_EVENT).await;
            // The look that follows covers the events of the rest of the transaction.
            shared.wake.notified().now_or_never();
        }
    }
}

/// All idle databases look at the same moment, so that a thousand of them cost one wake-up.
fn in_step(pause: Duration, shared: &Shared) -> Duration {
    if pause.is_zero() || pause < shared.settings.monitor_interval {
        return pause;
    }
    pause - Duration::from_nanos_u128(shared.clock.uptime().as_nanos() % pause.as_nanos())
}

enum Found {
    Nothing,
    Change,
    Busy,
}

struct Follower<'a> {
    shared: &'a Arc<Shared>,
    seen: Option<WalStatus>,
    attaches: u64,
    watch: Option<Watch>,
    last_change: Option<Instant>,
}

impl Follower<'_> {
    async fn look(&mut self) -> Found {
        let shared = self.shared;
        let mut found = Found::Nothing;
        let now = shared.wal_status();
        if now.is_none() || now != self.seen {
            let before = self.seen.take();
            let report = |now: Attached<'_>| {
                Ok((*now.source.captured(), now.source.has_changes(), now.attaches))
            };
            let is_small = now
                .zip(before)
                .is_some_and(|(now, before)| now.is_near(&before, FRAMES_IN_PLACE_MAX));
            let captured =
                if is_small { shared.capture_here(report) } else { shared.capture(report).await };
            let (status, has_changes, attaches) = match captured {
                Ok(captured) => captured,
                Err(error) => {
                    shared.stall(&error);
                    return found;
                }
            };
            if std::mem::replace(&mut self.attaches, attaches) != attaches {
                self.watch = None;
            }
            if has_changes && !shared.settings.monitor_interval.is_zero() {
                shared.changed.notify_one();
            }
            if before.is_none_or(|before| !before.index.same_commit(&status.index)) {
                let earlier = self.last_change.replace(Instant::now());
                found = if earlier.is_some_and(|at| at.elapsed() < BUSY_GAP) {
                    Found::Busy
                } else {
                    Found::Change
                };
            }
            self.seen = Some(status);
        }
        if matches!(found, Found::Busy) {
            self.watch = None;
        } else if self.watch.is_none() && shared.settings.is_watched() {
            let wake = shared.wake.clone();
            self.watch = shared
                .off_thread(|shared| {
                    Some(Watch::start(&shared.with(|db| Ok(db.wal_path())).ok()?, wake))
                })
                .await;
        }
        let now = shared.clock.now();
        shared.update(|state| {
            if state.behind_since.is_none() && state.error.is_none() && state.txid.is_some() {
                state.last_sync = Some(now);
            }
        });
        if let Some(seen) = self.seen {
            checkpoint_if_due(shared, seen.index).await;
        }
        found
    }
}

/// What decides when to checkpoint next.
#[derive(Default)]
pub struct CheckpointLog {
    /// Since when some frame has not been in the database file.
    waiting_since: Option<Instant>,
    /// The last checkpoint, if it fell short.
    unfinished: Option<(Instant, Frames, Outcome)>,
    warned: bool,
}

pub async fn checkpoint_if_due(shared: &Arc<Shared>, index: Index) {
    let settings = &shared.settings;
    let limits = Thresholds {
        frames: settings.min_checkpoint_pages,
        age: settings.checkpoint_interval,
        truncate_frames: settings.truncate_pages,
    };
    let mut log = shared.checkpoints.lock().await;
    log.waiting_since =
        (index.unbackfilled() > 0).then(|| log.waiting_since.unwrap_or_else(Instant::now));
    let due =
        limits.is_due(&index, log.waiting_since.map_or(Duration::ZERO, |since| since.elapsed()));
    let due = match log.unfinished {
        Some((at, frames, outcome)) => {
            let worth_a_try = at.elapsed() >= CHECKPOINT_RETRY
                || index.committed.0.abs_diff(frames.0) >= limits.frames;
            (due || outcome.oversized) && worth_a_try
        }
        None => due,
    };
    if !due {
        return;
    }
    let started = Instant::now();
    let result = shared.off_thread(move |shared| Checkpointer::run(shared, limits)).await;
    let outcome = match &result {
        Ok(Some(outcome)) => *outcome,
        // An upload is reading the database. `ship` comes back here when it is done.
        Ok(None) => return,
        Err(error) => {
            tracing::warn!(%error, "checkpoint failed");
            Outcome { blocked: true, ..Outcome::default() }
        }
    };
    shared.update(|state| {
        let tally = if outcome.truncated {
            &mut state.truncate_checkpoints
        } else {
            &mut state.passive_checkpoints
        };
        tally.add(started.elapsed(), result.is_ok());
    });
    // One commit may fill the WAL, but then the next checkpoint restarts it.
    let growing = outcome.oversized
        && (outcome.blocked
            || (log.unfinished.is_some() && index.committed.0 >= limits.truncate_frames));
    if growing && !log.warned {
        let cause =
            if outcome.blocked { "a long read transaction" } else { "a writer that never pauses" };
        tracing::warn!(
            frames = index.committed.0,
            "the WAL keeps growing: {cause} keeps it from restarting"
        );
    }
    log.warned = outcome.oversized && (log.warned || growing);
    log.unfinished =
        (outcome.blocked || outcome.oversized).then(|| (Instant::now(), index.committed, outcome));
    if !outcome.blocked {
        log.waiting_since = None;
    }
}
