//! Many replicators in one process.
//!
//! A [`Daemon`] is the set of databases, which the control socket reads and changes.

mod final_sync;
mod members;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use tracing::{info, warn};

use self::members::{Member, Members, Recipe};
use crate::clock::SharedClock;
use crate::config::{Database, FinalSync, format_duration};
use crate::replicator::{Replicator, State, Synced};
use crate::{Error, Result, Txid};

pub const CODE_NOT_FOUND: &str = "database_not_registered";
pub const CODE_NOT_OPEN: &str = "database_stopped";
pub const CODE_SYNC_TIMEOUT: &str = "sync_timed_out";

#[derive(Clone)]
pub struct Daemon(Arc<Shared>);

struct Shared {
    clock: SharedClock,
    started_at: Timestamp,
    uptime_at_start: Duration,
    final_sync: FinalSync,
    members: Mutex<Members>,
}

/// One database at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub path: PathBuf,
    pub running: bool,
    pub state: State,
    pub validation: Validation,
}

#[derive(Clone, Debug, Default)]
pub struct Validation {
    pub passed_at: Option<Timestamp>,
    /// Why the latest one did not pass.
    pub error: Option<(Timestamp, Error)>,
    /// How many found the replica broken.
    pub broken_count: u64,
}

/// What a request to start, stop or remove came to.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// False if things already were that way.
    pub made: bool,
    pub txid: Option<Txid>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Daemon {
    pub fn new(clock: SharedClock, final_sync: FinalSync) -> Self {
        let (started_at, uptime_at_start) = (clock.now(), clock.uptime());
        let members = Mutex::default();
        Self(Arc::new(Shared { clock, started_at, uptime_at_start, final_sync, members }))
    }

    /// Serves a replicator that the caller started, and that only the caller may stop.
    pub fn around(db: &Path, replicator: Replicator, clock: SharedClock) -> Self {
        let daemon = Self::new(clock, FinalSync::default());
        lock(&daemon.0.members).insert(Member::new(db, None, replicator));
        daemon
    }

    pub fn started_at(&self) -> Timestamp {
        self.0.started_at
    }

    pub fn uptime(&self) -> Duration {
        self.0.clock.uptime() - self.0.uptime_at_start
    }

    pub fn database_count(&self) -> usize {
        self.members().len()
    }

    pub fn snapshots(&self) -> Vec<Snapshot> {
        self.members().iter().map(|member| member.snapshot()).collect()
    }

    pub fn snapshot(&self, path: &Path) -> Result<Snapshot> {
        Ok(self.member(path)?.snapshot())
    }

    fn members(&self) -> Vec<Arc<Member>> {
        lock(&self.0.members).all()
    }

    fn member(&self, path: &Path) -> Result<Arc<Member>> {
        lock(&self.0.members).find(path).ok_or_else(|| {
            Error::not_found(format!("database not found: {}", path.display()))
                .with_code(CODE_NOT_FOUND)
        })
    }

    /// Starts to replicate a database. False if it is here already, under any of its paths.
    pub fn add(&self, database: Database) -> Result<bool> {
        let mut members = lock(&self.0.members);
        let path = database.settings.db.clone();
        if members.find(&path).is_some() {
            return Ok(false);
        }
        let recipe = Recipe::new(database.replica(), database);
        members.admit(&recipe)?;
        let replicator = recipe.start(&self.0.clock);
        let (db, location) = (path.display(), &recipe.database.location);
        info!(path = %db, "initialized db");
        let interval = format_duration(recipe.database.settings.sync_interval);
        let kind = location.backend().name();
        info!(%db, "type" = kind, "sync-interval" = interval, url = %location, "replicating to");
        members.insert(Member::new(&path, Some(recipe), replicator));
        Ok(true)
    }

    /// As [`Self::add`], and returns once the database is held, or known not to be.
    pub async fn register(&self, database: Database) -> Result<bool> {
        let path = database.settings.db.clone();
        let is_new = self.add(database)?;
        if is_new {
            self.member(&path)?.await_attach().await;
        }
        Ok(is_new)
    }

    pub fn replicator(&self, path: &Path) -> Result<Replicator> {
        self.member(path)?.replicator().ok_or_else(|| {
            Error::refused(format!("database not open: {}", path.display()))
                .with_code(CODE_NOT_OPEN)
        })
    }

    pub async fn sync(&self, path: &Path, limit: Duration) -> Result<Synced> {
        let replicator = self.replicator(path)?;
        tokio::time::timeout(limit, replicator.sync())
            .await
            .unwrap_or_else(|_| Err(final_sync::timed_out(&replicator, limit)))
    }

    pub async fn start(&self, path: &Path) -> Result<Change> {
        self.member(path)?.start(&self.0.clock).await
    }

    /// Stops after a final upload. If that fails, the database is stopped all the same.
    pub async fn stop(&self, path: &Path, limit: Duration) -> Result<Change> {
        self.member(path)?.stop(FinalSync { timeout: limit, ..self.0.final_sync }).await
    }

    /// As [`Self::stop`], and forgets the database. Its replica stays.
    pub async fn remove(&self, path: &Path, limit: Duration) -> Result<Change> {
        let Ok(member) = self.member(path) else { return Ok(Change { made: false, txid: None }) };
        member.recipe()?;
        let stopped = member.stop(FinalSync { timeout: limit, ..self.0.final_sync }).await;
        lock(&self.0.members).remove(&member);
        stopped.map(|change| Change { made: true, ..change })
    }

    /// Stops every database at once, each after a final upload.
    pub async fn shut_down(&self) -> Result<()> {
        let stop = async |member: Arc<Member>| {
            let error = member.stop(self.0.final_sync).await.err()?;
            warn!(db = %member.path.display(), %error, "final sync failed");
            Some(error.during(member.path.display()))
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
