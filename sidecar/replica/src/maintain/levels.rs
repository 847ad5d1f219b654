//! Which files each level merges next, and when.
//!
//! Litestream resumes a level after its highest TXID, and fails on inputs that are not contiguous.
//! So a level may start late, above the first snapshot, but from there on it has no gap.
//!
//! Where the level below has a hole or a damaged file, the stretch is therefore bridged with the
//! pages of the first sound snapshot that covers it. A bridge is as large as the database, and the
//! states inside it go when level 0 expires.

use std::time::Duration;

use base::Txid;
use jiff::Timestamp;

use super::{
    Compaction, Policy, Task, beyond, is_empty, later, period_end, snapshots, unless_misdated,
};
use crate::{Catalog, FileInfo, Level};

/// The inputs of a merge share its memory, so more of them would mean smaller and slower reads.
const INPUTS_MAX: usize = 64;
/// A backlog of level 0 becomes one file for each interval, or for this long if that is longer.
const STRETCH_MIN: Duration = Duration::from_secs(30);

/// A level, and the level below from which it is compacted.
#[derive(Clone, Copy)]
pub struct Step {
    pub source: Level,
    level: Level,
    interval: Duration,
}

pub fn steps(policy: &Policy) -> impl Iterator<Item = Step> {
    let pairs = Level::all().zip(Level::all().skip(1).filter(|&level| level != Level::SNAPSHOT));
    pairs.zip(&policy.levels).map(|((source, level), &interval)| Step { source, level, interval })
}

impl Step {
    /// The TXID up to which the level needs nothing more from its source. An empty level begins
    /// above every image that it would otherwise copy, and only once there is a snapshot.
    pub fn position(self, catalog: &Catalog) -> Option<Txid> {
        if let Some(last) = catalog.last(self.level) {
            return Some(last.id.max);
        }
        let base = snapshots(catalog).next()?.id.max;
        let images = catalog.files(self.source).take_while(|file| file.id.is_image());
        Some(images.map(|file| file.id.max).fold(base, Txid::max))
    }

    /// Whether the files that the level has yet to merge are not contiguous, or one is cut short.
    pub fn has_gap_ahead(self, catalog: &Catalog) -> bool {
        let mut reached = catalog.last(self.level).map(|last| last.id.max);
        beyond(catalog, self.source, reached).into_iter().any(|file| {
            let before = reached.replace(file.id.max);
            file.is_cut_short() || (before.is_some() && !file.id.continues(before))
        })
    }

    pub fn next_compaction(self, catalog: &Catalog, now: Timestamp) -> Option<(Timestamp, Task)> {
        let position = self.position(catalog)?;
        let pending = beyond(catalog, self.source, Some(position));
        let (first, last) = (pending.first()?, pending.last()?);
        let min = match catalog.last(self.level) {
            Some(_) => position.next(),
            None => position.next().max(first.id.min),
        };
        let mut reached = min.previous();
        let mut chain = pending.clone();
        chain.retain(|file| file.id.continues(reached) && reached.replace(file.id.max).is_some());
        let job = |inputs: Vec<FileInfo>, covering: Txid| Compaction {
            level: self.level,
            min,
            inputs,
            fallbacks: snapshots(catalog).filter(|file| file.id.max >= covering).copied().collect(),
        };

        let Some(&oldest) = chain.first() else {
            let bridge = job(Vec::new(), first.id.min.previous()?);
            let task =
                if bridge.fallbacks.is_empty() { Task::Snapshot } else { Task::Compact(bridge) };
            return Some((now, task));
        };
        // Litestream could not take over a replica with such a gap, so it is bridged at once.
        let due = if reached < Some(last.id.max) {
            now
        } else if chain.iter().all(|file| is_empty(file)) {
            return None;
        } else {
            unless_misdated(oldest, now, period_end(oldest.time, self.interval))
        };
        let inputs = self.next_inputs(catalog, &chain);
        let end = inputs.last()?.id.max;
        Some((due, Task::Compact(job(inputs, end))))
    }

    /// The first files of a chain, which become one file. They end at a snapshot at the latest, so
    /// that the result can expire once that snapshot replaces it.
    fn next_inputs(self, catalog: &Catalog, chain: &[&FileInfo]) -> Vec<FileInfo> {
        let oldest = chain[0];
        let snapshot = snapshots(catalog).map(|file| file.id.max).find(|&at| at >= oldest.id.max);
        // The ends of level 1 files are the restore points that outlast level 0.
        let until = (self.source == Level::ZERO).then(|| {
            later(period_end(oldest.time, self.interval), STRETCH_MIN.saturating_sub(self.interval))
        });
        let belongs = |file: &&&FileInfo| {
            snapshot.is_none_or(|at| file.id.max <= at)
                && until.is_none_or(|until| file.time < until)
        };
        let followers = chain[1..].iter().take_while(belongs).copied();
        std::iter::once(oldest).chain(followers).take(INPUTS_MAX).copied().collect()
    }
}
