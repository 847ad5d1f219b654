//! Which files may be deleted, and when.
//!
//! Files are deleted only up to a TXID that the remaining files can restore, so every later state
//! stays restorable.

use base::Txid;
use jiff::Timestamp;

use super::{Policy, beyond, later, levels, period_end, snapshots};
use crate::{Catalog, FileId, Level};

#[derive(Clone, Copy)]
pub struct Expiry<'a> {
    pub catalog: &'a Catalog,
    pub policy: &'a Policy,
    pub keep_from: Option<Txid>,
}

/// The files up to the TXID `at` may be deleted from the time `due`.
struct Cut {
    at: Txid,
    due: Timestamp,
}

impl Expiry<'_> {
    /// Level 0 files, or once those are gone, the files that a snapshot replaces.
    pub fn files(self, now: Timestamp) -> Vec<FileId> {
        if !self.policy.delete {
            return Vec::new();
        }
        let raw: Vec<_> = self.expired_level0(now).collect();
        if !raw.is_empty() {
            return raw;
        }
        highest_due(self.snapshot_cuts(), now)
            .into_iter()
            .flat_map(|at| self.replaced_by(at))
            .collect()
    }

    pub fn due(self) -> Option<Timestamp> {
        let cuts = self.level0_cuts().into_iter().chain(self.snapshot_cuts());
        cuts.map(|cut| cut.due).min().filter(|_| self.policy.delete)
    }

    pub fn expired_level0(self, now: Timestamp) -> impl Iterator<Item = FileId> {
        let cut = highest_due(self.level0_cuts(), now);
        self.deletable_level0().take_while(move |id| Some(id.max) <= cut)
    }

    /// Level 0, less its newest file and those from `keep_from` on.
    fn deletable_level0(self) -> impl Iterator<Item = FileId> {
        let newest = self.catalog.last(Level::ZERO).map(|file| file.id.max);
        let kept = newest.into_iter().chain(self.keep_from).min();
        let files = self.catalog.files(Level::ZERO).map(|file| file.id);
        files.take_while(move |id| Some(id.max) < kept)
    }

    /// Level 0 is deleted only up to the end of a compacted file. A TXID in the middle of one can be
    /// restored only through the level 0 files before it.
    fn level0_cuts(self) -> Vec<Cut> {
        let Self { catalog, policy, keep_from } = self;
        let oldest = self.deletable_level0().next().filter(|_| !policy.l0_retention.is_zero());
        let merged = levels::steps(policy).next().map_or(catalog.newest(), |s| s.position(catalog));
        let limit = merged.map(|merged| merged.min(keep_from.unwrap_or(merged)));
        let (Some(oldest), Some(safe)) =
            (oldest, limit.and_then(|at| restorable_without_level0(catalog, at)))
        else {
            return Vec::new();
        };
        (Level::all().skip(1).flat_map(|level| beyond(catalog, level, oldest.max.previous())))
            .filter(|file| file.id.max <= safe)
            .filter_map(|file| catalog.ending_at(file.id.max).next())
            .map(|last| {
                let old = later(last.time, policy.l0_retention);
                Cut { at: last.id.max, due: period_end(old, policy.l0_check_interval) }
            })
            .collect()
    }

    /// A snapshot replaces what came before it once it is itself older than the retention. Until
    /// then, some moment within the retention needs those files.
    fn snapshot_cuts(self) -> impl Iterator<Item = Cut> {
        snapshots(self.catalog)
            .filter(move |file| self.keep_from.is_none_or(|head| file.id.max <= head))
            .filter(move |file| self.replaced_by(file.id.max).next().is_some())
            .map(move |file| Cut {
                at: file.id.max,
                due: later(file.time, self.policy.snapshot_retention),
            })
    }

    /// What a snapshot at `floor` replaces. A level keeps its newest file, which says where its
    /// compaction resumes, and the files that the next level has yet to merge.
    fn replaced_by(self, floor: Txid) -> impl Iterator<Item = FileId> {
        let Self { catalog, policy, .. } = self;
        let merged = compacted_levels().flat_map(move |level| {
            let next = levels::steps(policy).find(|step| step.source == level);
            let limit = next.and_then(|step| step.position(catalog)).unwrap_or(floor).min(floor);
            let mut files = catalog.files(level);
            files.next_back();
            files.take_while(move |file| file.id.max <= limit)
        });
        let older = snapshots(catalog).take_while(move |file| file.id.max < floor);
        older.chain(merged).map(|file| file.id)
    }
}

fn highest_due(cuts: impl IntoIterator<Item = Cut>, now: Timestamp) -> Option<Txid> {
    cuts.into_iter().filter(|cut| cut.due <= now).map(|cut| cut.at).max()
}

fn compacted_levels() -> impl DoubleEndedIterator<Item = Level> {
    Level::all().filter(|&level| level != Level::ZERO && level != Level::SNAPSHOT)
}

/// The highest TXID up to `limit` that can be restored without level 0.
fn restorable_without_level0(catalog: &Catalog, limit: Txid) -> Option<Txid> {
    let mut position = snapshots(catalog).map(|file| file.id.max).rfind(|&at| at <= limit);
    loop {
        let before = position;
        // The widest files come first, which leaves little to look at in the lower levels.
        for level in compacted_levels().rev() {
            for file in beyond(catalog, level, position) {
                if file.id.max <= limit && file.id.continues(position) {
                    position = Some(file.id.max);
                }
            }
        }
        if position == before {
            return position;
        }
    }
}
