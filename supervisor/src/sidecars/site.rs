//! The locks and records beside a copy that say who replicates it, and ending that process.
//!
//! `supervisor.lock` is held for a sidecar's whole life, and is the only sign of one. `use.lock` is
//! shared by the commands that use the sidecar, and exclusive for whoever ends it.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base::{Code, Context, Error, Result, printable};
use datastore::copy::LocalCopy;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

use super::plan::{FROZEN_AFTER, Observation, is_refused};
use super::presence::{Evidence, Owner, Presence, Record, owner};
use super::{PrivateDir, Verified};
use crate::identity::{SharedProcessTable, System};

const USE_LOCK_WAIT: Duration = Duration::from_secs(20);
const DEATH_WAIT: Duration = Duration::from_secs(15);
const MARK_PREFIX: &str = "replace-";
const CHECK_PREFIX: &str = "verify-";

#[derive(Clone)]
pub struct Site {
    pub copy: LocalCopy,
    pub table: SharedProcessTable,
    /// Where a sidecar that we start keeps its files.
    pub private: PrivateDir,
}

/// Who holds `supervisor.lock`.
#[derive(Clone, Debug)]
pub enum Occupant {
    Nobody,
    Ours(Verified),
    NotOurs(Owner, Option<Presence>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Shared,
    Exclusive,
}

/// Waits a tenth of the time spent so far: a short wait ends promptly, and a long one is cheap.
pub async fn pause(since: Instant) {
    sleep((since.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50))).await;
}

impl Site {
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
            opened => opened.and_then(|file| try_lock(&file, access)),
        };
        is_free.during(|| format!("lock {}", path.display()))
    }

    /// Whether a command, ours or swamp's, is using the sidecar. It changes nothing.
    pub fn is_in_use(&self) -> Result<bool> {
        Ok(!self.is_free("use.lock", Access::Exclusive)?)
    }

    /// Changes nothing.
    pub fn look(&self) -> Result<Occupant> {
        if self.is_free("supervisor.lock", Access::Shared)? {
            return Ok(Occupant::Nobody);
        }
        let record = self.record();
        let evidence = Evidence::gather(&*self.table, &record);
        Ok(match (owner(&record, &evidence, self.copy.db()), record) {
            (Owner::Ours(proof), Record::Valid(presence)) => {
                let rest = evidence.after_private_root(self.copy.db()).unwrap_or_default();
                let root = rest.split_once(" --lineage ").map_or(rest, |(root, _)| root);
                let private = PrivateDir::new(root.into(), self.copy.db());
                let idle = rest.split(' ').skip_while(|word| *word != "--idle-ms").nth(1);
                let idle = idle.and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
                Occupant::Ours(Verified { presence, proof, private, idle })
            }
            (owner, Record::Valid(presence)) => Occupant::NotOurs(owner, Some(presence)),
            (owner, _) => Occupant::NotOurs(owner, None),
        })
    }

    /// The sidecar, once a starting one has said who it is. Anybody else's is an error.
    pub async fn find(&self) -> Result<Option<Verified>> {
        let since = Instant::now();
        loop {
            match self.look()? {
                Occupant::Nobody => return Ok(None),
                Occupant::Ours(sidecar) => return Ok(Some(sidecar)),
                Occupant::NotOurs(owner, presence) => {
                    if is_refused(Observation::from(&owner), since.elapsed()) {
                        return Err(self.refusal(&owner, presence.as_ref()));
                    }
                }
            }
            pause(since).await;
        }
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
            self.file("supervisor.lock").display()
        ))
    }

    fn try_lock(&self, name: &str, access: Access) -> Result<Option<File>> {
        let path = self.file(name);
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let locked = opened.and_then(|file| Ok(try_lock(&file, access)?.then_some(file)));
        locked.during(|| format!("lock {}", path.display()))
    }

    pub fn try_supervisor_lock(&self) -> Result<Option<File>> {
        self.try_lock("supervisor.lock", Access::Exclusive)
    }

    /// False once the lock's file has been deleted, after which another sidecar could start.
    pub fn is_supervisor_lock(&self, held: &File) -> bool {
        let id = |file: fs::Metadata| (file.dev(), file.ino());
        fs::metadata(self.file("supervisor.lock")).map(id).ok() == held.metadata().map(id).ok()
    }

    pub fn try_use_lock(&self, access: Access) -> Result<Option<File>> {
        self.try_lock("use.lock", access)
    }

    /// Waits for `use.lock`. A sidecar that froze during its idle exit would hold it for ever.
    pub async fn use_lock(&self, access: Access) -> Result<File> {
        let since = Instant::now();
        let mut heard = since;
        while since.elapsed() < USE_LOCK_WAIT {
            if let Some(lock) = self.try_use_lock(access)? {
                return Ok(lock);
            }
            match self.look()? {
                Occupant::Ours(sidecar) if sidecar.ask().await.is_err() => {
                    if heard.elapsed() >= FROZEN_AFTER {
                        self.kill(&sidecar).await?;
                    }
                }
                _ => heard = Instant::now(),
            }
            pause(since).await;
        }
        let db = self.copy.db().display();
        Err(Error::unavailable(format!("another command still uses the sidecar of {db}"))
            .with_code(Code::ReplicationUnavailable)
            .with_hint("try again when it has ended"))
    }

    /// The mtime of `use.lock`.
    pub fn last_use(&self) -> Option<SystemTime> {
        fs::metadata(self.file("use.lock")).and_then(|file| file.modified()).ok()
    }

    /// A failure only brings the idle exit forward.
    pub fn note_use(&self) {
        let mut options = File::options();
        let file = options.write(true).create(true).truncate(false).open(self.file("use.lock"));
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
    }

    fn mark_path(&self, sidecar: &Verified) -> PathBuf {
        self.file(&format!("{MARK_PREFIX}{}", sidecar.pid()))
    }

    pub fn is_marked(&self, sidecar: &Verified) -> bool {
        self.mark_path(sidecar).exists()
    }

    /// A mark has the next command replace the sidecar. If it cannot be set, that command's own
    /// sync fails in the same way and tries again.
    pub fn set_marked(&self, sidecar: &Verified, marked: bool) {
        let path = self.mark_path(sidecar);
        let _ = if marked { File::create(path).map(drop) } else { fs::remove_file(path) };
    }

    /// Where a check of the replica restores it to.
    pub fn scratch_dir(&self) -> PathBuf {
        self.file(&format!("{CHECK_PREFIX}scratch"))
    }

    /// Deletes the marks and the unfinished checks of earlier sidecars.
    pub fn clear_leftovers(&self) -> Result<()> {
        for entry in fs::read_dir(self.copy.shared_dir())?.flatten() {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            if name.starts_with(MARK_PREFIX) || name.starts_with(CHECK_PREFIX) {
                let path = entry.path();
                let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
            }
        }
        Ok(())
    }

    /// Signals the sidecar's process group, if its pid still passes every test.
    pub fn signal(&self, sidecar: &Verified, signal: Signal) -> Result<()> {
        if self.is_running(sidecar)? {
            // swamp's supervisor and ours both lead their group. One started by hand may not.
            let pid = Pid::from_raw(sidecar.pid().cast_signed());
            let _ = killpg(pid, signal).or_else(|_| kill(pid, signal));
        }
        Ok(())
    }

    pub fn is_running(&self, sidecar: &Verified) -> Result<bool> {
        Ok(matches!(self.look()?, Occupant::Ours(found) if found.pid() == sidecar.pid()))
    }

    /// Ends a sidecar with no final sync, which might go to a lineage that is no longer its own.
    pub async fn kill(&self, sidecar: &Verified) -> Result<()> {
        self.signal(sidecar, Signal::SIGKILL)?;
        // Its last thread lets go of the lock a moment after it shows as a zombie.
        let holds_the_lock = || match self.look() {
            Ok(
                Occupant::Ours(Verified { presence, .. }) | Occupant::NotOurs(_, Some(presence)),
            ) => presence == sidecar.presence,
            _ => false,
        };
        wait_for_death(sidecar.pid(), holds_the_lock).await?;
        self.kill_litestream(&sidecar.presence, &sidecar.private).await
    }

    /// Ends the Litestream that a dead supervisor of swamp's has left running.
    pub async fn kill_orphan(&self) -> Result<()> {
        let record = self.record();
        let evidence = Evidence::gather(&*self.table, &record);
        match (owner(&record, &evidence, self.copy.db()), record) {
            (Owner::Unverified(_), Record::Valid(presence)) => {
                self.kill_litestream(&presence, &self.private).await
            }
            _ => Ok(()),
        }
    }

    /// No start time is recorded for the child, but only it has this copy's config in its arguments.
    async fn kill_litestream(&self, presence: &Presence, private: &PrivateDir) -> Result<()> {
        let Some(pid) = presence.litestream_pid else { return Ok(()) };
        let arguments = format!(" replicate -config {} -no-expand-env", private.config().display());
        if self.table.command_line(pid).is_some_and(|line| line.contains(&arguments)) {
            let child = self.table.running(pid);
            let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
            wait_for_death(pid, || child.is_some() && self.table.running(pid) == child).await?;
        }
        Ok(())
    }
}

async fn wait_for_death(pid: u32, is_alive: impl Fn() -> bool) -> Result<()> {
    let since = Instant::now();
    while is_alive() {
        if since.elapsed() > DEATH_WAIT {
            return Err(Error::failed(format!("the sidecar (pid {pid}) survives SIGKILL"))
                .with_code(Code::ReplicationUnavailable)
                .with_hint("it may be waiting for a disk that does not answer"));
        }
        pause(since).await;
    }
    Ok(())
}

impl From<&Owner> for Observation {
    fn from(not_ours: &Owner) -> Self {
        if matches!(not_ours, Owner::Other(_)) { Self::Stranger } else { Self::Unverified }
    }
}

fn try_lock(file: &File, access: Access) -> std::io::Result<bool> {
    match if access == Access::Shared { file.try_lock_shared() } else { file.try_lock() } {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
