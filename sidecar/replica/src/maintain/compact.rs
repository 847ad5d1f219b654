//! Writing one compacted file.

use base::{Context, Error, Kind, Result, Txid};
use store::Pace;

use crate::encryption::was_rewritten;
use crate::merge::merge_from;
use crate::{Created, FileId, FileInfo, Level, Replica, total_size};

/// A compaction up to this size uploads one part at a time, to save memory. Larger ones need speed.
const FRUGAL_BYTES_MAX: u64 = 64 << 20;

/// One file for a level, starting at `min`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compaction {
    pub level: Level,
    pub min: Txid,
    /// A chain from the level below. Empty where that level has a gap.
    pub inputs: Vec<FileInfo>,
    /// The snapshots at or after the last input, oldest first. Each holds every page, so it can
    /// replace inputs that are lost or damaged.
    pub fallbacks: Vec<FileInfo>,
}

impl Compaction {
    /// The chains that can make the file, best first.
    pub(super) fn sources(&self) -> impl Iterator<Item = &[FileInfo]> {
        let inputs = Some(&self.inputs[..]).filter(|inputs| !inputs.is_empty());
        inputs.into_iter().chain(self.fallbacks.chunks(1))
    }
}

/// Streams the file into the replica, and deletes nothing.
///
/// `Kind::Damaged` or `Kind::NotFound` means that the inputs are unusable and that no snapshot
/// covers them: after a new snapshot, the next compaction goes through.
pub async fn compact(replica: &Replica, job: &Compaction) -> Result<FileInfo> {
    let mut outcome = Err(Error::not_found("there are no inputs"));
    for (passed_over, files) in job.sources().enumerate() {
        if let Some(error) = outcome.as_ref().err().filter(|_| passed_over > 0) {
            tracing::warn!(level = %job.level, %error, "compacting from a snapshot instead");
        }
        outcome = write(replica, job, files).await;
        if outcome.as_ref().is_err_and(|error| error.kind == Kind::Damaged)
            && was_rewritten(replica, files).await?
        {
            return Err(Error::not_found("an input was replaced after it was listed"));
        }
        if !outcome.as_ref().is_err_and(|e| matches!(e.kind, Kind::Damaged | Kind::NotFound)) {
            break;
        }
    }
    outcome.during(|| format!("compact level {}", job.level))
}

async fn write(replica: &Replica, job: &Compaction, files: &[FileInfo]) -> Result<FileInfo> {
    let (header, content) = merge_from(replica, files, job.min).await?;
    let id = FileId::of(job.level, &header);
    let pace = if total_size(files) <= FRUGAL_BYTES_MAX { Pace::Frugal } else { Pace::Fast };
    match replica.create_chunks(job.level, &header, content, pace).await? {
        Created::Stored(file) => Ok(file),
        // An earlier attempt stored it, and its reply was lost. Only a listing has its size.
        Created::Exists => (replica.list().await?.get(id).copied())
            .ok_or_else(|| Error::unavailable(format!("{id} is taken, but is not listed"))),
    }
}
