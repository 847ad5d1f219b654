//! Which files a seeded replica gets, and which of them are merged on the way.
//!
//! Copying a file costs a request and merging costs its bytes twice, so small files are left alone
//! until there are enough to be worth it. The newest are never merged: a copy that is a turn or two
//! behind fetches only those.
//!
//! No bucket can merge files by itself, so their number and the bytes that a turn moves cannot both
//! stay bounded for ever. At [`FILES_MAX`] the bound on the number wins.

use std::ops::Range;

use crate::{Catalog, FileInfo};

/// A merge usually downloads and uploads no more than this.
const MERGE_BYTES: u64 = 80 << 10;
const NEVER_MERGED: usize = 4;
/// From this many files on, a long run of small ones is merged.
const FILES_FEW: usize = 12;
const LONG_RUN: usize = 6;
/// From this many files on, any run of small ones is merged.
const FILES_MANY: usize = 24;
/// From this many files on, the cheapest run that brings them back to [`FILES_MANY`] is merged,
/// whatever its size.
const FILES_MAX: usize = 40;

/// Files from before the snapshot are copied too, while there are fewer files than this.
const HISTORY_FILES: usize = 8;
const HISTORY_BYTES: u64 = 1 << 20;
// Merged with later files, their pages would be applied over those of the snapshot.
const _: () = assert!(HISTORY_FILES < FILES_FEW);

/// The files after the plan's image, preceded by a few that the image makes needless for a full
/// restore, but not for a copy that is just behind it.
pub(super) fn increments(catalog: &Catalog, plan: &[FileInfo]) -> Vec<FileInfo> {
    let mut chain = plan[1..].to_vec();
    let mut end = chain.first().map_or(Some(plan[0].id.max), |file| file.id.min.previous());
    while chain.len() < HISTORY_FILES
        && let Some(&file) = end.and_then(|end| {
            let small = |file: &&FileInfo| !file.id.is_image() && file.size <= HISTORY_BYTES;
            catalog.ending_at(end).filter(small).min_by_key(|file| file.id.min)
        })
    {
        end = file.id.min.previous();
        chain.insert(0, file);
    }
    chain
}

/// The run of files, of these sizes, to merge into one.
pub(super) fn run_to_merge(sizes: &[u64]) -> Option<Range<usize>> {
    let count = sizes.len();
    let old = &sizes[..count.saturating_sub(NEVER_MERGED)];
    let cheapest = |length: usize| {
        let bytes = |run: &[u64]| run.iter().copied().fold(0, u64::saturating_add);
        let (bytes, start) = old.windows(length).map(bytes).zip(0..).min()?;
        Some((bytes, start..start + length))
    };
    let shortest = match count {
        ..FILES_FEW => return None,
        FILES_FEW..FILES_MANY => LONG_RUN,
        FILES_MANY..FILES_MAX => 2,
        FILES_MAX.. => count - FILES_MANY + 1,
    };
    let small =
        (shortest..).map_while(|length| cheapest(length).filter(|run| run.0 <= MERGE_BYTES));
    let forced = cheapest(shortest).filter(|_| count >= FILES_MAX);
    small.last().or(forced).map(|run| run.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_files_and_large_files_are_left_alone() {
        assert_eq!(run_to_merge(&[10_000; 11]), None);
        assert_eq!(run_to_merge(&[70_000; 39]), None);
        let sizes = [[5_000_000].as_slice(), &[10_000; 11]].concat();
        assert_eq!(run_to_merge(&sizes), Some(1..8));
    }

    #[test]
    fn the_count_stays_bounded_whatever_the_sizes() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut sizes: Vec<u64> = Vec::new();
            for _ in 0..1000 {
                sizes.extend((0..rng.usize(1..6)).map(|_| rng.u64(131..2000 << (seed % 12))));
                if let Some(run) = run_to_merge(&sizes) {
                    assert!(run.end <= sizes.len() - NEVER_MERGED);
                    let merged = sizes[run.clone()].iter().sum();
                    sizes.splice(run, [merged]);
                }
                assert!(sizes.len() < FILES_MAX, "seed {seed}");
            }
        }
    }
}
