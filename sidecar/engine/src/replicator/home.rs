//! The state directory: one sidecar at a time, and the id of this copy.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use base::clock::Clock;
use base::{Code, Context, Error, Result, Txid};
use replica::FileId;

use super::Settings;

const NODE_FILE: &str = "node";
const OVERTAKEN_FILE: &str = "overtaken";

pub struct Home {
    pub dir: PathBuf,
    /// It marks this copy's uploads, so that we know a killed predecessor's from a stranger's.
    pub node: u64,
    lock: File,
}

/// Closing is not enough: a child that is being spawned shares the descriptor until its `exec`.
impl Drop for Home {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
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

/// Where Litestream keeps a copy of its recent uploads.
pub fn litestream_cache(state_dir: &Path) -> PathBuf {
    state_dir.join("ltx")
}

/// The copy has been restored, or has a replica that it may write. Usually there is no mark.
pub fn clear_overtaken(state_dir: &Path) {
    let _ = fs::remove_file(state_dir.join(OVERTAKEN_FILE));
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
            .with_code(Code::DatabaseHasAnotherSidecar),
        })?;
        // Litestream writes zero.
        let node = recorded_node(&dir).unwrap_or_else(|| clock.random() as u64 | 1);
        let home = Self { dir, node, lock };
        home.record_node();
        Ok(home)
    }

    pub fn record_node(&self) {
        if recorded_node(&self.dir) != Some(self.node) {
            self.note(NODE_FILE, &self.node.to_be_bytes());
        }
    }

    /// Without this mark, two writers that are each restarted when refused would bury each other in turn.
    pub fn mark_overtaken(&self) {
        self.note(OVERTAKEN_FILE, &[]);
    }

    pub fn was_overtaken(&self) -> bool {
        self.dir.join(OVERTAKEN_FILE).exists()
    }

    fn note(&self, name: &str, content: &[u8]) {
        let path = self.dir.join(name);
        if let Err(error) = fs::write(&path, content) {
            tracing::warn!(%error, path = %path.display(), "cannot save local state");
        }
    }

    /// Whether Litestream has replicated this database as far as `txid`.
    pub fn litestream_reached(&self, txid: Txid) -> bool {
        litestream_cache(&self.dir).join("0").join(FileId::level0(txid).name()).exists()
    }

    /// On its return Litestream would upload these files over ours.
    pub fn drop_litestream_files(&self) -> Result<()> {
        let files = litestream_cache(&self.dir);
        if files.exists() {
            fs::remove_dir_all(&files)
                .during(|| format!("remove Litestream's local files in {}", files.display()))?;
        }
        Ok(())
    }
}
