//! The databases of a daemon. Two paths to one file are one member.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use base::clock::SharedClock;
use base::mutex::lock;
use base::sys::fs::Inode;
use base::{Error, Result};
use engine::replicator::{Budget, Replicator, State};
use replica::Replica;
use store::{Limits, Service};
use tracing::{info, warn};

use super::{Change, DatabaseStatus, Validation, final_sync};
use crate::config::{Database, FinalSync, format_duration, real_path};

/// All that it takes to start a replicator again.
pub struct Setup {
    pub database: Database,
    pub replica: Replica,
    url: String,
}

/// The limits on requests and memory, for each storage service, so that one that is down holds up
/// no database on another.
#[derive(Default)]
pub struct ServiceLimits(HashMap<Service, (Limits, Budget)>);

impl Setup {
    pub fn new(mut database: Database, service_limits: &mut ServiceLimits) -> Self {
        let (limits, budget) = service_limits.0.entry(database.location.service()).or_default();
        database.settings.budget = budget.clone();
        let mut replica = database.replica();
        replica.store = limits.apply(replica.store);
        Self { url: database.location.url(), database, replica }
    }
}

pub struct Member {
    pub path: PathBuf,
    identity: Identity,
    setup: Option<Setup>,
    phase: Mutex<Phase>,
    /// Held from the beginning to the end of a start or a stop.
    changing: tokio::sync::Mutex<()>,
    pub validation: Mutex<Validation>,
}

enum Phase {
    Running(Replicator),
    Stopped(Box<State>),
}

impl Member {
    pub fn new(path: &Path, setup: Option<Setup>) -> Self {
        Self {
            path: path.into(),
            identity: Identity::of(path),
            setup,
            phase: Mutex::new(Phase::Stopped(Box::default())),
            changing: tokio::sync::Mutex::default(),
            validation: Mutex::default(),
        }
    }

    pub fn adopt(&self, replicator: Replicator) {
        *lock(&self.phase) = Phase::Running(replicator);
    }

    pub fn launch(&self, clock: &SharedClock) -> Result<()> {
        let Setup { database: Database { settings, location, .. }, replica, .. } = self.setup()?;
        let (db, kind) = (self.path.display(), location.backend().name());
        let interval = format_duration(settings.sync_interval);
        info!(path = %db, "initialized db");
        info!("type" = kind, "sync-interval" = interval, path = %location, %db, "replicating to");
        self.adopt(Replicator::start(settings.clone(), replica.clone(), clock.clone(), None));
        Ok(())
    }

    pub fn setup(&self) -> Result<&Setup> {
        self.setup.as_ref().ok_or_else(|| {
            Error::refused("this database stops only with its sidecar")
                .with_hint(format!("swamp-sidecar shutdown --db {}", self.path.display()))
        })
    }

    pub fn replicator(&self) -> Option<Replicator> {
        match &*lock(&self.phase) {
            Phase::Running(replicator) => Some(replicator.clone()),
            Phase::Stopped(_) => None,
        }
    }

    pub fn status(&self) -> DatabaseStatus {
        let (running, state) = match &*lock(&self.phase) {
            Phase::Running(replicator) => (true, replicator.state()),
            Phase::Stopped(state) => (false, State::clone(state)),
        };
        let validation = lock(&self.validation).clone();
        let interval = self.setup.as_ref().map(|setup| setup.database.settings.sync_interval);
        let sync_interval = interval.unwrap_or_default();
        DatabaseStatus { path: self.path.clone(), running, state, sync_interval, validation }
    }

    /// Waits for the first attempt to open the database. If that fails, the replicator keeps trying.
    pub async fn await_attach(&self) {
        let Some(replicator) = self.replicator() else { return };
        if replicator.attached().await.is_err() && !self.path.exists() {
            warn!(path = %self.path.display(), "database does not exist; waiting for it");
        }
    }

    pub async fn start(&self, clock: &SharedClock) -> Result<Change> {
        let _changing = self.changing.lock().await;
        let before = self.status();
        if !before.running {
            self.launch(clock)?;
            self.await_attach().await;
        }
        Ok(Change { made: !before.running, txid: before.state.txid })
    }

    pub async fn stop(&self, how: FinalSync) -> Result<Change> {
        self.setup()?;
        let _changing = self.changing.lock().await;
        let Some(replicator) = self.replicator() else {
            return Ok(Change { made: false, txid: self.status().state.txid });
        };
        let finished = final_sync::finish(&replicator, &self.path, how).await;
        let state = State { attached: false, ..replicator.state() };
        let known = state.txid;
        *lock(&self.phase) = Phase::Stopped(Box::new(state));
        Ok(Change { made: true, txid: finished?.or(known) })
    }
}

/// What tells one file from another without opening it, which would drop SQLite's locks.
struct Identity {
    real_path: PathBuf,
    inode: Option<Inode>,
}

fn inode(path: &Path) -> Option<Inode> {
    path.metadata().ok().map(|file| Inode::of(&file))
}

impl Identity {
    fn of(path: &Path) -> Self {
        Self { real_path: real_path(path), inode: inode(path) }
    }

    /// A remembered inode counts only while the path still has it, since numbers are reused.
    fn is_still(&self, fresh: &Self) -> bool {
        let shares = |held| fresh.inode.is_some() && held == fresh.inode;
        self.real_path.as_os_str() == fresh.real_path.as_os_str()
            || (shares(self.inode) && shares(inode(&self.real_path)))
    }
}

#[derive(Default)]
pub struct Members(BTreeMap<PathBuf, Arc<Member>>);

impl Members {
    pub fn all(&self) -> Vec<Arc<Member>> {
        self.0.values().cloned().collect()
    }

    pub fn find(&self, path: &Path) -> Option<Arc<Member>> {
        let by_identity = || {
            let identity = Identity::of(path);
            self.0.values().find(|member| member.identity.is_still(&identity))
        };
        self.0.get(path).or_else(by_identity).cloned()
    }

    /// Refuses a database that would write where another does.
    pub fn check_distinct(&self, new: &Setup) -> Result<()> {
        let settings = &new.database.settings;
        for old in self.0.values().filter_map(|member| member.setup.as_ref()) {
            let others = &old.database.settings;
            let shared = if old.url == new.url {
                format!("the replica {}", new.url)
            } else if others.state_dir.path().as_os_str() == settings.state_dir.path().as_os_str() {
                format!("the meta-path {}", settings.state_dir.path().display())
            } else {
                continue;
            };
            let (first, second) = (others.db.display(), settings.db.display());
            return Err(Error::refused(format!("{first} and {second} cannot share {shared}"))
                .with_hint("give each database a path of its own"));
        }
        Ok(())
    }

    pub fn insert(&mut self, member: Member) -> Arc<Member> {
        self.0.entry(member.path.clone()).or_insert(Arc::new(member)).clone()
    }

    pub fn remove(&mut self, member: &Arc<Member>) {
        if self.0.get(&member.path).is_some_and(|held| Arc::ptr_eq(held, member)) {
            self.0.remove(&member.path);
        }
    }
}
