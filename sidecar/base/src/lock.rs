//! Advisory locks on files and folders (`flock`).

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

use crate::{Context, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Shared,
    Exclusive,
}

/// A held lock. Dropping it unlocks, also for any child that inherited the descriptor.
#[derive(Debug)]
pub struct FileLock {
    file: File,
    unlock_on_drop: bool,
}

impl FileLock {
    /// Locks a file exclusively, and creates it if need be. `None` if another holds the lock.
    pub fn try_take(path: &Path) -> Result<Option<Self>> {
        Self::try_take_as(path, Access::Exclusive)
    }

    pub fn try_take_as(path: &Path, access: Access) -> Result<Option<Self>> {
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        opened
            .and_then(|file| Self::try_on(file, access))
            .during(|| format!("lock {}", path.display()))
    }

    /// Locks a file or a folder that is already open. `None` if another holds the lock.
    pub fn try_on(file: File, access: Access) -> io::Result<Option<Self>> {
        match if access == Access::Shared { file.try_lock_shared() } else { file.try_lock() } {
            Ok(()) => Ok(Some(Self { file, unlock_on_drop: true })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// A descriptor for a child process. The lock lasts until every copy of it is closed.
    pub fn hand_over(mut self) -> io::Result<File> {
        self.unlock_on_drop = false;
        self.file.try_clone()
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        if self.unlock_on_drop {
            // Closing the descriptor, which follows, is the only remedy for a failure.
            let _ = self.file.unlock();
        }
    }
}
