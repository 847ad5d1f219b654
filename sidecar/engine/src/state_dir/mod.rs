//! The folder `.NAME-litestream/` beside a database. No other code knows the files in it.
//!
//! Only the origins and a follower's note are flushed to disk. Every file may be missing or torn, and
//! is checked when read.
//!
//! The lock and the node id are the database's. All else is a record of one replica, and lies in the
//! folder itself if there is one replica, or in `replicas/KEY/` if there are several.

mod claim;
mod litestream;
mod origin;
mod provenance;
mod receipt;
mod saved_table;
mod stamp;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub(crate) use claim::Claim;
pub(crate) use origin::{Event, ORIGINS_KEPT, Origin};
pub use provenance::LastRestore;
pub(crate) use receipt::{ORIGINALS_BYTES_MAX, Receipt};
pub(crate) use saved_table::AppendBudget;
pub use saved_table::SavedTable;
pub(crate) use stamp::{EXCEPTIONS_MAX, Settled, Stamp};

use base::sys::access::hand_over;
use base::sys::fs::{FileIdentity, FileStatus, create_private_dir};
use base::{Context, Pgno, Result, Txid, files};
use ltx::digest::Digest;
use ltx::page_table::PageTable;
use twox_hash::XxHash3_128;

const SAVED_TABLE: &str = "pages";
const PINNED_TABLES: &str = "pages.pinned";
const STAMP: &str = "stamp";
const RECEIPT: &str = "restored";
const INSTALLING: &str = "installing";
const STATUS: &str = "status.json";
const ROLE: &str = "role.json";
const ORIGINS: &str = "origins";
const CONSENT_SPENT: &str = "allow-bury-used";
const PLACE: &str = "place";
const CREATE_ONLY: &str = "create-only.json";
const LITESTREAM_CACHE: &str = "ltx";
const REPLICAS: &str = "replicas";
/// What goes with a replica when its records move. The origins come last, since they name it.
const MOVABLE: [&str; 4] = [SAVED_TABLE, RECEIPT, CONSENT_SPENT, ORIGINS];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateDir {
    root: PathBuf,
    records: PathBuf,
}

impl StateDir {
    pub fn at(path: PathBuf) -> Self {
        Self { records: path.clone(), root: path }
    }

    /// The default place, which is also Litestream's.
    pub fn beside(db: &Path) -> Self {
        let mut name = OsString::from(".");
        name.push(db.file_name().unwrap_or_default());
        name.push("-litestream");
        Self::at(db.with_file_name(name))
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// The same folder, for one of several replicas. Its records go by its place, so that its name
    /// and its position in the config may change.
    pub fn of_replica(&self, place: &str) -> Self {
        Self { root: self.root.clone(), records: self.root.join(REPLICAS).join(key_of(place)) }
    }

    /// Whether the database was last admitted to the replica at this place.
    pub(crate) fn is_about(&self, place: &str) -> bool {
        fs::read_to_string(self.records.join(PLACE)).is_ok_and(|key| key == key_of(place))
    }

    pub(crate) fn note_place(&self, place: &str) {
        if !self.is_about(place) {
            let write = |path: PathBuf| files::replace(&path, key_of(place).as_bytes());
            warn_on_failure(self.create(PLACE).and_then(write));
        }
    }

    /// The same folder for each replica that may have records here, in the config or not.
    pub fn of_every_replica(&self) -> Vec<Self> {
        let listed = fs::read_dir(self.root.join(REPLICAS)).into_iter().flatten().flatten();
        let mut folders: Vec<_> = listed.map(|it| it.path()).filter(|it| it.is_dir()).collect();
        folders.sort();
        let all = [self.root.clone()].into_iter().chain(folders);
        all.map(|records| Self { root: self.root.clone(), records }).collect()
    }

    pub(crate) fn of_other_replicas(&self) -> impl Iterator<Item = Self> {
        self.of_every_replica().into_iter().filter(move |it| it != self)
    }

    /// Whether the database has, or has had, several replicas.
    pub(crate) fn is_shared(&self) -> bool {
        self.records != self.root || self.root.join(REPLICAS).exists()
    }

    /// Takes over records that were kept for this replica under another key.
    pub(crate) fn take_records(&self, from: &Self) -> Result<()> {
        for name in MOVABLE {
            let (from, to) = (from.records.join(name), self.create(name)?);
            match fs::rename(&from, &to) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => files::remove(&to)?,
                moved => moved.during(|| format!("move {}", from.display()))?,
            }
        }
        Ok(())
    }

    /// Where [`store::create_only`] keeps the result of its probe.
    pub(crate) fn create_only_memo(&self) -> PathBuf {
        self.create(CREATE_ONLY).unwrap_or_else(|_| self.records.join(CREATE_ONLY))
    }

    fn create(&self, name: &str) -> Result<PathBuf> {
        create_private_dir(&self.records).map(|()| self.records.join(name))
    }

    fn create_root(&self) -> Result<&Path> {
        create_private_dir(&self.root).map(|()| &*self.root)
    }

    pub(crate) fn identity(&self) -> FileIdentity {
        fs::metadata(&self.root).map_or(FileIdentity::NONE, |dir| FileIdentity::of(&dir))
    }

    /// A file with no name, on the disk that the state is on.
    pub(crate) fn temporary_file(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(self.create_root()?)?)
    }

    /// What the last daemon said of the database.
    pub fn status(&self) -> Result<Option<Vec<u8>>> {
        match fs::read(self.records.join(STATUS)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            read => {
                read.map(Some).during(|| format!("read {}", self.records.join(STATUS).display()))
            }
        }
    }

    pub fn save_status(&self, status: &[u8]) -> Result<()> {
        files::replace(&self.create(STATUS)?, status)
    }

    /// What an instance of `replicate -lease` last said of itself.
    pub fn role(&self) -> Option<Vec<u8>> {
        fs::read(self.root.join(ROLE)).ok()
    }

    /// It fails if the folder does not exist.
    pub fn save_role(&self, role: &[u8]) -> Result<()> {
        files::replace(&self.root.join(ROLE), role)
    }

    /// The files and folders that only save work, and that `reset` removes.
    pub fn caches(&self) -> Vec<PathBuf> {
        let tables = |dir: Self| [SAVED_TABLE, PINNED_TABLES].map(|name| dir.records.join(name));
        let tables = self.of_every_replica().into_iter().flat_map(tables);
        [self.root.join(LITESTREAM_CACHE)]
            .into_iter()
            .chain(tables)
            .filter(|it| it.exists())
            .collect()
    }

    pub fn saved_table(&self) -> Option<SavedTable> {
        Some(self.resume_table()?.0)
    }

    /// For a process that is about to need the saved table.
    pub fn read_table_ahead(&self) {
        saved_table::read_ahead(&self.records.join(SAVED_TABLE));
    }

    pub(crate) fn resume_table(&self) -> Option<(SavedTable, Option<AppendBudget>)> {
        SavedTable::read(self.records.join(SAVED_TABLE), |_, _, _| ())
    }

    /// Visits each recent table, oldest first, with the pages that differ from the one before.
    pub(crate) fn table_history(
        &self,
        visit: impl FnMut(Txid, &PageTable, &[Pgno]),
    ) -> Option<SavedTable> {
        Some(SavedTable::read(self.records.join(SAVED_TABLE), visit)?.0)
    }

    /// A recent or pinned table with this digest.
    pub(crate) fn earlier_table(&self, digest: Digest) -> Option<PageTable> {
        [PINNED_TABLES, SAVED_TABLE].into_iter().find_map(|name| {
            let mut found = None;
            SavedTable::read(self.records.join(name), |_, table, _| {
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
        let (pinned, saved) = (self.records.join(PINNED_TABLES), self.records.join(SAVED_TABLE));
        if !saved_table::has_record(&pinned, wanted) && self.unpin_tables().is_ok() {
            let _ = fs::hard_link(saved, pinned);
        }
    }

    /// Whether a sidecar has sent this state, and never learnt that it was stored.
    pub(crate) fn is_unanswered(&self, digest: Digest) -> bool {
        self.origins().iter().any(|it| (it.event, it.digest) == (Event::Captured, digest))
            && !saved_table::has_record(&self.records.join(SAVED_TABLE), digest)
    }

    pub(crate) fn unpin_tables(&self) -> Result<()> {
        files::remove(&self.records.join(PINNED_TABLES))
    }

    pub(crate) fn table_saved_at(&self) -> Option<SystemTime> {
        fs::metadata(self.records.join(SAVED_TABLE)).and_then(|file| file.modified()).ok()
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
        saved_table::renumber(&self.records.join(SAVED_TABLE), digest, txid);
    }

    /// The digest of the state that a sync has just returned as `txid`. `None` if the sidecar has
    /// gone on since, or is Litestream, which leaves an earlier table in place.
    pub fn digest_of_sync(&self, txid: Txid) -> Option<Digest> {
        let digest = saved_table::last_digest(&self.records.join(SAVED_TABLE), txid)?;
        (!self.root.join(LITESTREAM_CACHE).exists()).then_some(digest)
    }

    /// The stamp, if it is about a database file with this status.
    pub(crate) fn stamp(&self, file: FileStatus) -> Option<Stamp> {
        Stamp::parse(&fs::read(self.records.join(STAMP)).ok()?, file)
    }

    /// A failure only costs a pass over the database, since an earlier stamp stays true.
    pub(crate) fn save_stamp(&self, stamp: &Stamp, file: Settled) {
        let _ =
            stamp.to_bytes(file).map(|record| files::replace(&self.records.join(STAMP), &record));
    }

    /// For a caller that has found a page to differ, as a failing disk can make it.
    pub(crate) fn remove_stamp(&self) -> Result<()> {
        files::remove(&self.records.join(STAMP))
    }

    /// Lets whoever may use the database use what a restore wrote here, since the sidecar may run as
    /// another user. A folder that was there before keeps its owner and mode.
    pub(crate) fn share_like(&self, db: &fs::Metadata, is_new: bool) {
        let files = [RECEIPT, SAVED_TABLE, ORIGINS, INSTALLING].map(|name| self.records.join(name));
        let below = [self.root.join(REPLICAS), self.records.clone()];
        let below = below.iter().filter(|_| self.records != self.root);
        let folders = is_new.then_some(&self.root).into_iter().chain(below);
        folders.chain(&files).for_each(|path| hand_over(path, db));
        self.of_other_replicas().for_each(|it| hand_over(&it.records.join(ORIGINS), db));
    }

    pub(crate) fn receipt(&self) -> Option<Receipt> {
        Receipt::parse(&fs::read(self.records.join(RECEIPT)).ok()?)
    }

    pub(crate) fn save_receipt(&self, receipt: &Receipt) -> Result<()> {
        files::replace(&self.create(RECEIPT)?, &receipt.to_bytes())
    }

    /// Notes the state that a follower has and the one that it is about to install, since a kill or
    /// a power cut may leave either with no receipt.
    pub(crate) fn note_installing(&self, from: Option<Digest>, to: Digest) -> Result<()> {
        let lines: String = from.into_iter().chain([to]).map(|it| format!("{it}\n")).collect();
        files::replace_durably(&self.create(INSTALLING)?, lines.as_bytes())
    }

    pub(crate) fn was_installing(&self, fingerprint: Digest) -> bool {
        fs::read_to_string(self.records.join(INSTALLING))
            .is_ok_and(|noted| noted.lines().any(|it| it == fingerprint.to_string()))
    }

    pub(crate) fn is_consent_spent(&self) -> bool {
        self.records.join(CONSENT_SPENT).exists()
    }

    pub(crate) fn set_consent_spent(&self, spent: bool) -> Result<()> {
        let path = self.create(CONSENT_SPENT)?;
        if spent { files::replace(&path, &[]) } else { files::remove(&path) }
    }
}

fn key_of(place: &str) -> String {
    format!("{:016x}", XxHash3_128::oneshot(place.as_bytes()) as u64)
}

fn warn_on_failure(written: Result<()>) {
    if let Err(error) = written {
        tracing::warn!(%error, "cannot save local state");
    }
}
