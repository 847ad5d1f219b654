//! The state directory: one sidecar at a time, and the id of this copy.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::{CODE_DATABASE_TAKEN, Settings};
use crate::clock::Clock;
use crate::replica::FileId;
use crate::{Context, Error, Result, Txid};

const NODE_FILE: &str = "node";

pub struct Home {
    pub dir: PathBuf,
    /// It marks this copy's uploads, so that we know a killed predecessor's from a stranger's.
    pub node: u64,
    _lock: File,
}

pub fn create_dir(dir: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .during(|| format!("create {}", dir.display()))
}

/// The id that a copy's uploads carry, if it has ever been replicated.
pub fn recorded_node(state_dir: &Path) -> Option<u64> {
    let bytes = fs::read(state_dir.join(NODE_FILE)).ok()?.try_into().ok()?;
    Some(u64::from_be_bytes(bytes)).filter(|&node| node != 0)
}

impl Home {
    pub fn claim(settings: &Settings, clock: &dyn Clock) -> Result<Self> {
        let dir = settings.state_dir.clone();
        create_dir(&dir)?;
        let lock = File::open(&dir).during(|| format!("open {}", dir.display()))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::Error(error) => {
                Error::from(error).during(format!("lock {}", dir.display()))
            }
            TryLockError::WouldBlock => Error::unavailable(format!(
                "another sidecar is replicating {}; waiting for it to stop",
                settings.db.display()
            ))
            .with_code(CODE_DATABASE_TAKEN),
        })?;
        let file = dir.join(NODE_FILE);
        let node = recorded_node(&dir).unwrap_or_else(|| {
            // Litestream writes zero.
            let node = clock.random() as u64 | 1;
            if let Err(error) = fs::write(&file, node.to_be_bytes()) {
                tracing::warn!(%error, path = %file.display(), "cannot save local state");
            }
            node
        });
        Ok(Self { dir, node, _lock: lock })
    }

    /// Whether Litestream has replicated this database as far as `txid`.
    pub fn litestream_reached(&self, txid: Txid) -> bool {
        self.dir.join("ltx/0").join(FileId::raw(txid).name()).exists()
    }

    /// On its return Litestream would upload these files over ours.
    pub fn drop_litestream_files(&self) -> Result<()> {
        let files = self.dir.join("ltx");
        if files.exists() {
            fs::remove_dir_all(&files)
                .during(|| format!("remove Litestream's local files in {}", files.display()))?;
        }
        Ok(())
    }
}
