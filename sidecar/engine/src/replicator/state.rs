//! What a replicator says of itself.

use std::time::Duration;

use base::{Error, Txid};
use jiff::Timestamp;
use replica::maintain;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: u64,
    pub errors: u64,
    pub time: Duration,
}

impl Tally {
    pub(super) fn add(&mut self, time: Duration, succeeded: bool) {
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
