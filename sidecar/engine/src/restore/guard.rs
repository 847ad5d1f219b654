//! Whether a restore may replace what is at its output, and whether that is saved first.

use std::path::Path;

use base::lock::FileLock;
use base::{Code, Error, Result};
use ltx::digest::Digest;

use super::local::{Output, is_absent};
use crate::state_dir::StateDir;

/// When the database that a restore replaces is saved as a kept copy.
///
/// Whatever the choice, it is kept if it cannot be read or was written to after the restore looked
/// at it, and is not kept if it has nothing in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Always,
    /// Unless it is provably a state that the replica has held.
    UnlessInReplica,
    /// The same, but this copy's own upload proves nothing. A holder whose clock stood still may have
    /// stored it after its successor went on without it. A successor's first file has the state too.
    UnlessTakenOver,
    /// The caller has found that it holds nothing of its own. If there was no database, that goes
    /// for a WAL that one left behind, which is otherwise kept.
    IfChanged,
}

#[derive(Clone, Copy)]
pub(crate) enum Guard {
    /// The sidecar's own catch-up, of a database that must still have this fingerprint.
    CatchUp { from: Digest, keep: bool },
    /// Anything but a database with this fingerprint is saved as a kept copy.
    Keep { except: Option<Digest> },
    /// Any database is saved as a kept copy, but a WAL that has none is deleted.
    Cleared,
    /// Any file that is not empty fails the install.
    NewFile,
    /// Anything but the database that a follower installed, with this fingerprint, fails it.
    Follower { installed: Digest },
}

impl Guard {
    /// Brings `found` up to date, and says whether it must be kept.
    pub fn apply(self, db: &Path, found: &mut Output) -> Result<bool> {
        let appeared = || {
            let db = db.display();
            Error::of(
                Code::OutputExists,
                format!("{db} was created while it was being restored, and was not changed"),
            )
        };
        // Not even opened, since a lock of ours could fail the application that has just created it.
        if matches!(self, Self::NewFile) && !is_absent(db)? {
            return Err(appeared());
        }
        found.refresh(db)?;
        let fingerprint = found.state().map(|state| state.fingerprint());
        match self {
            _ if matches!(found, Output::Nothing | Output::EmptyFile) => Ok(false),
            Self::Keep { except } => Ok(except.is_none() || except != fingerprint),
            Self::Cleared => Ok(true),
            Self::NewFile => Err(appeared()),
            Self::Follower { installed } if fingerprint == Some(installed) => Ok(false),
            Self::CatchUp { from, keep } if fingerprint == Some(from) => Ok(keep),
            Self::Follower { .. } | Self::CatchUp { .. } => Err(written_to(db)),
        }
    }

    /// Holds sidecars off a database that is about to be replaced. One that is running would upload
    /// the restored state as a commit, over any newer ones in the replica.
    pub fn keep_sidecars_out(self, db: &Path, state_dir: &StateDir) -> Result<Option<FileLock>> {
        if matches!(self, Self::NewFile | Self::CatchUp { .. }) || is_absent(db)? {
            return Ok(None);
        }
        match state_dir.keep_sidecars_out() {
            Ok(None) => Err(Error::refused(format!(
                "a sidecar is replicating {}, so it was not changed",
                db.display()
            ))
            .with_code(Code::DatabaseHasAnotherSidecar)
            .with_hint("stop the sidecar first, or restore to another path with -o")),
            // With no state folder there is no sidecar.
            lock => Ok(lock.ok().flatten()),
        }
    }
}

pub(crate) fn written_to(db: &Path) -> Error {
    let db = db.display();
    Error::of(
        Code::FollowerOutputChanged,
        format!("{db} has been written to since it was restored; it was not changed"),
    )
    .with_hint("move it away, or use -force to follow again, which saves it as a kept copy")
}
