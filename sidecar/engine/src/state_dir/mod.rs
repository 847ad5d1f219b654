//! The folder `.NAME-litestream/` beside a database. No other code knows the files in it.
//!
//! Nothing here is flushed to disk, so every file may be missing or torn, and is checked when read.

mod receipt;
mod saved_table;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub(crate) use receipt::{ORIGINALS_BYTES_MAX, Receipt};
pub(crate) use saved_table::AppendBudget;
pub use saved_table::SavedTable;

use base::lock::{Access, FileLock};
use base::sys::fs::create_private_dir;
use base::{Context, Result, Txid, files};
use ltx::digest::Digest;
use replica::FileId;

const SAVED_TABLE: &str = "pages";
const RECEIPT: &str = "restored";
const INSTALLING: &str = "installing";
const NODE: &str = "node";
const OVERTAKEN: &str = "overtaken";
const STATUS: &str = "status.json";
const LITESTREAM_CACHE: &str = "ltx";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// The default place, which is also Litestream's.
    pub fn beside(db: &Path) -> Self {
        let mut name = OsString::from(".");
        name.push(db.file_name().unwrap_or_default());
        name.push("-litestream");
        Self(db.with_file_name(name))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    fn create(&self, name: &str) -> Result<PathBuf> {
        create_private_dir(&self.0).map(|()| self.0.join(name))
    }

    /// Only one sidecar replicates a database at a time. `None` if another holds the lock.
    pub(crate) fn lock(&self) -> Result<Option<FileLock>> {
        create_private_dir(&self.0)?;
        File::open(&self.0)
            .and_then(|dir| FileLock::try_on(dir, Access::Exclusive))
            .during(|| format!("lock {}", self.0.display()))
    }

    /// Whether a sidecar has the database now.
    pub fn is_locked(&self) -> bool {
        matches!(
            File::open(&self.0).and_then(|dir| FileLock::try_on(dir, Access::Shared)),
            Ok(None)
        )
    }

    /// What the last daemon said of the database.
    pub fn status(&self) -> Result<Option<Vec<u8>>> {
        match fs::read(self.0.join(STATUS)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).during(|| format!("read {}", self.0.join(STATUS).display())),
        }
    }

    pub fn save_status(&self, status: &[u8]) -> Result<()> {
        files::replace(&self.create(STATUS)?, status)
    }

    /// The files and folders that only save work, and that `reset` removes.
    pub fn caches(&self) -> Vec<PathBuf> {
        let paths = [LITESTREAM_CACHE, SAVED_TABLE].map(|name| self.0.join(name));
        paths.into_iter().filter(|path| path.exists()).collect()
    }

    pub fn saved_table(&self) -> Option<SavedTable> {
        SavedTable::read(&self.0.join(SAVED_TABLE))
    }

    pub(crate) fn save_table(&self, saved: &SavedTable) -> Result<AppendBudget> {
        saved.write(self.create(SAVED_TABLE)?)
    }

    pub(crate) fn receipt(&self) -> Option<Receipt> {
        Receipt::parse(&fs::read(self.0.join(RECEIPT)).ok()?)
    }

    pub(crate) fn save_receipt(&self, receipt: &Receipt) -> Result<()> {
        files::replace(&self.create(RECEIPT)?, &receipt.to_bytes())
    }

    /// Notes the state that a follower is about to install, since a kill may leave it with no receipt.
    pub(crate) fn note_installing(&self, fingerprint: Digest) -> Result<()> {
        files::replace(&self.create(INSTALLING)?, fingerprint.to_string().as_bytes())
    }

    pub(crate) fn was_installing(&self, fingerprint: Digest) -> bool {
        fs::read_to_string(self.0.join(INSTALLING)).is_ok_and(|it| it == fingerprint.to_string())
    }

    /// The id in the headers of this copy's uploads, if it has ever been replicated.
    pub fn node(&self) -> Option<u64> {
        let bytes = fs::read(self.0.join(NODE)).ok()?.try_into().ok()?;
        Some(u64::from_be_bytes(bytes)).filter(|&node| node != 0)
    }

    pub(crate) fn save_node(&self, node: u64) -> Result<()> {
        if self.node() == Some(node) {
            return Ok(());
        }
        files::replace(&self.create(NODE)?, &node.to_be_bytes())
    }

    pub(crate) fn mark_overtaken(&self) {
        let _ = fs::write(self.0.join(OVERTAKEN), []);
    }

    pub(crate) fn was_overtaken(&self) -> bool {
        self.0.join(OVERTAKEN).exists()
    }

    pub(crate) fn clear_overtaken(&self) {
        let _ = fs::remove_file(self.0.join(OVERTAKEN));
    }

    /// Whether Litestream has replicated this database as far as `txid`.
    pub(crate) fn litestream_reached(&self, txid: Txid) -> bool {
        self.0.join(LITESTREAM_CACHE).join("0").join(FileId::level0(txid).name()).exists()
    }

    /// Removes Litestream's copies of its recent uploads. On its return it would take them for the
    /// position of the database, and upload them over newer files.
    pub fn remove_litestream_cache(&self) -> Result<()> {
        let cache = self.0.join(LITESTREAM_CACHE);
        if cache.exists() {
            fs::remove_dir_all(&cache)
                .during(|| format!("remove Litestream's local files in {}", cache.display()))?;
        }
        Ok(())
    }
}
