//! Compaction, snapshots and retention.
//!
//! What is due follows from the catalog and the time alone, so a process that lives for a minute
//! does what one that lives for a year would. The caller does a [`Task`], brings the
//! catalog up to date, and asks again.
//!
//! Where a function takes `keep_from`, that TXID and every later one stay exactly restorable.

mod compact;
mod expire;
mod levels;
#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;

pub use self::compact::{Compaction, compact};
use base::Txid;

use self::expire::Expiry;
use crate::{Catalog, FileId, FileInfo, Level, total_size};

/// A file dated further ahead than this was written under a wrong clock, and is not waited for.
const CLOCK_SKEW_MAX: Duration = Duration::from_mins(15);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// The interval of each level from 1 upwards.
    pub levels: Vec<Duration>,
    pub snapshot_interval: Duration,
    pub snapshot_retention: Duration,
    /// Zero keeps level 0 for ever.
    pub l0_retention: Duration,
    pub l0_check_interval: Duration,
    /// False leaves deletion to the storage provider.
    pub delete: bool,
}

/// Litestream's defaults.
impl Default for Policy {
    fn default() -> Self {
        Self {
            levels: [30, 300, 3600].map(Duration::from_secs).into(),
            snapshot_interval: Duration::from_hours(24),
            snapshot_retention: Duration::from_hours(24),
            l0_retention: Duration::from_mins(5),
            l0_check_interval: Duration::from_secs(15),
            delete: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level0Counts {
    pub eligible: u64,
    pub not_compacted: u64,
    pub too_recent: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    Compact(Compaction),
    /// Write a level 9 file at the newest TXID, from the live database.
    Snapshot,
    /// The files may be deleted in any order.
    Delete(Vec<FileId>),
}

impl Task {
    pub fn bytes_to_merge(&self) -> u64 {
        match self {
            Self::Compact(compaction) => compaction.sources().next().map_or(0, total_size),
            Self::Snapshot | Self::Delete(_) => 0,
        }
    }
}

/// The most urgent task that is due at `now`.
pub fn next_task(
    catalog: &Catalog,
    policy: &Policy,
    now: Timestamp,
    keep_from: Option<Txid>,
) -> Option<Task> {
    // A write that keeps failing, say on a full disk, must not hold up the deletions.
    let expired = Expiry { catalog, policy, keep_from }.files(now);
    if !expired.is_empty() {
        return Some(Task::Delete(expired));
    }
    writes(catalog, policy, now).find(|(due, _)| *due <= now).map(|(_, task)| task)
}

/// As [`next_task`] for a process that is about to exit: level 1 does not wait for its interval.
pub fn task_before_exit(
    catalog: &Catalog,
    policy: &Policy,
    now: Timestamp,
    keep_from: Option<Txid>,
) -> Option<Task> {
    next_task(catalog, policy, now, keep_from).or_else(|| {
        let first = levels::steps(policy).next()?;
        first.next_compaction(catalog, now).map(|(_, task)| task)
    })
}

/// The next compaction of a level whose inputs have a gap. Litestream could not get past one.
pub fn gap_task(catalog: &Catalog, policy: &Policy, now: Timestamp) -> Option<Task> {
    let mut blocked = levels::steps(policy).filter(|step| step.has_gap_ahead(catalog));
    blocked.find_map(|step| step.next_compaction(catalog, now)).map(|(_, task)| task)
}

/// When [`next_task`] will next return a task, which may be in the past. `None` until the next upload.
pub fn next_due(
    catalog: &Catalog,
    policy: &Policy,
    now: Timestamp,
    keep_from: Option<Txid>,
) -> Option<Timestamp> {
    let expiry = Expiry { catalog, policy, keep_from }.due();
    writes(catalog, policy, now).map(|(due, _)| due).chain(expiry).min()
}

pub fn level0_counts(
    catalog: &Catalog,
    policy: &Policy,
    now: Timestamp,
    keep_from: Option<Txid>,
) -> Level0Counts {
    let eligible = Expiry { catalog, policy, keep_from }.expired_level0(now).count() as u64;
    let compacted = levels::steps(policy).next().and_then(|first| first.position(catalog));
    let kept = catalog.files(Level::ZERO).skip(eligible as usize);
    let not_compacted = kept.clone().filter(|file| Some(file.id.max) > compacted).count() as u64;
    Level0Counts { eligible, not_compacted, too_recent: kept.count() as u64 - not_compacted }
}

/// The next compaction of each level from the lowest, then the next snapshot, each with its due time.
fn writes<'a>(
    catalog: &'a Catalog,
    policy: &'a Policy,
    now: Timestamp,
) -> impl Iterator<Item = (Timestamp, Task)> + 'a {
    let runs = levels::steps(policy).filter_map(move |step| step.next_compaction(catalog, now));
    runs.chain(snapshot_due(catalog, policy, now).map(|due| (due, Task::Snapshot)))
}

/// A snapshot is due one interval after the previous one, so a new replica does not get a second
/// one at midnight.
fn snapshot_due(catalog: &Catalog, policy: &Policy, now: Timestamp) -> Option<Timestamp> {
    let newest = catalog.newest()?;
    let Some(last) = snapshots(catalog).next_back() else { return Some(now) };
    let has_no_change = newest == last.id.max.next() && catalog.ending_at(newest).any(is_empty);
    (newest > last.id.max && !has_no_change)
        .then(|| unless_misdated(last, now, later(last.time, policy.snapshot_interval)))
}

/// Oldest first.
fn snapshots(catalog: &Catalog) -> impl DoubleEndedIterator<Item = &FileInfo> + Clone {
    catalog.files(Level::SNAPSHOT).filter(|file| file.id.is_image())
}

/// The files of a level that reach beyond `position`, oldest first, in time proportional to them.
fn beyond(catalog: &Catalog, level: Level, position: Option<Txid>) -> Vec<&FileInfo> {
    let newest_first = catalog.files(level).rev().take_while(|file| Some(file.id.max) > position);
    let mut files: Vec<_> = newest_first.collect();
    files.reverse();
    files
}

fn is_empty(file: &FileInfo) -> bool {
    file.size <= FileInfo::EMPTY_BYTES
}

fn unless_misdated(file: &FileInfo, now: Timestamp, due: Timestamp) -> Timestamp {
    if file.time > later(now, CLOCK_SKEW_MAX) { now } else { due }
}

fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

/// The first multiple of `interval` since 1970 that lies after `time`.
fn period_end(time: Timestamp, interval: Duration) -> Timestamp {
    let (time, interval) = (time.as_nanosecond(), interval.as_nanos().max(1) as i128);
    let end = (time.div_euclid(interval) + 1) * interval;
    Timestamp::from_nanosecond(end.min(Timestamp::MAX.as_nanosecond())).unwrap_or(Timestamp::MAX)
}
