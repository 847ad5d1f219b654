//! Keeping the [origins](super::origin) of each replica as uploads and restores happen.

use std::fs;

use base::{Result, Txid, files};
use jiff::Timestamp;
use ltx::digest::Digest;

use super::{Event, ORIGINS, ORIGINS_KEPT, Origin, StateDir, origin, warn_on_failure};

/// A restore whose result no sidecar has admitted yet.
#[derive(Clone, Copy, Debug)]
pub struct LastRestore {
    pub txid: Txid,
    pub digest: Digest,
    pub at: Timestamp,
    /// Whether the replica had a later state.
    pub is_rollback: bool,
}

impl StateDir {
    /// Oldest first.
    pub(crate) fn origins(&self) -> Vec<Origin> {
        origin::read(&self.records.join(ORIGINS))
    }

    /// The last origin of any replica. One that was disowned counts only if all are.
    pub(super) fn latest_origin(&self) -> Option<Origin> {
        let dated = |dir: Self| {
            let written = fs::metadata(dir.records.join(ORIGINS)).ok()?.modified().ok();
            dir.origins().pop().map(|origin| ((origin.event != Event::Disowned, written), origin))
        };
        self.of_every_replica().into_iter().filter_map(dated).max_by_key(|it| it.0).map(|it| it.1)
    }

    pub fn last_restore(&self) -> Option<LastRestore> {
        let Origin { event, txid, digest, .. } = self.origins().pop()?;
        let at = fs::metadata(self.records.join(ORIGINS)).ok()?.modified().ok()?.try_into().ok()?;
        let is_rollback = event == Event::RolledBack;
        event.is_restore().then_some(LastRestore { txid, digest, at, is_rollback })
    }

    pub(crate) fn note_origin(&self, origin: Origin, node: u64) {
        if !origin::append(
            &self.records.join(ORIGINS),
            Origin { folder: self.identity(), ..origin },
        ) {
            let earlier = self.origins();
            warn_on_failure(
                self.write_origins(&earlier[earlier.len().saturating_sub(ORIGINS_KEPT)..], origin),
            );
            // The folder may have been deleted under us.
            warn_on_failure(self.save_node(self.node().unwrap_or(node)));
        }
    }

    pub(crate) fn flush_origins(&self) -> Result<()> {
        files::flush(&self.records.join(ORIGINS))
    }

    /// Forgets every earlier origin, since a restore has replaced what they speak of.
    pub(crate) fn start_origins(&self, origin: Origin) -> Result<()> {
        self.of_other_replicas()
            .filter(|it| !it.origins().is_empty())
            .for_each(|it| it.disown_file());
        self.write_origins(&[], origin)
    }

    fn write_origins(&self, earlier: &[Origin], newest: Origin) -> Result<()> {
        let path = self.create(ORIGINS)?;
        origin::write(&path, &[earlier, &[Origin { folder: self.identity(), ..newest }]].concat())
    }

    /// Records that the database file no longer holds what was captured from it.
    pub(crate) fn disown_file(&self) {
        let earlier = self.origins();
        let last = earlier.last().copied().unwrap_or(Origin::NONE);
        let kept = &earlier[earlier.len().saturating_sub(ORIGINS_KEPT)..];
        warn_on_failure(self.write_origins(kept, Origin { event: Event::Disowned, ..last }));
    }
}
