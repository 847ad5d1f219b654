//! One checkout's copy of the database, and `.NAME-replication/` beside it. That is the shared
//! directory: swamp, our commands and the sidecar all use its files.

pub(crate) mod database;
mod records;
mod signature;
mod turn_lock;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use base::clock::blocking;
use base::lock::FileLock;
use base::{Code, Context, Error, Kind, Result};
use engine::restore::{Finding, Integrity, examine};
use engine::state_dir::StateDir;
use rusqlite::Connection;
use rusqlite::config::DbConfig;

use self::database::open;
use self::records::StateLineage;
pub use self::records::{
    Covered, FileIdentity, Local, OwnLineage, Position, Previous, Provenance, SnapshotTxid, Verdict,
};
pub use self::signature::{FileTimes, Signature};
pub use self::turn_lock::TurnLock;
use crate::contents::{Contents, ContentsOf};
use crate::files::{self, read_json, write_json};
use crate::{Event, Events, Fence};

/// Nobody else may write the shared directory.
const UNTRUSTED_MODE: u32 = 0o022;

const POSITION: &str = "copy.json";
const WRITING: &str = "lineage.json";
const PROVENANCE: &str = "ties.json";
const VERDICT: &str = "replica-verify.json";
const STATE_LINEAGE: &str = "litestream-state.json";
/// Where [`crate::contents::Spent`] version numbers wait for the next write.
pub const SPENT_VERSIONS: &str = "high-waters.json";
const READ_TIMES: &str = "read-times.json";
const EPOCH: &str = "epoch.json";
const RESTORE_LOCK: &str = "restore.lock";

#[derive(Clone, Debug)]
pub struct LocalCopy {
    db: PathBuf,
    shared_dir: PathBuf,
}

impl LocalCopy {
    /// Finds the real path of a database that need not exist. It creates nothing.
    pub fn locate(db: &Path) -> Result<Self> {
        let db = base::paths::real_path(db)?;
        let is_file = fs::metadata(&db).map_or(true, |found| found.is_file());
        let Some(file_name) = db.file_name().filter(|_| is_file) else {
            return Err(Error::usage(format!("{} is not a file", db.display()))
                .with_hint("--db names the database file, such as data/commits.db"));
        };
        let mut name = OsString::from(".");
        name.extend([file_name, "-replication".as_ref()]);
        Ok(Self { shared_dir: db.with_file_name(name), db })
    }

    pub fn db(&self) -> &Path {
        &self.db
    }

    pub fn shared_dir(&self) -> &Path {
        &self.shared_dir
    }

    pub(crate) fn folder(&self) -> &Path {
        self.db.parent().expect("a real path with a file name has a parent")
    }

    /// Creates the database's folder and the shared directory, and refuses one that is not ours.
    pub fn prepare_dir(&self) -> Result<()> {
        let folder = self.folder();
        base::sys::disk::create_dirs(folder, 0o777)
            .during(|| format!("create {}", folder.display()))?;
        files::trusted_dir(&self.shared_dir, UNTRUSTED_MODE)
    }

    /// Refuses a shared directory that is not ours, and creates none.
    pub fn check_dir(&self) -> Result<()> {
        files::check_trusted(&self.shared_dir, UNTRUSTED_MODE)
    }

    pub fn state(&self) -> Local {
        Local {
            file: self.file(),
            position: self.position(),
            writing: self.writing(),
            provenance: self.provenance(),
        }
    }

    fn provenance(&self) -> Provenance {
        read_json(&self.shared_dir.join(PROVENANCE)).unwrap_or_default()
    }

    /// `None` if the database is missing or has no bytes.
    pub fn file(&self) -> Option<FileIdentity> {
        fs::metadata(&self.db).ok().filter(|file| file.len() > 0).as_ref().map(FileIdentity::from)
    }

    pub fn position(&self) -> Option<Position> {
        read_json(&self.shared_dir.join(POSITION))
    }

    pub(crate) fn set_position(&self, position: &Position) -> Result<()> {
        write_json(&self.shared_dir.join(POSITION), position)
    }

    pub fn writing(&self) -> Option<OwnLineage> {
        read_json(&self.shared_dir.join(WRITING))
    }

    pub(crate) fn set_writing(&self, writing: &OwnLineage) -> Result<()> {
        self.edit_provenance(|known| known.last_fence = Some(writing.last_fence))?;
        write_json(&self.shared_dir.join(WRITING), writing)
    }

    /// Notes that the copy's lineage goes on under the lease at `fence`.
    pub fn extend_writing(&self, fence: Fence) -> Result<()> {
        let extended = self.writing().map(|writing| OwnLineage { last_fence: fence, ..writing });
        extended.map_or(Ok(()), |writing| self.set_writing(&writing))
    }

    /// The caller holds the [`TurnLock`].
    pub(crate) fn edit_provenance(&self, edit: impl FnOnce(&mut Provenance)) -> Result<()> {
        let mut provenance = self.provenance();
        edit(&mut provenance);
        write_json(&self.shared_dir.join(PROVENANCE), &provenance)
    }

    /// The file times at which a reader last found the copy in its approved state.
    pub(crate) fn read_times(&self) -> Option<FileTimes> {
        read_json(&self.shared_dir.join(READ_TIMES))
    }

    pub(crate) fn set_read_times(&self, times: FileTimes) -> Result<()> {
        write_json(&self.shared_dir.join(READ_TIMES), &times)
    }

    /// An id that changes before any restore that drops or replaces commits. A caller that keeps
    /// something derived from the copy compares it with the one that it saw last.
    pub fn epoch(&self) -> Option<String> {
        read_json(&self.shared_dir.join(EPOCH))
    }

    /// The caller holds the [`TurnLock`].
    pub fn epoch_or_start(&self, new_id: impl FnOnce() -> String) -> Result<String> {
        self.epoch().map_or_else(|| self.start_epoch(new_id()), Ok)
    }

    pub(crate) fn start_epoch(&self, id: String) -> Result<String> {
        base::files::replace_durably(&self.shared_dir.join(EPOCH), &crate::record::encode(&id))?;
        Ok(id)
    }

    /// Durably removes `copy.json` and `lineage.json`, so that the next turn restores the copy.
    pub(crate) fn forget(&self) -> Result<()> {
        for name in [WRITING, POSITION] {
            base::files::remove(&self.shared_dir.join(name))?;
        }
        base::files::flush(&self.shared_dir)
    }

    pub fn verdict(&self) -> Option<Verdict> {
        read_json(&self.shared_dir.join(VERDICT))
    }

    pub fn set_verdict(&self, verdict: &Verdict) -> Result<()> {
        write_json(&self.shared_dir.join(VERDICT), verdict)
    }

    pub(crate) fn clear_verdict(&self) -> Result<()> {
        base::files::remove(&self.shared_dir.join(VERDICT))
    }

    /// The lineage of the sidecar's state directory.
    pub fn state_lineage(&self) -> Option<Fence> {
        let stated = read_json::<StateLineage>(&self.shared_dir.join(STATE_LINEAGE));
        stated.map(|state| state.lineage_fence).or_else(|| Some(self.position()?.lineage_fence))
    }

    pub fn set_state_lineage(&self, lineage_fence: Fence) -> Result<()> {
        write_json(&self.shared_dir.join(STATE_LINEAGE), &StateLineage { lineage_fence })
    }

    /// The fence of the write turn that now holds this copy and is open to commands.
    pub fn turn_in_progress(&self) -> Option<Fence> {
        TurnLock::open_turn(&self.shared_dir)
    }

    /// What an unfinished turn left in the copy is gone, or has been let through.
    pub(crate) fn forget_unfinished_turn(&self) -> Result<()> {
        base::files::remove(&self.shared_dir.join(turn_lock::WRITER))
    }

    /// The lock for a restore, which swamp takes too.
    pub fn try_lock_restore(&self) -> Result<Option<FileLock>> {
        FileLock::try_take(&self.shared_dir.join(RESTORE_LOCK))
    }

    /// Whether some numbers still wait to be written into the log.
    pub fn has_spent_versions(&self) -> bool {
        self.shared_dir.join(SPENT_VERSIONS).exists()
    }

    /// For a copy that passes to another datastore, where its data names mean nothing.
    pub(crate) fn forget_spent_versions(&self) -> Result<()> {
        base::files::remove(&self.shared_dir.join(SPENT_VERSIONS))
    }

    /// Runs `work` on a connection of its own, off the runtime. The database must exist.
    pub async fn with_db<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.db.clone();
        blocking(move || {
            let db = open(&path)?;
            let outcome = work(&db);
            // Checkpoints are left to the sidecar, since the file's stamp outlasts only its own.
            let has_wal = FileTimes::read(&path).wal().is_some();
            db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_wal)?;
            outcome
        })
        .await
    }

    /// The same, with the implementation of [`Contents`] that suits the database.
    pub async fn with_contents<T: Send + 'static>(
        &self,
        contents_of: ContentsOf,
        work: impl FnOnce(&dyn Contents, &Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_db(move |db| work(contents_of(db)?, db)).await
    }

    /// Refuses a file that is no SQLite database. It must exist.
    pub async fn check_is_database(&self) -> Result<()> {
        self.with_db(|_| Ok(())).await
    }

    /// A database that was moved away may have left commits in its WAL, or a rollback journal
    /// without which it is damaged. SQLite would delete either.
    pub fn keep_orphaned_journals(&self, now: jiff::Timestamp, events: &Events) -> Result<()> {
        let wal = FileTimes::read(&self.db).wal();
        let approved = self.provenance().approved.filter(|it| !it.is_pending);
        let is_published = wal == approved.and_then(|it| it.times?.wal());
        for suffix in (!is_published).then_some("-wal").into_iter().chain(["-journal"]) {
            let file = base::paths::companion(&self.db, suffix);
            if self.file().is_none() && !engine::restore::is_absent(&file)? {
                let kept = engine::restore::store_kept_copy(&file, &self.db, suffix, now)?;
                events(Event::Kept(kept));
            }
        }
        Ok(())
    }

    /// Refuses a database that `replicate` serves, which would upload what a restore puts there.
    /// The copy's own sidecar must have been stopped. Nothing attaches while the result is held.
    pub async fn keep_replicators_out(&self) -> Result<Option<FileLock>> {
        // The locks of a sidecar that was killed may take a moment to go.
        for _ in 0..20 {
            match StateDir::beside(&self.db).keep_sidecars_out() {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
                Ok(None) => tokio::time::sleep(files::LOCK_POLL).await,
                locked => return Ok(locked?),
            }
        }
        Err(Error::refused(format!("another process replicates {}", self.db.display()))
            .with_code(Code::DatabaseHasAnotherSidecar)
            .with_hint(
                "check --db: a database is either a checkout's copy, or served by `replicate`",
            ))
    }

    /// Creates an empty database, and forgets what was recorded of an earlier one at its path.
    pub async fn create(&self) -> Result<()> {
        self.forget()?;
        self.edit_provenance(|known| known.approved = None)?;
        let path = self.db.clone();
        blocking(move || {
            let create = || Connection::open(&path)?.pragma_update(None, "journal_mode", "WAL");
            create().during(|| format!("create {}", path.display()))
        })
        .await
    }

    /// Whether the copy is sound enough to replace a replica that was found broken.
    pub async fn passes_quick_check(&self) -> Result<bool> {
        let db = self.db.clone();
        let check = self
            .with_db(move |_| Ok(!matches!(examine(&db, Integrity::Quick)?, Finding::Damaged(_))));
        match check.await {
            Err(Error { kind: Kind::Damaged, .. }) => Ok(false),
            passed => passed,
        }
    }

    /// The earlier states that restores have set aside, oldest first.
    pub fn kept_copies(&self) -> Vec<PathBuf> {
        engine::restore::kept_copies(&self.db)
    }
}
