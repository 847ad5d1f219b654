//! Local files as swamp keeps them: JSON that is replaced whole, `flock` locks, trusted folders.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use base::{Context, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codes::CODE_REPLICATION_UNAVAILABLE;
use crate::record::{decode, encode};

/// How often a taken lock is tried again.
pub const LOCK_POLL: Duration = Duration::from_millis(50);

/// `lineage.json` grows by a line's worth for each lineage that swamp has not yet collected.
const JSON_BYTES_MAX: u64 = 1 << 20;

/// The path with every symlink resolved. It need not exist yet, and nothing is created.
pub fn real_path(path: &Path) -> Result<PathBuf> {
    fn resolve(path: &Path) -> io::Result<PathBuf> {
        let missing = match fs::canonicalize(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => error,
            found => return found,
        };
        let (Some(parent), Some(Component::Normal(name))) =
            (path.parent(), path.components().next_back())
        else {
            return Err(missing);
        };
        let parent = resolve(parent)?;
        match fs::read_link(parent.join(name)) {
            Ok(target) => resolve(&parent.join(target)),
            Err(_) => Ok(parent.join(name)),
        }
    }
    std::path::absolute(path)
        .and_then(|path| resolve(&path))
        .during(|| format!("resolve {}", path.display()))
}

/// `None` if the file is absent or invalid.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(JSON_BYTES_MAX).read_to_end(&mut bytes).ok()?;
    decode(&bytes)
}

/// By [`replace`].
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    replace(path, &encode(value))
}

/// Replaces a file in one step, with mode 0600. After a power cut it may be the old one, or torn.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_after(path, bytes, |_| Ok(()))
}

/// The same, but the new file survives a power cut.
pub(crate) fn replace_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_after(path, bytes, File::sync_all)?;
    flush(path.parent().unwrap_or(path))
}

fn replace_after(path: &Path, bytes: &[u8], settle: fn(&File) -> io::Result<()>) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let mut file = builder.suffix(".tmp").tempfile_in(path.parent().unwrap_or(path))?;
        file.write_all(bytes)?;
        settle(file.as_file())?;
        file.persist(path)?;
        Ok(())
    };
    write().during(|| format!("write {}", path.display()))
}

/// A missing file is no error.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.during(|| format!("remove {}", path.display())),
    }
}

/// Flushes a file or a folder to disk, if it exists.
pub fn flush(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| file.sync_all()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        flushed => flushed.during(|| format!("flush {}", path.display())),
    }
}

/// Creates a folder with mode 0700 if it is missing, then applies [`check_trusted`].
pub fn trusted_dir(path: &Path, forbidden: u32) -> Result<()> {
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        created => created.during(|| format!("create {}", path.display()))?,
    }
    check_trusted(path, forbidden)
}

/// Refuses what is not a folder of this user's, or has one of the `forbidden` mode bits.
/// A missing folder holds nothing to distrust.
pub fn check_trusted(path: &Path, forbidden: u32) -> Result<()> {
    let found = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        found => found.during(|| format!("inspect {}", path.display()))?,
    };
    let flaw = if found.is_symlink() {
        "is a symlink".into()
    } else if !found.is_dir() {
        "is not a directory".into()
    } else if found.uid() != nix::unistd::geteuid().as_raw() {
        format!("belongs to uid {}", found.uid())
    } else if found.mode() & forbidden != 0 {
        format!("is open to other users (mode {:o})", found.mode() & 0o777)
    } else {
        return Ok(());
    };
    Err(Error::refused(format!("{} {flaw}, so it is not trusted", path.display()))
        .with_code(CODE_REPLICATION_UNAVAILABLE)
        .with_hint("remove it, or make it a directory of your own with mode 700"))
}

/// An exclusive `flock`. Dropping it unlocks, also for any child that inherited the descriptor.
#[derive(Debug)]
pub struct FileLock(File);

impl FileLock {
    /// `None` if another holds the lock.
    pub fn try_take(path: &Path) -> Result<Option<Self>> {
        let take = || -> io::Result<_> {
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            match file.try_lock() {
                Ok(()) => Ok(Some(Self(file))),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        take().during(|| format!("lock {}", path.display()))
    }

    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing the descriptor, which follows, is the only remedy for a failure.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_missing_path_resolves_to_where_it_would_be_created() {
        let dir = tempfile::tempdir().unwrap();
        let real = dir.path().canonicalize().unwrap();
        symlink("elsewhere/data", real.join("dangling")).unwrap();
        let resolved = real_path(&real.join("dangling/a/app.db")).unwrap();
        assert_eq!(resolved, real.join("elsewhere/data/a/app.db"));
        symlink("loop", real.join("loop")).unwrap();
        assert!(real_path(&real.join("loop/app.db")).is_err());
    }

    #[test]
    fn a_folder_that_others_can_write_or_redirect_is_not_trusted() {
        let dir = tempfile::tempdir().unwrap();
        let (ours, link) = (dir.path().join("ours"), dir.path().join("link"));
        trusted_dir(&ours, 0o077).unwrap();
        symlink(&ours, &link).unwrap();
        assert!(trusted_dir(&link, 0o022).unwrap_err().message.contains("symlink"));
        fs::set_permissions(&ours, fs::Permissions::from_mode(0o770)).unwrap();
        assert!(trusted_dir(&ours, 0o022).unwrap_err().message.contains("mode 770"));
    }
}
