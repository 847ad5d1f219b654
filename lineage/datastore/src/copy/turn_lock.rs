//! The lock that gives one turn the copy, and by which the commands inside that turn find it.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use base::lock::{Access, FileLock};
use base::{Code, Commits, Context, Error, Result};

use super::records::FileIdentity;
use crate::Fence;
use crate::files::read_json;

/// A `write`'s command inherits this lock, so it stays held if the `write` is killed.
const TURN: &str = "turn.lock";
/// Only the `write` itself holds this one. It keeps the fence if the command was never confirmed.
pub(super) const WRITER: &str = "write.lock";

/// Held by a write turn throughout, and by a reader while it restores.
pub struct TurnLock {
    lock: FileLock,
    dir: PathBuf,
    writer: Option<FileLock>,
}

impl TurnLock {
    /// `None` if another process has the copy whose shared directory is `dir`.
    pub fn try_take(dir: &Path) -> Result<Option<Self>> {
        let Some(lock) = FileLock::try_take(&dir.join(TURN))? else { return Ok(None) };
        lock.file().set_len(0)?;
        Ok(Some(Self { lock, dir: dir.into(), writer: None }))
    }

    pub fn file(&self) -> &File {
        self.lock.file()
    }

    /// Fails if the lock has left its path, since a restore may then have run under the turn.
    pub fn check(&self) -> Result<()> {
        let (path, held) = (self.dir.join(TURN), FileIdentity::from(&self.file().metadata()?));
        if path.metadata().is_ok_and(|found| FileIdentity::from(&found) == held) {
            return Ok(());
        }
        let cause = format!("{} was moved or deleted during the turn", path.display());
        Err(Error::of(Code::ReplicationUnconfirmed, cause)
            .with_commits(Commits::SavedLocally)
            .with_hint("if the copy has been restored since, look for them in a kept copy"))
    }

    /// Lets commands join the turn that began at `fence`.
    pub fn open_to_commands(&mut self, fence: Fence) -> Result<()> {
        // A new file each time, so that nobody who is probing the old one can be in the way.
        let path = self.dir.join(WRITER);
        base::files::remove(&path)?;
        let writer = FileLock::try_take(&path)?;
        for lock in writer.iter().chain([&self.lock]) {
            write!(lock.file(), "{fence}").during(|| format!("write in {}", self.dir.display()))?;
        }
        self.writer = writer;
        Ok(())
    }

    /// From here on, commands wait for a turn of their own.
    pub fn close_to_commands(&self) -> Result<()> {
        Ok(self.writer.iter().chain([&self.lock]).try_for_each(|it| it.file().set_len(0))?)
    }

    /// The fence of the turn that holds the copy and is open to commands.
    pub fn open_turn(dir: &Path) -> Option<Fence> {
        let path = dir.join(TURN);
        read_json(&path).filter(|_| is_held(&path))
    }

    /// Whether a `write` that has begun its turn is still alive.
    pub(crate) fn has_writer(dir: &Path) -> bool {
        is_held(&dir.join(WRITER))
    }

    /// The fence of the last turn, if its `write` ended before its command did.
    pub fn unfinished_turn(dir: &Path) -> Option<Fence> {
        let path = dir.join(WRITER);
        read_json(&path).filter(|_| !is_held(&path))
    }
}

/// The probe is shared, so that two of them do not take each other for the holder.
fn is_held(path: &Path) -> bool {
    matches!(File::open(path).and_then(|file| FileLock::try_on(file, Access::Shared)), Ok(None))
}
