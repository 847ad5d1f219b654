//! What a replicator says of itself.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::SharedClock;
use base::mutex::lock;
use base::{Code, Error, Txid};
use jiff::Timestamp;
use replica::maintain;

use crate::wal::WalPosition;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: u64,
    pub errors: u64,
    pub time: Duration,
}

impl Tally {
    pub(crate) fn add(&mut self, time: Duration, succeeded: bool) {
        self.count += 1;
        self.errors += u64::from(!succeeded);
        self.time += time;
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    /// False while the database is missing or cannot be opened.
    pub attached: bool,
    /// The newest TXID in the replica.
    pub txid: Option<Txid>,
    /// The newest commit that has been seen. The other fields know nothing of a later one.
    pub seen: Option<WalPosition>,
    /// When the oldest commit that the replica lacks was first seen.
    pub behind_since: Option<Timestamp>,
    /// The same, for the commits that came after the upload in flight.
    pub unshipped_since: Option<Timestamp>,
    /// When the replica was last known to hold every commit. It advances while idle.
    pub last_sync: Option<Timestamp>,
    /// When an upload or a forced sync last succeeded.
    pub last_ack: Option<Timestamp>,
    /// Why replication is stalled; cleared when it works again.
    pub error: Option<(Timestamp, Error)>,
    /// Why compaction or retention last failed; cleared when they work again.
    pub maintenance_error: Option<(Timestamp, Error)>,
    /// The upload in flight: bytes of pages read so far, and in all.
    pub uploading: Option<(u64, u64)>,
    /// The newest level 9 file.
    pub snapshot: Option<Txid>,
    pub db_bytes: u64,
    /// The used part of the WAL.
    pub wal_bytes: u64,
    pub wal_bytes_total: u64,
    pub syncs: Tally,
    pub passive_checkpoints: Tally,
    pub truncate_checkpoints: Tally,
    /// Level 0 files by what retention makes of them.
    pub level0: maintain::Level0Counts,
}

/// The [`State`] of one replica, which the capture, the uploader and maintenance all update.
pub struct Status {
    clock: SharedClock,
    state: Mutex<State>,
    /// Bytes of pages read for the upload in flight.
    pub progress: Arc<AtomicU64>,
}

impl Status {
    pub fn new(clock: SharedClock) -> Self {
        Self { clock, state: Mutex::default(), progress: Arc::default() }
    }

    pub fn get(&self) -> State {
        let mut state = lock(&self.state).clone();
        let read = self.progress.load(Ordering::Relaxed);
        state.uploading = state.uploading.map(|(_, total)| (read.min(total), total));
        state
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        change(&mut lock(&self.state))
    }

    /// Gives the counter of the bytes read so far.
    pub fn start_upload(&self, bytes: u64) -> Arc<AtomicU64> {
        self.progress.store(0, Ordering::Relaxed);
        self.update(|state| state.uploading = Some((0, bytes)));
        self.progress.clone()
    }

    /// Records why replication is stalled, and logs it unless the last time had the same cause.
    pub fn stall(&self, error: &Error) {
        let now = self.clock.now();
        let earlier = self.update(|state| state.error.replace((now, error.clone())));
        if earlier.is_none_or(|(_, it)| (it.kind, it.code) != (error.kind, error.code)) {
            tracing::warn!(%error, hint = error.hint, "replication is stalled");
        }
    }

    /// The replica has every commit that was captured before the round began.
    pub fn caught_up(&self, acknowledged: bool) {
        let now = self.clock.now();
        let was_stalled = self.update(|state| {
            state.last_sync = Some(now);
            state.last_ack = if acknowledged { Some(now) } else { state.last_ack };
            state.behind_since = state.unshipped_since;
            state.error.take().is_some()
        });
        if was_stalled {
            tracing::info!("replication has resumed");
        }
    }

    pub fn end(&self, reason: &Error) {
        let now = self.clock.now();
        self.update(|state| {
            (state.attached, state.uploading) = (false, None);
            if !reason.has_code(Code::ReplicatorStopped) {
                state.error = Some((now, reason.clone()));
            }
        });
    }
}
