//! Many replicators in one process.
//!
//! A [`Daemon`] is the set of databases, which the control socket reads and changes. `service` fills
//! one from a config, and runs the socket, metrics, heartbeat and validation around it.
//! [`replicate`] is the life of that command, and [`Supervised`] the one database of a turn's sidecar.

pub mod config;
pub mod control;
mod directory;
pub mod exec;
mod final_sync;
mod heartbeat;
pub mod inspect;
mod members;
mod metrics;
pub mod replicate;
mod service;
mod status;
mod supervised;
mod validation;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use tracing::error;

use self::members::{Member, Members, ServiceLimits, Setup};
use self::status::{DatabaseStatus, Validation};
pub use self::supervised::Supervised;
use base::clock::SharedClock;
use base::mutex::lock;
use base::{Code, Error, Result, Txid};
use engine::replicator::{Replicator, Synced};

use crate::config::{Database, FinalSync};

#[derive(Clone)]
pub struct Daemon(Arc<Shared>);

struct Shared {
    clock: SharedClock,
    started_at: Timestamp,
    uptime_at_start: Duration,
    final_sync: FinalSync,
    service_limits: Mutex<ServiceLimits>,
    members: Mutex<Members>,
}

/// The outcome of a request to start, stop or remove a database.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// False if things already were that way.
    pub made: bool,
    pub txid: Option<Txid>,
}

impl Daemon {
    pub fn new(clock: SharedClock, final_sync: FinalSync) -> Self {
        let (started_at, uptime_at_start) = (clock.now(), clock.uptime());
        let (service_limits, members) = Default::default();
        Self(Arc::new(Shared {
            clock,
            started_at,
            uptime_at_start,
            final_sync,
            service_limits,
            members,
        }))
    }

    /// Serves a replicator that the caller started, and that only the caller may stop.
    pub fn around(db: &Path, replicator: Replicator, clock: SharedClock) -> Self {
        let daemon = Self::new(clock, FinalSync::default());
        lock(&daemon.0.members).insert(Member::new(db, None)).adopt(replicator);
        daemon
    }

    pub fn started_at(&self) -> Timestamp {
        self.0.started_at
    }

    pub fn now(&self) -> Timestamp {
        self.0.clock.now()
    }

    pub fn uptime(&self) -> Duration {
        self.0.clock.uptime() - self.0.uptime_at_start
    }

    pub fn database_count(&self) -> usize {
        self.members().len()
    }

    fn statuses(&self) -> Vec<DatabaseStatus> {
        self.members().iter().map(|member| member.status()).collect()
    }

    fn status(&self, path: &Path) -> Result<DatabaseStatus> {
        Ok(self.member(path)?.status())
    }

    fn members(&self) -> Vec<Arc<Member>> {
        lock(&self.0.members).all()
    }

    fn member(&self, path: &Path) -> Result<Arc<Member>> {
        lock(&self.0.members).find(path).ok_or_else(|| {
            Error::of(
                Code::DatabaseNotRegistered,
                format!("database not found: {}", path.display()),
            )
        })
    }

    /// Starts to replicate a database. False if it is here already, under any of its paths.
    pub fn add(&self, database: Database) -> Result<bool> {
        Ok(self.add_all(vec![database])?.is_empty())
    }

    /// Starts all the databases or none, and names those that were here already.
    fn add_all(&self, databases: Vec<Database>) -> Result<Vec<PathBuf>> {
        let mut members = lock(&self.0.members);
        let (mut added, mut repeated) = (Vec::new(), Vec::new());
        for database in databases {
            let path = database.settings.db.clone();
            if members.find(&path).is_some() {
                repeated.push(path);
                continue;
            }
            let setup = Setup::new(database, &mut lock(&self.0.service_limits));
            members
                .check_distinct(&setup)
                .inspect_err(|_| added.iter().for_each(|it| members.remove(it)))?;
            added.push(members.insert(Member::new(&path, Some(setup))));
        }
        for member in added {
            member.launch(&self.0.clock)?;
        }
        Ok(repeated)
    }

    /// As [`Self::add`], and returns once the read lock on the database is taken, or has failed.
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
            Error::of(Code::DatabaseStopped, format!("database not open: {}", path.display()))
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
        member.setup()?;
        let stopped = member.stop(FinalSync { timeout: limit, ..self.0.final_sync }).await;
        lock(&self.0.members).remove(&member);
        stopped.map(|change| Change { made: true, ..change })
    }

    /// Stops every database at once, each after a final upload.
    pub async fn shut_down(&self) -> Result<()> {
        let stop = async |member: Arc<Member>| {
            let error = member.stop(self.0.final_sync).await.err()?;
            error!(db = %member.path.display(), %error, "final sync failed");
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
