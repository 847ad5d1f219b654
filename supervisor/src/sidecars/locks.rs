//! The locks and records beside a copy that say who replicates it.
//!
//! A sidecar holds `supervisor.lock` for its whole life, and nothing else proves that one runs.
//! Commands that use the sidecar share `use.lock`, and whoever ends it takes that exclusively.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base::lock::{Access, FileLock};
use base::sys::fs::Inode;
use base::{Code, Context, Error, Result, printable};
use datastore::copy::LocalCopy;

use super::presence::{Evidence, Owner, Presence, Record, owner};
use super::{PrivateDir, RunningSidecar, arguments};
use crate::identity::{SharedProcessTable, System};

const SUPERVISOR_LOCK: &str = "supervisor.lock";
const USE_LOCK: &str = "use.lock";
const MARK_PREFIX: &str = "replace-";
const VERIFY_PREFIX: &str = "verify-";

#[derive(Clone)]
pub struct SidecarLocks {
    pub copy: LocalCopy,
    pub table: SharedProcessTable,
    /// Where a sidecar that we start keeps its files.
    pub private: PrivateDir,
}

/// Who holds `supervisor.lock`.
#[derive(Clone, Debug)]
pub enum LockHolder {
    Nobody,
    Ours(RunningSidecar),
    NotOurs(Owner, Option<Presence>),
}

impl LockHolder {
    pub fn ours(&self) -> Option<&RunningSidecar> {
        if let Self::Ours(sidecar) = self { Some(sidecar) } else { None }
    }
}

impl SidecarLocks {
    /// Creates nothing.
    pub fn of(db: &Path) -> Result<Self> {
        let copy = LocalCopy::locate(db)?;
        let private = PrivateDir::new(PrivateDir::default_root(), copy.db());
        Ok(Self { copy, table: System::shared(), private })
    }

    fn file(&self, name: &str) -> PathBuf {
        self.copy.shared_dir().join(name)
    }

    pub fn presence_path(&self) -> PathBuf {
        self.file("presence.json")
    }

    pub fn record(&self) -> Record {
        Record::read(&self.presence_path(), self.table.me().uid)
    }

    fn is_free(&self, name: &str, access: Access) -> Result<bool> {
        let path = self.file(name);
        let is_free = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
            opened => opened.and_then(|file| Ok(FileLock::try_on(file, access)?.is_some())),
        };
        is_free.during(|| format!("lock {}", path.display()))
    }

    /// Whether a command, ours or swamp's, is using the sidecar. It changes nothing.
    pub fn is_in_use(&self) -> Result<bool> {
        Ok(!self.is_free(USE_LOCK, Access::Exclusive)?)
    }

    /// It changes nothing.
    pub fn holder(&self) -> Result<LockHolder> {
        if self.is_free(SUPERVISOR_LOCK, Access::Shared)? {
            return Ok(LockHolder::Nobody);
        }
        let record = self.record();
        let evidence = Evidence::gather(&*self.table, &record);
        Ok(match (owner(&record, &evidence, self.copy.db()), record) {
            (Owner::Ours(proof), Record::Valid(presence)) => {
                let line = evidence.command_line.unwrap_or_default();
                let rest = arguments::after_private_root(&line, self.copy.db()).unwrap_or_default();
                let root = rest.split_once(" --lineage ").map_or(rest, |(root, _)| root);
                let private = PrivateDir::new(root.into(), self.copy.db());
                let idle = rest.split(' ').skip_while(|word| *word != "--idle-ms").nth(1);
                let idle = idle.and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
                LockHolder::Ours(RunningSidecar { presence, proof, private, idle })
            }
            (owner, Record::Valid(presence)) => LockHolder::NotOurs(owner, Some(presence)),
            (owner, _) => LockHolder::NotOurs(owner, None),
        })
    }

    pub fn refusal(&self, owner: &Owner, presence: Option<&Presence>) -> Error {
        let who = presence.map(|presence| {
            format!(" (pid {} on {})", presence.supervisor_pid, printable(&presence.hostname))
        });
        Error::refused(format!(
            "the sidecar of {}{} is not ours to use or stop: {owner}",
            self.copy.db().display(),
            who.unwrap_or_default(),
        ))
        .with_code(Code::ReplicationUnavailable)
        .with_hint(format!(
            "have its owner run `swamp-sidecar shutdown`, wait until whatever locks {} exits, \
             or use a copy of your own",
            self.file(SUPERVISOR_LOCK).display()
        ))
    }

    pub fn try_supervisor_lock(&self) -> Result<Option<FileLock>> {
        FileLock::try_take(&self.file(SUPERVISOR_LOCK))
    }

    /// False once the lock's file has been deleted, after which another sidecar could start.
    pub fn is_supervisor_lock(&self, held: &FileLock) -> bool {
        let inode = |file: std::io::Result<_>| file.ok().map(|file| Inode::of(&file));
        inode(fs::metadata(self.file(SUPERVISOR_LOCK))) == inode(held.file().metadata())
    }

    pub fn try_use_lock(&self, access: Access) -> Result<Option<FileLock>> {
        FileLock::try_take_as(&self.file(USE_LOCK), access)
    }

    /// When a command last used the sidecar: the mtime of `use.lock`.
    pub fn last_use(&self) -> Option<SystemTime> {
        fs::metadata(self.file(USE_LOCK)).and_then(|file| file.modified()).ok()
    }

    /// A failure only brings the idle exit forward.
    pub fn note_use(&self) {
        let mut options = File::options();
        let file = options.write(true).create(true).truncate(false).open(self.file(USE_LOCK));
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
    }

    fn mark_path(&self, sidecar: &RunningSidecar) -> PathBuf {
        self.file(&format!("{MARK_PREFIX}{}", sidecar.pid()))
    }

    pub fn is_marked(&self, sidecar: &RunningSidecar) -> bool {
        self.mark_path(sidecar).exists()
    }

    /// The next command replaces a marked sidecar. Without the mark it would do so too, but only
    /// after a failed sync, so a failure here is ignored.
    pub fn set_marked(&self, sidecar: &RunningSidecar, marked: bool) {
        let path = self.mark_path(sidecar);
        let _ = if marked { File::create(path).map(drop) } else { fs::remove_file(path) };
    }

    /// The folder into which a verification restores the replica.
    pub fn scratch_dir(&self) -> PathBuf {
        self.file(&format!("{VERIFY_PREFIX}scratch"))
    }

    /// Deletes the marks and the unfinished verifications of earlier sidecars.
    pub fn clear_leftovers(&self) -> Result<()> {
        for entry in fs::read_dir(self.copy.shared_dir())?.flatten() {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if name.starts_with(MARK_PREFIX) || name.starts_with(VERIFY_PREFIX) {
                let path = entry.path();
                let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            }
        }
        Ok(())
    }
}
