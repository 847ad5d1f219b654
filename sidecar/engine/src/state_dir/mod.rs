//! The folder `.NAME-litestream/` beside a database. No other code knows the files in it.
//!
//! Only the origins and a follower's note are flushed to disk. Every file may be missing or torn, and
//! is checked when read.
//!
//! The lock and the node id are the database's. All else is a record of one replica, and lies in the
//! folder itself if there is one replica, or in `replicas/KEY/` if there are several.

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
use replica::generations::Name;
use std::io::Read;
use std::time::SystemTime;
use twox_hash::XxHash3_128;

const SAVED_TABLE: &str = "pages";
const PINNED_TABLES: &str = "pages.pinned";
const STAMP: &str = "stamp";
const RECEIPT: &str = "restored";
const INSTALLING: &str = "installing";
const NODE: &str = "node";
const STATUS: &str = "status.json";
const ROLE: &str = "role.json";
const ORIGINS: &str = "origins";
const CONSENT_SPENT: &str = "allow-bury-used";
const PLACE: &str = "place";
const CREATE_ONLY: &str = "create-only.json";
const LITESTREAM_CACHE: &str = "ltx";
/// Litestream 0.3's: the name of its generation, and its copies of the WAL.
const LITESTREAM_GENERATION: &str = "generation";
const LITESTREAM_WAL_COPIES: &str = "generations";
const REPLICAS: &str = "replicas";
/// What goes with a replica when its records move. The origins come last, since they name it.
const MOVABLE: [&str; 4] = [SAVED_TABLE, RECEIPT, CONSENT_SPENT, ORIGINS];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateDir {
    root: PathBuf,
    records: PathBuf,
}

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

    pub(crate) fn claim(&self, db: &Path, clock: &dyn Clock) -> Result<Claim> {
        let lock = File::open(self.create_root()?)
            .and_then(|dir| FileLock::try_on(dir, Access::Exclusive))
            .during(|| format!("lock {}", self.root.display()))?;
        let lock = lock.ok_or_else(|| {
            let db = db.display();
            Error::unavailable(format!(
                "another sidecar is replicating {db}; waiting for it to stop"
            ))
            .with_code(Code::DatabaseHasAnotherSidecar)
        })?;
        let last = self.latest_origin();
        let is_copy = last.is_some_and(|origin| origin.folder != self.identity());
        let recorded = self.node();
        // A restore leaves no id, but an upload does.
        let has_uploaded = last.is_some_and(|origin| origin.event == Event::Captured);
        let has_lost_node = recorded.is_none() && has_uploaded && !is_copy;
        // The restored state may not follow from what this id has sent to another replica.
        let is_restored = self.is_shared() && last.is_some_and(|it| it.event.is_restore());
        let node = recorded.filter(|_| !is_copy && !is_restored).unwrap_or_else(|| new_node(clock));
        warn_on_failure(self.save_node(node));
        Ok(Claim { node, has_lost_node, _lock: lock })
    }

    pub(crate) fn identity(&self) -> FileIdentity {
        fs::metadata(&self.root).map_or(FileIdentity::NONE, |dir| FileIdentity::of(&dir))
    }

    /// A file with no name, on the disk that the state is on.
    pub(crate) fn temporary_file(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(self.create_root()?)?)
    }

    /// Whether a sidecar has the database now.
    pub fn is_locked(&self) -> bool {
        matches!(self.keep_sidecars_out(), Ok(None))
    }

    /// No sidecar can claim the database while this lock is held. `None` if one already has.
    pub fn keep_sidecars_out(&self) -> std::io::Result<Option<FileLock>> {
        FileLock::try_on(File::open(&self.root)?, Access::Shared)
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

    /// Oldest first.
    pub(crate) fn origins(&self) -> Vec<Origin> {
        origin::read(&self.records.join(ORIGINS))
    }

    /// The last origin of any replica. One that was disowned counts only if all are.
    fn latest_origin(&self) -> Option<Origin> {
        let dated = |dir: Self| {
            let written = fs::metadata(dir.records.join(ORIGINS)).ok()?.modified().ok();
            dir.origins().pop().map(|origin| ((origin.event != Event::Disowned, written), origin))
        };
        self.of_every_replica().into_iter().filter_map(dated).max_by_key(|it| it.0).map(|it| it.1)
    }

    pub fn last_restore(&self) -> Option<LastRestore> {
        let Origin { event, txid, digest, .. } = self.origins().pop()?;
        let at = fs::metadata(self.records.join(ORIGINS)).ok()?.modified().ok()?.try_into().ok()?;
        let is_rollback = event == Event::RolledBack;
        event.is_restore().then_some(LastRestore { txid, digest, at, is_rollback })
    }

    pub(crate) fn note_origin(&self, origin: Origin, node: u64) {
        if !origin::append(
            &self.records.join(ORIGINS),
            Origin { folder: self.identity(), ..origin },
        ) {
            let earlier = self.origins();
            warn_on_failure(
                self.write_origins(&earlier[earlier.len().saturating_sub(ORIGINS_KEPT)..], origin),
            );
            // The folder may have been deleted under us.
            warn_on_failure(self.save_node(self.node().unwrap_or(node)));
        }
    }

    pub(crate) fn flush_origins(&self) -> Result<()> {
        files::flush(&self.records.join(ORIGINS))
    }

    /// Forgets every earlier origin, since a restore has replaced what they speak of.
    pub(crate) fn start_origins(&self, origin: Origin) -> Result<()> {
        self.of_other_replicas()
            .filter(|it| !it.origins().is_empty())
            .for_each(|it| it.disown_file());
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

    /// The id in the headers of this copy's uploads, if it has ever been replicated.
    pub fn node(&self) -> Option<u64> {
        let bytes = fs::read(self.root.join(NODE)).ok()?.try_into().ok()?;
        Some(u64::from_be_bytes(bytes)).filter(|&node| node != 0)
    }

    fn save_node(&self, node: u64) -> Result<()> {
        if self.node() == Some(node) {
            return Ok(());
        }
        files::replace(&self.create_root()?.join(NODE), &node.to_be_bytes())
    }

    pub(crate) fn change_node(&self, clock: &dyn Clock) -> u64 {
        let node = new_node(clock);
        warn_on_failure(self.save_node(node));
        node
    }

    pub(crate) fn is_consent_spent(&self) -> bool {
        self.records.join(CONSENT_SPENT).exists()
    }

    pub(crate) fn set_consent_spent(&self, spent: bool) -> Result<()> {
        let path = self.create(CONSENT_SPENT)?;
        if spent { files::replace(&path, &[]) } else { files::remove(&path) }
    }

    /// When Litestream captured this very file of the replica from the database, if it did.
    pub(crate) fn litestream_captured_at(&self, header: &Header) -> Option<SystemTime> {
        let name = FileId::level0(header.max).name();
        let mut file = File::open(self.root.join(LITESTREAM_CACHE).join("0").join(name)).ok()?;
        let mut cached = [0; Header::BYTES];
        file.read_exact(&mut cached).ok()?;
        Header::parse(&cached).ok().filter(|cached| cached.time == header.time)?;
        file.metadata().and_then(|file| file.modified()).ok()
    }

    /// The generation that Litestream 0.3 was writing from the database, and when it began that.
    pub(crate) fn litestream_generation(&self) -> Option<(Name, SystemTime)> {
        let path = self.root.join(LITESTREAM_GENERATION);
        let name = fs::read_to_string(&path).ok()?.parse().ok()?;
        Some((name, path.metadata().ok()?.modified().ok()?))
    }

    /// Removes Litestream's copies of its recent uploads. On its return it would take them for the
    /// position of the database, and upload them over newer files.
    pub fn remove_litestream_cache(&self) -> Result<()> {
        let cache = self.root.join(LITESTREAM_CACHE);
        if cache.exists() {
            fs::remove_dir_all(&cache)
                .during(|| format!("remove Litestream's local files in {}", cache.display()))?;
        }
        Ok(())
    }

    /// The same for Litestream 0.3, which would go on with its generation as if it had missed nothing.
    pub(crate) fn remove_litestream_generation(&self) {
        let _ = fs::remove_file(self.root.join(LITESTREAM_GENERATION));
        let _ = fs::remove_dir_all(self.root.join(LITESTREAM_WAL_COPIES));
    }
}

fn key_of(place: &str) -> String {
    format!("{:016x}", XxHash3_128::oneshot(place.as_bytes()) as u64)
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
