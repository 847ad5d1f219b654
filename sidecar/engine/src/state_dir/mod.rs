//! The folder `.NAME-litestream/` beside a database. No other code knows the files in it.
//!
//! Nothing here is flushed to disk, so every file may be missing or torn, and is checked when read.

mod origin;
mod receipt;
mod saved_table;
mod stamp;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

pub(crate) use origin::{Event, ORIGINS_KEPT, Origin};
pub(crate) use receipt::{ORIGINALS_BYTES_MAX, Receipt};
pub(crate) use saved_table::AppendBudget;
pub use saved_table::SavedTable;
pub(crate) use stamp::{EXCEPTIONS_MAX, Settled, Stamp};

use base::clock::Clock;
use base::lock::{Access, FileLock};
use base::sys::access::hand_over;
use base::sys::fs::{FileIdentity, FileStatus, create_private_dir};
use base::{Code, Context, Error, Pgno, Result, Txid, files};
use jiff::Timestamp;
use ltx::Header;
use ltx::digest::Digest;
use ltx::page_table::PageTable;
use replica::FileId;
use std::io::Read;
use std::time::SystemTime;

const SAVED_TABLE: &str = "pages";
const PINNED_TABLES: &str = "pages.pinned";
const STAMP: &str = "stamp";
const RECEIPT: &str = "restored";
const INSTALLING: &str = "installing";
const NODE: &str = "node";
const STATUS: &str = "status.json";
const ORIGINS: &str = "origins";
const CONSENT_SPENT: &str = "allow-bury-used";
const CREATE_ONLY: &str = "create-only.json";
const LITESTREAM_CACHE: &str = "ltx";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateDir(PathBuf);

/// The right to replicate a database, which one sidecar holds at a time.
pub(crate) struct Claim {
    /// The id in the headers of this copy's uploads.
    pub node: u64,
    /// The id that this folder had before is missing or torn.
    pub has_lost_node: bool,
    _lock: FileLock,
}

/// A restore whose result no sidecar has admitted yet.
#[derive(Clone, Copy, Debug)]
pub struct LastRestore {
    pub txid: Txid,
    pub digest: Digest,
    pub at: Timestamp,
    /// Whether the replica had a later state.
    pub is_rollback: bool,
}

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

    /// Where [`store::create_only`] keeps the result of its probe.
    pub(crate) fn create_only_memo(&self) -> PathBuf {
        self.0.join(CREATE_ONLY)
    }

    fn create(&self, name: &str) -> Result<PathBuf> {
        create_private_dir(&self.0).map(|()| self.0.join(name))
    }

    pub(crate) fn claim(&self, db: &Path, clock: &dyn Clock) -> Result<Claim> {
        let lock = File::open(self.create("")?)
            .and_then(|dir| FileLock::try_on(dir, Access::Exclusive))
            .during(|| format!("lock {}", self.0.display()))?;
        let lock = lock.ok_or_else(|| {
            let db = db.display();
            Error::unavailable(format!(
                "another sidecar is replicating {db}; waiting for it to stop"
            ))
            .with_code(Code::DatabaseHasAnotherSidecar)
        })?;
        let last = self.origins().pop();
        let is_copy = last.is_some_and(|origin| origin.folder != self.identity());
        let recorded = self.node();
        // A restore leaves no id, but an upload does.
        let has_uploaded = last.is_some_and(|origin| origin.event == Event::Captured);
        let has_lost_node = recorded.is_none() && has_uploaded && !is_copy;
        let node = recorded.filter(|_| !is_copy).unwrap_or_else(|| new_node(clock));
        warn_on_failure(self.save_node(node));
        Ok(Claim { node, has_lost_node, _lock: lock })
    }

    pub(crate) fn identity(&self) -> FileIdentity {
        fs::metadata(&self.0).map_or(FileIdentity::NONE, |dir| FileIdentity::of(&dir))
    }

    /// A file with no name, on the disk that the state is on.
    pub(crate) fn temporary_file(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(self.create("")?)?)
    }

    /// Whether a sidecar has the database now.
    pub fn is_locked(&self) -> bool {
        matches!(self.keep_sidecars_out(), Ok(None))
    }

    /// No sidecar can claim the database while this lock is held. `None` if one already has.
    pub fn keep_sidecars_out(&self) -> std::io::Result<Option<FileLock>> {
        FileLock::try_on(File::open(&self.0)?, Access::Shared)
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
        let paths = [LITESTREAM_CACHE, SAVED_TABLE, PINNED_TABLES].map(|name| self.0.join(name));
        paths.into_iter().filter(|path| path.exists()).collect()
    }

    pub fn saved_table(&self) -> Option<SavedTable> {
        Some(self.resume_table()?.0)
    }

    pub(crate) fn resume_table(&self) -> Option<(SavedTable, Option<AppendBudget>)> {
        SavedTable::read(self.0.join(SAVED_TABLE), |_, _, _| ())
    }

    /// Visits each recent table, oldest first, with the pages that differ from the one before.
    pub(crate) fn table_history(
        &self,
        visit: impl FnMut(Txid, &PageTable, &[Pgno]),
    ) -> Option<SavedTable> {
        Some(SavedTable::read(self.0.join(SAVED_TABLE), visit)?.0)
    }

    /// A recent or pinned table with this digest.
    pub(crate) fn earlier_table(&self, digest: Digest) -> Option<PageTable> {
        [PINNED_TABLES, SAVED_TABLE].into_iter().find_map(|name| {
            let mut found = None;
            SavedTable::read(self.0.join(name), |_, table, _| {
                if table.digest() == digest {
                    found = Some(table.clone());
                }
            });
            found
        })
    }

    /// Keeps the present tables known until the next restore, however much is uploaded meanwhile.
    /// A failure only makes that restore a full one.
    pub fn pin_tables(&self, wanted: Digest) {
        let (pinned, saved) = (self.0.join(PINNED_TABLES), self.0.join(SAVED_TABLE));
        if !saved_table::has_record(&pinned, wanted) && self.unpin_tables().is_ok() {
            let _ = fs::hard_link(saved, pinned);
        }
    }

    pub(crate) fn unpin_tables(&self) -> Result<()> {
        files::remove(&self.0.join(PINNED_TABLES))
    }

    pub(crate) fn table_saved_at(&self) -> Option<SystemTime> {
        fs::metadata(self.0.join(SAVED_TABLE)).and_then(|file| file.modified()).ok()
    }

    pub(crate) fn save_table(&self, saved: &SavedTable) -> Result<AppendBudget> {
        self.save_tables(None, saved)
    }

    pub(crate) fn save_tables(
        &self,
        previous: Option<&SavedTable>,
        saved: &SavedTable,
    ) -> Result<AppendBudget> {
        saved.write(self.create(SAVED_TABLE)?, previous)
    }

    /// Gives the saved table another TXID, if it has this digest. It reads none of the hashes.
    pub(crate) fn renumber_table(&self, digest: Digest, txid: Txid) {
        saved_table::renumber(&self.0.join(SAVED_TABLE), digest, txid);
    }

    /// The stamp, if it is about a database file with this status.
    pub(crate) fn stamp(&self, file: FileStatus) -> Option<Stamp> {
        Stamp::parse(&fs::read(self.0.join(STAMP)).ok()?, file)
    }

    /// A failure only costs a pass over the database, since an earlier stamp stays true.
    pub(crate) fn save_stamp(&self, stamp: &Stamp, file: Settled) {
        let _ = stamp.to_bytes(file).map(|record| files::replace(&self.0.join(STAMP), &record));
    }

    /// For a caller that has found a page to differ, as a failing disk can make it.
    pub(crate) fn remove_stamp(&self) -> Result<()> {
        files::remove(&self.0.join(STAMP))
    }

    /// Oldest first.
    pub(crate) fn origins(&self) -> Vec<Origin> {
        origin::read(&self.0.join(ORIGINS))
    }

    pub fn last_restore(&self) -> Option<LastRestore> {
        let Origin { event, txid, digest, .. } = self.origins().pop()?;
        let at = fs::metadata(self.0.join(ORIGINS)).ok()?.modified().ok()?.try_into().ok()?;
        let is_rollback = event == Event::RolledBack;
        (is_rollback || event == Event::Restored).then_some(LastRestore {
            txid,
            digest,
            at,
            is_rollback,
        })
    }

    pub(crate) fn note_origin(&self, origin: Origin, node: u64) {
        if !origin::append(&self.0.join(ORIGINS), Origin { folder: self.identity(), ..origin }) {
            let earlier = self.origins();
            warn_on_failure(
                self.write_origins(&earlier[earlier.len().saturating_sub(ORIGINS_KEPT)..], origin),
            );
            // The folder may have been deleted under us.
            warn_on_failure(self.save_node(node));
        }
    }

    /// Forgets every earlier origin, since a restore has replaced what they speak of.
    pub(crate) fn start_origins(&self, origin: Origin) -> Result<()> {
        self.write_origins(&[], origin)
    }

    fn write_origins(&self, earlier: &[Origin], newest: Origin) -> Result<()> {
        let path = self.create(ORIGINS)?;
        origin::write(&path, &[earlier, &[Origin { folder: self.identity(), ..newest }]].concat())
    }

    /// Records that the database file no longer holds what was captured from it.
    pub(crate) fn disown_file(&self) {
        let earlier = self.origins();
        let last = earlier.last().copied().unwrap_or(Origin::NONE);
        let kept = &earlier[earlier.len().saturating_sub(ORIGINS_KEPT)..];
        warn_on_failure(self.write_origins(kept, Origin { event: Event::Disowned, ..last }));
    }

    /// Lets whoever may use the database use what a restore wrote here, since the sidecar may run as
    /// another user. A folder that was there before keeps its owner and mode.
    pub(crate) fn share_like(&self, db: &fs::Metadata, is_new: bool) {
        let files = [RECEIPT, SAVED_TABLE, ORIGINS, INSTALLING].map(|name| self.0.join(name));
        is_new.then_some(&self.0).into_iter().chain(&files).for_each(|path| hand_over(path, db));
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

    fn save_node(&self, node: u64) -> Result<()> {
        if self.node() == Some(node) {
            return Ok(());
        }
        files::replace(&self.create(NODE)?, &node.to_be_bytes())
    }

    pub(crate) fn change_node(&self, clock: &dyn Clock) {
        warn_on_failure(self.save_node(new_node(clock)));
    }

    pub(crate) fn is_consent_spent(&self) -> bool {
        self.0.join(CONSENT_SPENT).exists()
    }

    pub(crate) fn set_consent_spent(&self, spent: bool) -> Result<()> {
        let path = self.create(CONSENT_SPENT)?;
        if spent { files::replace(&path, &[]) } else { files::remove(&path) }
    }

    /// When Litestream captured this very file of the replica from the database, if it did.
    pub(crate) fn litestream_captured_at(&self, header: &Header) -> Option<SystemTime> {
        let name = FileId::level0(header.max).name();
        let mut file = File::open(self.0.join(LITESTREAM_CACHE).join("0").join(name)).ok()?;
        let mut cached = [0; Header::BYTES];
        file.read_exact(&mut cached).ok()?;
        Header::parse(&cached).ok().filter(|cached| cached.time == header.time)?;
        file.metadata().and_then(|file| file.modified()).ok()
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

/// Never zero, which is what Litestream writes.
fn new_node(clock: &dyn Clock) -> u64 {
    clock.random() as u64 | 1
}

fn warn_on_failure(written: Result<()>) {
    if let Err(error) = written {
        tracing::warn!(%error, "cannot save local state");
    }
}
