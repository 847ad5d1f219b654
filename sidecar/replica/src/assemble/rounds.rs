//! In which order to fetch files when there is an older copy to build on.
//!
//! Files are read newest first, in rounds. After each round the digest says whether the copy
//! supplies every other page. The last round completes a full restore, so a wrong guess about the copy
//! never gives a wrong result, and wastes little.

use base::Txid;

use crate::{Catalog, FileInfo};

/// For a copy of unknown age, the first round fetches this much, and each later one doubles it.
const FIRST_GUESS_BYTES: u64 = 64 << 10;
/// Those rounds together may cost one part in this many of a full restore.
const GUESS_SHARE: u64 = 4;
/// A small file costs a request all the same, so it counts as this large.
const FILE_BYTES_MIN: u64 = 4 << 10;

/// Each round is oldest first. `full` is the plan from nothing. The first round leads on from
/// `hint`, and is empty if there is nothing to go by.
pub(super) fn rounds(
    catalog: &Catalog,
    full: &[FileInfo],
    hint: Option<Txid>,
) -> Vec<Vec<FileInfo>> {
    let Some(goal) = full.last().map(|file| file.id.max) else { return Vec::new() };
    let first = onward(catalog, hint, goal).unwrap_or_default();
    // The rounds so far cover every TXID above this one.
    let mut floor = first.first().map_or(Some(goal), |file| file.id.min.previous());
    let mut rounds = vec![first];

    let cost = |file: &FileInfo| file.size.max(FILE_BYTES_MIN);
    let budget = full.iter().map(cost).fold(0, u64::saturating_add) / GUESS_SHARE;
    let (mut spent, mut check_at, mut round) = (0, FIRST_GUESS_BYTES, Vec::new());
    while let Some(end) = floor {
        let steps = || catalog.ending_at(end).filter(|file| !file.id.is_image());
        let longest = steps().filter(|file| file.size <= check_at).min_by_key(|file| file.id.min);
        let step = longest.or_else(|| steps().min_by_key(|file| file.size));
        let Some(&file) = step.filter(|file| cost(file) <= budget - spent) else { break };
        spent += cost(&file);
        floor = file.id.min.previous();
        round.insert(0, file);
        if spent >= check_at {
            check_at = 2 * spent;
            rounds.push(std::mem::take(&mut round));
        }
    }
    rounds.extend((!round.is_empty()).then_some(round));

    let needed = full.partition_point(|file| Some(file.id.max) < floor) + 1;
    rounds.push(full[..needed].to_vec());
    rounds
}

/// The files from `hint` to `goal`, if there is a way that takes no image.
pub(super) fn onward(catalog: &Catalog, hint: Option<Txid>, goal: Txid) -> Option<Vec<FileInfo>> {
    let files = catalog.plan_from(Some(hint?), goal).ok()?;
    files.iter().all(|file| !file.id.is_image()).then_some(files)
}
