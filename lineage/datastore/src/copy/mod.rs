//! One checkout's copy of the database, and the shared directory beside it.

pub(crate) mod database;
mod records;

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use base::clock::blocking;
use base::{Code, Context, Error, Kind, Result};
use engine::restore::{Finding, Integrity, examine};
use rusqlite::Connection;

use self::database::open;
use self::records::StateLineage;
pub use self::records::{
    Covered, FileIdentity, Local, Position, Previous, SnapshotTxid, Ties, Verdict, Writing,
};
use base::lock::FileLock;

use crate::Fence;
use crate::contents::{Contents, ContentsOf};
use crate::files::{self, read_json, write_json};

/// Nobody else may write the shared directory.
const UNTRUSTED_MODE: u32 = 0o022;

const POSITION: &str = "copy.json";
const WRITING: &str = "lineage.json";
const TIES: &str = "ties.json";
const VERDICT: &str = "replica-verify.json";
const STATE_LINEAGE: &str = "litestream-state.json";
/// Where [`crate::contents::Spent`] version numbers wait for the next write.
pub const SPENT_VERSIONS: &str = "high-waters.json";
const TURN_LOCK: &str = "turn.lock";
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
        fs::create_dir_all(folder).during(|| format!("create {}", folder.display()))?;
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
            ties: read_json(&self.shared_dir.join(TIES)).unwrap_or_default(),
        }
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

    pub fn writing(&self) -> Option<Writing> {
        read_json(&self.shared_dir.join(WRITING))
    }

    pub(crate) fn set_writing(&self, writing: &Writing) -> Result<()> {
        write_json(&self.shared_dir.join(WRITING), writing)
    }

    /// Notes that the copy's lineage goes on under the lease at `fence`.
    pub fn extend_writing(&self, fence: Fence) -> Result<()> {
        let extended = self.writing().map(|writing| Writing { last_fence: fence, ..writing });
        extended.map_or(Ok(()), |writing| self.set_writing(&writing))
    }

    pub(crate) fn set_ties(&self, ties: &Ties) -> Result<()> {
        write_json(&self.shared_dir.join(TIES), ties)
    }

    /// Withdraws, durably, the claims that the copy is current and that its lineage may go on.
    pub(crate) fn forget(&self) -> Result<()> {
        base::files::remove(&self.shared_dir.join(WRITING))?;
        base::files::remove(&self.shared_dir.join(POSITION))?;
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

    /// The lock that a write turn holds throughout, and a reader while it restores.
    pub fn try_lock_turn(&self) -> Result<Option<FileLock>> {
        let lock = FileLock::try_take(&self.shared_dir.join(TURN_LOCK))?;
        lock.map(|lock| Ok(lock.file().set_len(0).map(|()| lock)?)).transpose()
    }

    /// Fails if the lock has left its path, since a restore may then have run under the turn.
    pub fn check_turn_lock(&self, lock: &FileLock) -> Result<()> {
        let path = self.shared_dir.join(TURN_LOCK);
        let held = FileIdentity::from(&lock.file().metadata()?);
        if path.metadata().is_ok_and(|found| FileIdentity::from(&found) == held) {
            return Ok(());
        }
        let cause = format!("{} was moved or deleted during the turn", path.display());
        Err(Error::of(
            Code::ReplicationUnconfirmed,
            format!("{cause}; the changes are not published"),
        )
        .with_hint("look for them in the copy, or after its next restore in a kept copy"))
    }

    /// Lets the commands that run inside a turn find it.
    pub fn announce_turn(&self, lock: &FileLock, fence: Fence) -> Result<()> {
        Ok(lock.file().write_all_at(fence.to_string().as_bytes(), 0)?)
    }

    /// From here on they wait for a turn of their own.
    pub fn withdraw_turn(&self, lock: &FileLock) -> Result<()> {
        Ok(lock.file().set_len(0)?)
    }

    /// The fence at which the write turn that now holds this copy began.
    pub fn turn_in_progress(&self) -> Option<Fence> {
        let path = self.shared_dir.join(TURN_LOCK);
        let fence = read_json(&path)?;
        matches!(FileLock::try_take(&path), Ok(None)).then_some(fence)
    }

    /// The lock that swamp, too, takes for a restore.
    pub fn try_lock_restore(&self) -> Result<Option<FileLock>> {
        FileLock::try_take(&self.shared_dir.join(RESTORE_LOCK))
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
        blocking(move || work(&open(&path)?)).await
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

    /// Creates an empty database. What the files beside it said of its predecessor no longer holds.
    pub async fn create(&self) -> Result<()> {
        self.forget()?;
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
