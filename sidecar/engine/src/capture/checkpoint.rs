//! Keeping the WAL short without ever letting go of the read lock.
//!
//! Our own read lock stops everybody's checkpoints, so we move it up and backfill, with writers
//! running. The WAL restarts once it is wholly backfilled and our lock is retaken. A steady writer
//! never lets that happen, so for a long WAL we hold the write lock over the last few frames.

use std::sync::Arc;
use std::time::Duration;

use base::{PageSize, Result};

use super::database::{Database, Link};
use super::source::Source;
use crate::wal::{Frames, Index};

/// Writers are held up only for a WAL this many times the checkpoint threshold.
const WRITE_LOCK_FACTOR: u32 = 4;
/// Backfills with writers running, each over the frames that came during the one before.
const ROUNDS_BEFORE_WRITE_LOCK: u32 = 3;
/// How long to try for the write lock, for each time that the WAL holds the frames that warrant it.
const WRITE_LOCK_WAIT: Duration = Duration::from_millis(25);
const WRITE_LOCK_WAIT_MAX: Duration = Duration::from_millis(500);
const WRITE_LOCK_POLL: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// Checkpoint at this many frames not yet backfilled.
    pub frames: u32,
    /// Or when any frame has waited this long. Zero turns that off.
    pub age: Duration,
    /// Shrink a WAL file that has room for this many frames.
    pub truncate_frames: u32,
}

impl Thresholds {
    pub fn is_due(&self, index: &Index, waited: Duration) -> bool {
        let old = !self.age.is_zero() && waited >= self.age;
        let frames = index.unbackfilled();
        frames >= self.frames.min(self.truncate_frames).max(1) || (frames > 0 && old)
    }

    fn is_oversized(&self, wal_bytes: u64, size: PageSize) -> bool {
        wal_bytes >= Frames(self.truncate_frames.max(1)).end(size)
    }

    fn write_lock_frames(&self) -> u32 {
        self.frames.saturating_mul(WRITE_LOCK_FACTOR).min(self.truncate_frames).max(1)
    }

    fn warrants_write_lock(&self, index: &Index) -> bool {
        index.committed.0 >= self.write_lock_frames()
    }

    /// Trying holds up nobody, and matters more the longer the WAL is.
    fn write_lock_wait(&self, index: &Index) -> Duration {
        WRITE_LOCK_WAIT
            .saturating_mul(index.committed.0 / self.write_lock_frames())
            .min(WRITE_LOCK_WAIT_MAX)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The frame beyond which a reader kept it from backfilling.
    pub blocked_at: Option<Frames>,
    /// The WAL file is still past the truncate threshold.
    pub oversized: bool,
    pub truncated: bool,
}

/// The source, which others may capture from between our steps.
pub trait Access {
    fn with<T>(&self, step: impl FnOnce(&mut Source) -> Result<T>) -> Result<T>;
}

/// One checkpoint. Its connections last no longer, so that an idle database has just one.
pub struct Checkpointer<'a, A> {
    source: &'a A,
    database: Arc<Database>,
    spare: Option<Link>,
}

impl<'a, A: Access> Checkpointer<'a, A> {
    /// `None` while one of our own views would block it.
    pub fn run(source: &'a A, limits: Thresholds) -> Result<Option<Outcome>> {
        let database =
            source.with(|source| Ok((!source.is_viewed()).then(|| source.database.clone())))?;
        database.map(|database| Self { source, database, spare: None }.steps(limits)).transpose()
    }

    fn steps(mut self, limits: Thresholds) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let mut index = self.hand_over()?;
        for _ in 0..ROUNDS_BEFORE_WRITE_LOCK {
            if index.unbackfilled() == 0 {
                break;
            }
            let before = index;
            let ran = self.checkpoint("PASSIVE")?;
            index = self.hand_over()?;
            let is_stuck =
                ran && index.salts == before.salts && index.backfilled == before.backfilled;
            outcome.blocked_at = is_stuck.then_some(index.backfilled);
            if is_stuck || !limits.warrants_write_lock(&index) {
                break;
            }
        }
        // Even with nothing to backfill: a transaction that began before the backfill ended appends.
        if outcome.blocked_at.is_none() && limits.warrants_write_lock(&index) {
            index = self.finish_under_write_lock(limits.write_lock_wait(&index))?.unwrap_or(index);
        }
        let oversized = |source: &mut Source| {
            Ok(limits.is_oversized(source.wal_file_bytes()?, source.page_size()))
        };
        outcome.oversized = self.source.with(oversized)?;
        if outcome.oversized && index.unbackfilled() == 0 {
            // Our read lock now blocks all backfilling, so a commit that slips in makes this fail
            // and is never truncated away.
            self.checkpoint("TRUNCATE")?;
            outcome.oversized = self.source.with(oversized)?;
            outcome.truncated = !outcome.oversized;
        }
        Ok(outcome)
    }

    fn finish_under_write_lock(&mut self, wait: Duration) -> Result<Option<Index>> {
        let writer = self.database.connect()?;
        // SQLite's own waits grow too long to hit the gap between two transactions.
        writer.connection.busy_timeout(Duration::ZERO)?;
        let mut tries = wait.as_micros() / WRITE_LOCK_POLL.as_micros();
        while let Err(error) = writer.connection.execute_batch("BEGIN IMMEDIATE") {
            if error.sqlite_error_code() != Some(rusqlite::ErrorCode::DatabaseBusy) {
                return Err(error.into());
            }
            let Some(left) = tries.checked_sub(1) else { return Ok(None) };
            tries = left;
            std::thread::sleep(WRITE_LOCK_POLL);
        }
        self.hand_over()?;
        self.checkpoint("PASSIVE")?;
        let index = self.hand_over()?;
        writer.connection.execute_batch("ROLLBACK")?;
        Ok(Some(index))
    }

    fn spare(&mut self) -> Result<Link> {
        self.spare.take().map_or_else(|| self.database.connect()?.without_cache(), Ok)
    }

    fn hand_over(&mut self) -> Result<Index> {
        let spare = self.spare()?;
        let (freed, index) =
            self.source.with(|source| Ok((source.hand_over(spare)?, source.captured().index)))?;
        self.spare = freed;
        Ok(index)
    }

    /// False if the database was busy, as during the application's own checkpoint.
    fn checkpoint(&mut self, mode: &str) -> Result<bool> {
        let link = self.spare()?;
        let mut checkpoint = link.connection.prepare(&format!("PRAGMA wal_checkpoint({mode})"))?;
        // TRUNCATE would wait for readers with writers locked out.
        link.connection.busy_timeout(Duration::ZERO)?;
        let busy: bool = checkpoint.query_row([], |row| row.get(0))?;
        drop(checkpoint);
        link.connection.busy_timeout(self.database.busy_timeout)?;
        self.spare = Some(link);
        Ok(!busy)
    }
}
