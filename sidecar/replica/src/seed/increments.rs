//! Which files a seeded replica gets, and which of them are merged on the way.
//!
//! Copying a file costs a request and merging costs its bytes twice, so only small files are merged.
//! Usually those are the file that the last seeding merged and the last turn's uploads, which the
//! writer has just fetched. A copy that is one turn behind needs only the uploads of that turn.
//!
//! No bucket can merge files by itself, so their number and the bytes that a turn moves cannot both
//! stay bounded for ever. At [`FILES_MAX`] the bound on the number wins.

use std::ops::Range;

use crate::{Catalog, FileInfo};

/// A merge usually downloads and uploads no more than this.
const MERGE_BYTES: u64 = 64 << 10;
/// From this many files on, the cheapest run that brings them back to [`FILES_AFTER_MAX`] is merged,
/// whatever its size.
const FILES_MAX: usize = 40;
const FILES_AFTER_MAX: usize = 24;

/// A copy that is behind by at most this many TXIDs should not need the snapshot.
const RECENT_TXIDS: u64 = 8;
const RECENT_BYTES: u64 = 1 << 20;

/// The few files that the plan's image makes needless for a full restore, but not for a copy that is
/// just behind it. They are never merged, or their pages would be applied over the image's.
pub(super) fn before_image(catalog: &Catalog, plan: &[FileInfo]) -> Vec<FileInfo> {
    let (newest, mut files) = (plan[plan.len() - 1].id.max, Vec::new());
    let mut end = plan.get(1).map_or(Some(newest), |file| file.id.min.previous());
    while let Some(&file) =
        end.filter(|end| newest.get() - end.get() < RECENT_TXIDS).and_then(|end| {
            let small = |file: &&FileInfo| !file.id.is_image() && file.size <= RECENT_BYTES;
            catalog.ending_at(end).filter(small).min_by_key(|file| file.id.min)
        })
    {
        end = file.id.min.previous();
        files.push(file);
    }
    files
}

/// The run of files, of these sizes, to merge into one.
pub(super) fn run_to_merge(sizes: &[u64]) -> Option<Range<usize>> {
    let cheapest = |length: usize| {
        let bytes = |run: &[u64]| run.iter().copied().fold(0, u64::saturating_add);
        let (bytes, start) = sizes.windows(length).map(bytes).zip(0..).min()?;
        Some((bytes, start..start + length))
    };
    let is_forced = sizes.len() >= FILES_MAX;
    let shortest = if is_forced { sizes.len() - FILES_AFTER_MAX + 1 } else { 2 };
    let small =
        (shortest..).map_while(|length| cheapest(length).filter(|run| run.0 <= MERGE_BYTES));
    small.last().or(cheapest(shortest).filter(|_| is_forced)).map(|run| run.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_files_are_merged_and_large_ones_left_alone() {
        assert_eq!(run_to_merge(&[10_000]), None);
        assert_eq!(run_to_merge(&[70_000; 39]), None);
        assert_eq!(run_to_merge(&[5_000_000, 30_000, 131, 10_000]), Some(1..4));
        assert_eq!(run_to_merge(&[78_000, 131, 10_000]), Some(1..3));
    }

    #[test]
    fn the_count_stays_bounded_whatever_the_sizes() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut sizes: Vec<u64> = Vec::new();
            for _ in 0..1000 {
                sizes.extend((0..rng.usize(1..6)).map(|_| rng.u64(131..2000 << (seed % 12))));
                if let Some(run) = run_to_merge(&sizes) {
                    let merged = sizes[run.clone()].iter().sum();
                    sizes.splice(run, [merged]);
                }
                assert!(sizes.len() < FILES_MAX, "seed {seed}");
            }
        }
    }
}
