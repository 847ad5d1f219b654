//! The set of databases, and adding, starting, stopping and removing them.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::SharedClock;
use base::mutex::lock;
use base::sys::process::open_files_limit;
use base::{Code, Error, Result};
use engine::replicator::Replicator;
use futures::future::join_all;
use jiff::Timestamp;
use store::Warden;
use tracing::{error, warn};

use crate::config::{Database, FinalSync};
use crate::member::{Change, Member};
use crate::open_files::OpenFilesLimit;
use crate::registry::Registry;
use crate::status::DatabaseStatus;
use crate::status_file::StatusFile;

#[derive(Clone)]
pub struct Daemon {
    pub clock: SharedClock,
    pub started_at: Timestamp,
    uptime_at_start: Duration,
    pub final_sync: FinalSync,
    /// For a database that is registered, and so has no entry in the config.
    pub keys: store::Keys,
    pub warden: Option<Arc<dyn Warden>>,
    /// Whether only the config says which databases it has.
    pub is_fixed: bool,
    registry: Arc<Mutex<Registry>>,
    /// Whether some database has no room, which is logged once.
    is_short: Arc<AtomicBool>,
}

impl Daemon {
    pub fn new(clock: SharedClock, final_sync: FinalSync) -> Self {
        let (started_at, uptime_at_start) = (clock.now(), clock.uptime());
        Self {
            clock,
            started_at,
            uptime_at_start,
            final_sync,
            keys: store::Keys::default(),
            warden: None,
            is_fixed: false,
            registry: Arc::default(),
            is_short: Arc::default(),
        }
    }

    /// Serves a replicator that the caller started, and that only the caller may stop.
    pub fn around(db: &Path, replicator: Replicator, clock: SharedClock) -> Self {
        let daemon = Self::new(clock, FinalSync::default());
        lock(&daemon.registry).insert(Member::supervised(db, replicator), Vec::new());
        daemon
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    pub fn uptime(&self) -> Duration {
        self.clock.uptime() - self.uptime_at_start
    }

    pub fn members(&self) -> Vec<Arc<Member>> {
        lock(&self.registry).members().cloned().collect()
    }

    /// One for each replica of each database.
    pub fn statuses(&self) -> Vec<DatabaseStatus> {
        self.members().iter().flat_map(|member| member.statuses()).collect()
    }

    pub fn member(&self, path: &Path) -> Result<Arc<Member>> {
        let cause = || format!("database not found: {}", path.display());
        lock(&self.registry)
            .find(path)
            .ok_or_else(|| Error::of(Code::DatabaseNotRegistered, cause()))
    }

    /// Queues a database for [`Self::launch_queued`]. `None` if it is here already, under any path.
    pub fn add(&self, database: Database) -> Result<Option<Arc<Member>>> {
        let member = lock(&self.registry).add(database)?;
        for setup in member.iter().flat_map(|member| &member.setups) {
            lock(&setup.validation).passed_at = StatusFile::last_validation(setup);
        }
        Ok(member)
    }

    /// Starts to replicate as many queued databases as the limit on open files allows.
    pub fn launch_queued(&self) {
        let (registry, limit) = (lock(&self.registry), OpenFilesLimit(open_files_limit()));
        let wanted = registry.members().filter(|member| !member.is_stopped());
        let (queued, running): (Vec<_>, Vec<_>) = wanted.partition(|member| member.is_queued());
        let shortage = limit.exceeded_by(queued.len() + running.len());
        let is_short = queued.len() + running.len() > limit.databases();
        if !self.is_short.swap(is_short, Ordering::Relaxed) && is_short {
            warn!(error = %shortage, hint = shortage.hint, "some databases must wait for room");
        }
        for (place, member) in (running.len()..).zip(queued) {
            let room = if place < limit.databases() { Ok(()) } else { Err(shortage.clone()) };
            member.launch(room, &self.clock);
        }
    }

    /// Adds and starts a database. False if it is here already.
    pub async fn register(&self, mut database: Database) -> Result<bool> {
        if self.is_fixed {
            return Err(Error::refused(
                "under -lease, no standby would have a registered database",
            )
            .with_hint("add it to the config of every instance, or use `dir` with `watch`"));
        }
        database.settings.warden = self.warden.clone();
        let Some(member) = self.add(database)? else { return Ok(false) };
        self.launch(&member).await.map(|()| true)
    }

    pub async fn start(&self, path: &Path) -> Result<Change> {
        let member = self.member(path)?;
        let _changing = member.changing.lock().await;
        let before = member.status();
        if !before.running {
            member.enqueue();
            self.launch(&member).await?;
        }
        Ok(Change { made: !before.running, txid: before.state.txid })
    }

    /// Returns once the read lock on the database is taken, or has failed and will be tried again.
    async fn launch(&self, member: &Member) -> Result<()> {
        self.launch_queued();
        member.replicator().map_err(|shortage| shortage.during("the database waits for room"))?;
        let _ = member.attached().await;
        Ok(())
    }

    /// Stops after a final upload. If that fails, the database is stopped all the same.
    pub async fn stop(&self, path: &Path, limit: Duration) -> Result<Change> {
        let stopped =
            self.member(path)?.stop(FinalSync { timeout: limit, ..self.final_sync }).await;
        self.launch_queued();
        stopped
    }

    /// As [`Self::stop`], and forgets the database. Its replica stays.
    pub async fn remove(&self, path: &Path, limit: Duration) -> Result<Change> {
        let Ok(member) = self.member(path) else { return Ok(Change { made: false, txid: None }) };
        member.setup()?;
        let stopped = self.stop(&member.path, limit).await;
        lock(&self.registry).remove(&member);
        stopped.map(|change| Change { made: true, ..change })
    }

    /// Stops every database at once, each after a final upload.
    pub async fn shut_down(&self) -> Result<()> {
        let stop = async |member: Arc<Member>| {
            let error = member.stop(self.final_sync).await.err()?;
            if !matches!(error.code, Some(Code::TooManyDatabases | Code::ReplicaLeaseHeld)) {
                error!(db = %member.path.display(), %error, "final sync failed");
            }
            Some(member.named_in(error))
        };
        let outcomes = join_all(self.members().into_iter().map(stop)).await;
        let mut failures = outcomes.into_iter().flatten();
        match (failures.next(), failures.count()) {
            (None, _) => Ok(()),
            (Some(first), 0) => Err(first),
            (Some(first), others) => Err(first.during(format!("{} databases failed", others + 1))),
        }
    }
}
