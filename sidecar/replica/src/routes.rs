//! The cheapest chain of files to each state.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use base::Txid;

use crate::layout::{FileInfo, Level};

/// A request is counted as costing as much as this many bytes.
const REQUEST_COST: u64 = 2048;

/// Once a level 0 file is merged, its name may have been freed, and taken by a request that was long
/// given up. So a whole state is built from such files only if there is no other way. A catch-up may
/// use them, since it is checked against the digest and can fall back on a whole restore.
const MERGED_UPLOAD_COST: u64 = 1 << 40;

/// The cheapest way to every state that can be reached from one.
pub(crate) struct Routes<'a> {
    start: Option<Txid>,
    /// The last file on the way to a state, and the state that it is applied to.
    last_steps: BTreeMap<Txid, (&'a FileInfo, Option<Txid>)>,
}

impl<'a> Routes<'a> {
    pub fn explore(start: Option<Txid>, files: impl Iterator<Item = &'a FileInfo>) -> Self {
        let mut files: Vec<_> = files.filter(|file| Some(file.id.max) > start).collect();
        files.sort_by_key(|file| (file.id.max, file.id.min, std::cmp::Reverse(file.id.level)));
        let merged = merged_after_snapshot(&files).filter(|_| start.is_none());
        let cost_of = |file: &FileInfo| {
            let is_merged = file.id.level == Level::ZERO
                && merged.as_ref().is_some_and(|merged| merged.contains(&file.id.max));
            file.size.saturating_add(if is_merged { MERGED_UPLOAD_COST } else { REQUEST_COST })
        };
        // A file can be applied to any state from just before its first TXID on, so a state is of
        // no use once a later one is as cheap. The useful ones ascend in both TXID and cost.
        let mut frontier = vec![(start, 0u64)];
        let mut last_steps = BTreeMap::new();
        for same_end in files.chunk_by(|a, b| a.id.max == b.id.max) {
            let steps = same_end.iter().filter_map(|&file| {
                let first = frontier.partition_point(|&(state, _)| !file.id.continues(state));
                let &(state, cost) = frontier.get(first)?;
                Some((cost.saturating_add(cost_of(file)), file, state))
            });
            let Some((cost, file, state)) = steps.min_by_key(|step| step.0) else { continue };
            last_steps.insert(file.id.max, (file, state));
            frontier.truncate(frontier.partition_point(|&(_, other)| other < cost));
            frontier.push((Some(file.id.max), cost));
        }
        Self { start, last_steps }
    }

    /// Ascending.
    pub fn reachable(self) -> Vec<Txid> {
        self.last_steps.into_keys().collect()
    }

    pub fn to(&self, goal: Txid) -> Option<Vec<FileInfo>> {
        let (mut state, mut files) = (Some(goal), Vec::new());
        while state != self.start {
            let &(file, before) = self.last_steps.get(&state?)?;
            files.push(*file);
            state = before;
        }
        files.reverse();
        Some(files)
    }
}

/// The TXIDs that have been merged. A merge that reaches back before the snapshot does not count, since
/// it may undo what the snapshot has mended.
fn merged_after_snapshot(files: &[&FileInfo]) -> Option<RangeInclusive<Txid>> {
    let ids = || files.iter().map(|file| file.id);
    let snapshot = ids().filter(|id| id.level == Level::SNAPSHOT).map(|id| id.max).max();
    let merges = ids().filter(|id| id.level != Level::ZERO && Some(id.min) > snapshot);
    Some(merges.clone().map(|id| id.min).min()?..=merges.map(|id| id.max).max()?)
}
