//! Keeping the [`Stamp`] of a live database true, through uploads and our own checkpoints.

use std::collections::BTreeSet;

use base::PageCount;
use base::sys::fs::FileStatus;
use ltx::digest::Digest;

use super::dirty::Dirty;
use super::source::Source;
use crate::state_dir::{EXCEPTIONS_MAX, Settled, Stamp, StateDir};

/// It lasts for one attachment.
pub(super) struct Stamper {
    /// As we found the file, or as our last checkpoint left it. Any other change may be a `cp` that
    /// looked like an application's checkpoint, so there are no more stamps after it.
    file: FileStatus,
    /// The digest and size of the saved table.
    table: Option<(Digest, PageCount)>,
    /// The pages that may differ from that table.
    pub written: Dirty,
}

impl Stamper {
    /// Goes on from the stamp that an earlier sidecar or a restore has left, if it still holds.
    pub fn new(source: &Source, state_dir: &StateDir) -> Option<Self> {
        let file = FileStatus::at(&source.database.path)?;
        let stamp = state_dir.stamp(file);
        let written = stamp.as_ref().map_or(Dirty::all(), |it| source.view().unstamped(it));
        Some(Self { file, table: stamp.map(|it| (it.digest, it.pages)), written })
    }

    pub fn is_untouched(&self, source: &Source) -> bool {
        FileStatus::at(&source.database.path) == Some(self.file)
    }

    /// The pages that may differ from the table with this digest, if they are known.
    pub fn written_since(&self, digest: Digest, source: &Source) -> Option<Dirty> {
        let is_known = self.table.is_some_and(|it| it.0 == digest) && self.is_untouched(source);
        is_known.then(|| self.written.clone())
    }

    pub fn table_saved(&mut self, digest: Digest, pages: PageCount, written: Dirty) {
        (self.table, self.written) = (Some((digest, pages)), written);
    }

    /// The file was untouched when the checkpoint began.
    pub fn checkpointed(&mut self, source: &Source) {
        self.file = FileStatus::at(&source.database.path).unwrap_or(self.file);
    }

    /// The source's read lock keeps checkpoints away from the pages that the stamp vouches for.
    pub fn save(&self, source: &Source, state_dir: &StateDir) -> Option<()> {
        let (digest, pages) = self.table.filter(|_| self.is_untouched(source))?;
        let written = self.written.suspects(pages, pages, source.page_size());
        let mut except: BTreeSet<_> = written.take(EXCEPTIONS_MAX + 1).collect();
        except.extend(source.view().pages_in_wal().take(EXCEPTIONS_MAX + 1));
        let file = Settled::wait(&source.database.path, state_dir.path())?;
        let stamp = Stamp { digest, pages, except: except.into_iter().collect() };
        (file.status() == self.file).then(|| state_dir.save_stamp(&stamp, file))
    }
}
