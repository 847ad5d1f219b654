//! A turn whose commits are all published, or none.
//!
//! Such a turn begins on a copy that equals the head, and leaves a record beside it until its work
//! has succeeded. A copy with the record of a turn that has failed or died counts as behind, so
//! whoever has it next restores the head.

use std::path::PathBuf;

use base::Result;
use base::clock::blocking;
use engine::restore::local_hashes;
use engine::state_dir::StateDir;
use serde::{Deserialize, Serialize};

use crate::DatastoreState;
use crate::copy::{Covered, Local, LocalCopy, TurnLock};
use crate::decide::own_lineage;
use crate::files::read_json;
use crate::record::encode;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Undo {
    /// The copy's fingerprint when the work failed. Any other state may hold somebody else's commits.
    pub(crate) failed_at: Option<String>,
}

fn path(copy: &LocalCopy) -> PathBuf {
    copy.shared_dir().join("all-or-nothing.json")
}

impl Undo {
    /// Whether the copy may hold more than the head, which going back would drop too.
    pub fn needs_confirmation_first(local: &Local) -> bool {
        local.position.is_none() || local.ties.approved.as_ref().is_none_or(|it| it.is_pending)
    }

    /// Comes before the turn's first commit.
    pub fn prepare(copy: &LocalCopy) -> Result<()> {
        if let Some(head) = copy.state().ties.covered.as_ref().and_then(Covered::parsed_digest) {
            StateDir::beside(copy.db()).pin_tables(head);
        }
        Self::default().save(copy)
    }

    /// The work has succeeded, or the copy has gone back.
    pub fn forget(copy: &LocalCopy) -> Result<()> {
        base::files::remove(&path(copy))?;
        base::files::flush(copy.shared_dir())
    }

    /// Gives up what the copy holds now.
    pub async fn fail(copy: &LocalCopy) -> Result<()> {
        let db = copy.db().to_owned();
        let fingerprint = blocking(move || local_hashes(&db)).await?.map(|it| it.fingerprint);
        Self { failed_at: Some(fingerprint.unwrap_or_default().to_string()) }.save(copy)
    }

    fn save(&self, copy: &LocalCopy) -> Result<()> {
        base::files::replace_durably(&path(copy), &encode(self))
    }

    /// The record, if the copy must go back.
    pub fn due(copy: &LocalCopy) -> Option<Self> {
        let is_over =
            |it: &Self| it.failed_at.is_some() || !TurnLock::has_writer(copy.shared_dir());
        read_json(&path(copy)).filter(is_over)
    }

    /// Whether the copy can go on writing its lineage afterwards. Only the failed turn has uploaded
    /// past the head, and the next upload takes that back.
    pub(crate) fn keeps_lineage(state: &DatastoreState, local: &Local) -> bool {
        let last_fence = local.writing.as_ref().map(|writing| writing.last_fence);
        own_lineage(state, local).is_some()
            && last_fence == local.ties.last_fence
            && local.ties.covered.as_ref().is_some_and(|covered| covered.file == local.file)
    }
}
