//! When to checkpoint, and when to warn that the WAL does not shrink.

use std::time::Duration;

use tokio::time::Instant;

use super::checkpoint::{Outcome, Thresholds};
use crate::wal::{Frames, Index};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A reader that stops checkpoints at one frame for this long is a long one.
const LONG_READ: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct CheckpointSchedule {
    /// Since when some frame has not been in the database file.
    waiting_since: Option<Instant>,
    /// The last checkpoint, if it fell short: when it ran, and how long the WAL was.
    unfinished: Option<(Instant, Frames, Outcome)>,
    /// The frame at which a reader has stopped every checkpoint, and since when.
    blocked: Option<(Frames, Instant)>,
    warned: bool,
}

impl CheckpointSchedule {
    pub fn is_due(&mut self, index: &Index, limits: Thresholds) -> bool {
        self.waiting_since =
            (index.unbackfilled() > 0).then(|| self.waiting_since.unwrap_or_else(Instant::now));
        let waited = self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed());
        let due = limits.is_due(index, waited);
        let Some((at, frames, outcome)) = self.unfinished else { return due };
        let worth_a_try =
            at.elapsed() >= RETRY_PAUSE || index.committed.0.abs_diff(frames.0) >= limits.frames;
        (due || outcome.oversized) && worth_a_try
    }

    /// Notes how the checkpoint of the WAL at `index` went. `None` means that it failed.
    pub fn note(&mut self, index: &Index, limits: Thresholds, outcome: Option<Outcome>) {
        let finished = outcome.is_some_and(|outcome| outcome.blocked_at.is_none());
        let outcome = outcome.unwrap_or_default();
        self.blocked = outcome.blocked_at.map(|frame| {
            self.blocked.filter(|&(same, _)| same == frame).unwrap_or((frame, Instant::now()))
        });
        // One commit may fill the WAL, but then the next checkpoint restarts it.
        let was_too_long = self.unfinished.is_some() && index.committed.0 >= limits.truncate_frames;
        let cause = match self.blocked {
            Some((_, since)) => (since.elapsed() >= LONG_READ).then_some("a long read transaction"),
            None => was_too_long.then_some("a writer that never pauses"),
        };
        if let Some(cause) = cause.filter(|_| outcome.oversized && !self.warned) {
            let frames = index.committed.0;
            tracing::warn!(frames, "the WAL keeps growing: {cause} keeps it from restarting");
        }
        self.warned = outcome.oversized && (self.warned || cause.is_some());
        self.unfinished =
            (!finished || outcome.oversized).then(|| (Instant::now(), index.committed, outcome));
        if finished {
            self.waiting_since = None;
        }
    }
}
