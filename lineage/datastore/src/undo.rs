//! A turn whose commits are all published, or none.
//!
//! Such a turn begins on a copy that equals the head, and leaves a record beside it until its work
//! has succeeded. A copy with the record of a turn that has failed or died counts as behind, so
//! whoever has it next restores the head.

use std::path::PathBuf;

use base::clock::blocking;
use base::{Code, Error, Result};
use engine::restore::local_hashes;
use engine::state_dir::StateDir;
use serde::{Deserialize, Serialize};

use crate::changes::LocalChanges;
use crate::contents::ContentsOf;
use crate::copy::{Covered, Local, LocalCopy, TurnLock};
use crate::decide::own_lineage;
use crate::files::read_json;
use crate::record::encode;
use crate::{DatastoreState, Fence};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Undo {
    /// The copy's fingerprint when the work failed. Any other state may hold somebody else's commits.
    pub(crate) failed_at: Option<String>,
}

fn path(copy: &LocalCopy) -> PathBuf {
    copy.shared_dir().join("all-or-nothing.json")
}

async fn fingerprint(copy: &LocalCopy) -> Result<Option<String>> {
    let db = copy.db().to_owned();
    Ok(blocking(move || local_hashes(&db)).await?.map(|it| it.fingerprint.to_string()))
}

impl Undo {
    /// Whether the copy may hold more than the head, which going back would drop too.
    pub fn needs_confirmation_first(local: &Local) -> bool {
        local.position.is_none()
            || local.provenance.approved.as_ref().is_none_or(|it| it.is_pending)
    }

    /// Comes before the turn's first commit.
    pub fn prepare(copy: &LocalCopy) -> Result<()> {
        if let Some(head) =
            copy.state().provenance.covered.as_ref().and_then(Covered::parsed_digest)
        {
            StateDir::beside(copy.db()).pin_tables(head);
        }
        Self::default().save(copy)
    }

    /// The work has succeeded, or the copy has gone back.
    pub fn forget(copy: &LocalCopy) -> Result<()> {
        // Otherwise a power cut could leave some of the work's commits, and no record.
        base::files::flush(&base::paths::companion(copy.db(), "-wal"))?;
        base::files::remove(&path(copy))?;
        base::files::flush(copy.shared_dir())
    }

    /// Gives up what the copy holds now.
    pub async fn fail(copy: &LocalCopy) -> Result<()> {
        Self { failed_at: Some(fingerprint(copy).await?.unwrap_or_default()) }.save(copy)
    }

    /// Writes the version numbers that the work has used into the copy that has gone back. Only the
    /// holder of the lease may call it.
    pub async fn keep_versions_spent(
        copy: &LocalCopy,
        contents_of: ContentsOf,
        fence: Fence,
    ) -> Result<()> {
        if !copy.has_spent_versions() {
            return Ok(());
        }
        let path = copy.db().to_owned();
        copy.with_contents(contents_of, move |it, db| it.begin_write(db, &path, fence)).await?;
        let now = fingerprint(copy).await?;
        copy.edit_provenance(|known| {
            known.approved.iter_mut().for_each(|it| it.fingerprint = now.clone())
        })
    }

    /// Whether the copy is as going back left it, so that it has nothing to publish.
    pub async fn has_gone_back(copy: &LocalCopy) -> Result<bool> {
        match copy.state().provenance.approved.filter(|it| it.is_taken_back) {
            Some(approved) => Ok(approved.fingerprint == fingerprint(copy).await?),
            None => Ok(false),
        }
    }

    /// With nothing published there is no head to go back to, so the user must choose.
    pub fn settle_without_head(copy: &LocalCopy, choice: Option<LocalChanges>) -> Result<()> {
        match Self::due(copy) {
            None => Ok(()),
            Some(_) if choice == Some(LocalChanges::Publish) || copy.file().is_none() => Self::forget(copy),
            Some(_) => Err(Error::of(Code::LocalChanges, format!(
                "{} may hold part of an all-or-nothing write, and no head is there to go back to",
                copy.db().display()
            ))
            .with_hint("check --replica; --local-changes=publish makes this file the published state")),
        }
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
            && last_fence == local.provenance.last_fence
            && local.provenance.covered.as_ref().is_some_and(|covered| covered.file == local.file)
    }
}
