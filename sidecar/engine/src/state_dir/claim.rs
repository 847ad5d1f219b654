//! The lock that one sidecar holds on a database, and the id that its uploads carry.

use std::fs::{self, File};
use std::path::Path;

use base::clock::Clock;
use base::lock::{Access, FileLock};
use base::{Code, Context, Error, Result, files};

use super::{Event, StateDir, warn_on_failure};

const NODE: &str = "node";

/// The right to replicate a database, which one sidecar holds at a time.
pub(crate) struct Claim {
    /// The id in the headers of this copy's uploads.
    pub node: u64,
    /// The id that this folder had before is missing or torn.
    pub has_lost_node: bool,
    _lock: FileLock,
}

impl StateDir {
    pub(crate) fn claim(&self, db: &Path, clock: &dyn Clock) -> Result<Claim> {
        let lock = File::open(self.create_root()?)
            .and_then(|dir| FileLock::try_on(dir, Access::Exclusive))
            .during(|| format!("lock {}", self.root.display()))?;
        let lock = lock.ok_or_else(|| {
            let db = db.display();
            Error::unavailable(format!(
                "another sidecar is replicating {db}; waiting for it to stop"
            ))
            .with_code(Code::DatabaseHasAnotherSidecar)
        })?;
        let last = self.latest_origin();
        let is_copy = last.is_some_and(|origin| origin.folder != self.identity());
        let recorded = self.node();
        // A restore leaves no id, but an upload does.
        let has_uploaded = last.is_some_and(|origin| origin.event == Event::Captured);
        let has_lost_node = recorded.is_none() && has_uploaded && !is_copy;
        // The restored state may not follow from what this id has sent to another replica.
        let is_restored = self.is_shared() && last.is_some_and(|it| it.event.is_restore());
        let node = recorded.filter(|_| !is_copy && !is_restored).unwrap_or_else(|| new_node(clock));
        warn_on_failure(self.save_node(node));
        Ok(Claim { node, has_lost_node, _lock: lock })
    }

    /// Whether a sidecar has the database now.
    pub fn is_locked(&self) -> bool {
        matches!(self.keep_sidecars_out(), Ok(None))
    }

    /// No sidecar can claim the database while this lock is held. `None` if one already has.
    pub fn keep_sidecars_out(&self) -> std::io::Result<Option<FileLock>> {
        FileLock::try_on(File::open(&self.root)?, Access::Shared)
    }

    /// The id in the headers of this copy's uploads, if it has ever been replicated.
    pub fn node(&self) -> Option<u64> {
        let bytes = fs::read(self.root.join(NODE)).ok()?.try_into().ok()?;
        Some(u64::from_be_bytes(bytes)).filter(|&node| node != 0)
    }

    pub(super) fn save_node(&self, node: u64) -> Result<()> {
        if self.node() == Some(node) {
            return Ok(());
        }
        files::replace(&self.create_root()?.join(NODE), &node.to_be_bytes())
    }

    pub(crate) fn change_node(&self, clock: &dyn Clock) -> u64 {
        let node = new_node(clock);
        warn_on_failure(self.save_node(node));
        node
    }
}

/// Never zero, which is what Litestream writes.
fn new_node(clock: &dyn Clock) -> u64 {
    clock.random() as u64 | 1
}
