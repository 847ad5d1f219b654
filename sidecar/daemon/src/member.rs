//! One database of a daemon: waiting for room, running or stopped.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use base::clock::SharedClock;
use base::mutex::lock;
use base::{Code, Error, Result, Txid};
use engine::replicator::{Replicator, State};
use replica::Replica;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::config::{FinalSync, Replication, format_duration};
use crate::final_sync;
use crate::status::{DatabaseStatus, Validation};

/// All that it takes to start a replicator again.
pub struct Setup {
    pub database: Replication,
    pub replica: Replica,
}

/// The outcome of a request to start, stop or remove a database.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// False if things already were that way.
    pub made: bool,
    pub txid: Option<Txid>,
}

pub struct Member {
    pub path: PathBuf,
    /// `None` for a supervised database, which starts and stops with its process.
    setup: Option<Setup>,
    phase: watch::Sender<Phase>,
    /// Held from the beginning to the end of a start or a stop.
    pub changing: tokio::sync::Mutex<()>,
    pub validation: Mutex<Validation>,
}

enum Phase {
    /// To be launched when the limit on open files allows. The error says why that is not now.
    Queued(Option<Error>),
    Running(Replicator),
    Stopped(Box<State>),
}

impl Member {
    pub fn queued(setup: Setup) -> Self {
        Self::new(setup.database.settings.db.clone(), Some(setup), Phase::Queued(None))
    }

    pub fn supervised(path: &Path, replicator: Replicator) -> Self {
        Self::new(path.into(), None, Phase::Running(replicator))
    }

    fn new(path: PathBuf, setup: Option<Setup>, phase: Phase) -> Self {
        let (changing, validation) = Default::default();
        Self { path, setup, phase: watch::Sender::new(phase), changing, validation }
    }

    pub fn setup(&self) -> Result<&Setup> {
        self.setup.as_ref().ok_or_else(|| {
            Error::refused("this database stops only with its sidecar")
                .with_hint(format!("swamp-sidecar shutdown --db {}", self.path.display()))
        })
    }

    /// None for a supervised database.
    pub fn replicas(&self) -> Vec<Replica> {
        self.setup.iter().map(|setup| setup.replica.clone()).collect()
    }

    /// Puts the database's path before an error, unless it is the one that begins with that path.
    pub fn named_in(&self, error: Error) -> Error {
        match error.has_code(Code::ReplicaWouldBeBuried) {
            true => error,
            false => error.during(self.path.display()),
        }
    }

    pub fn is_queued(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Queued(_))
    }

    pub fn is_stopped(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Stopped(_))
    }

    pub fn enqueue(&self) {
        self.phase.send_replace(Phase::Queued(None));
    }

    /// Launches a queued member if there is room, and else notes why there is none.
    pub fn launch(&self, room: Result<()>, clock: &SharedClock) {
        let Some(Setup { database: Replication { settings, location, .. }, replica }) = &self.setup
        else {
            return;
        };
        self.phase.send_modify(|phase| match (&*phase, room) {
            (Phase::Queued(_), Ok(())) => {
                let (db, kind) = (self.path.display(), location.backend().name());
                let interval = format_duration(settings.sync_interval);
                info!(path = %db, "initialized db");
                info!("type" = kind, "sync-interval" = interval, path = %location, %db, "replicating to");
                let replicator = Replicator::start(settings.clone(), replica.clone(), clock.clone(), None);
                *phase = Phase::Running(replicator);
            }
            (Phase::Queued(_), Err(shortage)) => *phase = Phase::Queued(Some(shortage)),
            _ => {}
        });
    }

    /// Resolves when it has left the queue.
    pub async fn launched(&self) {
        let _ = self.phase.subscribe().wait_for(|phase| !matches!(phase, Phase::Queued(_))).await;
    }

    pub fn replicator(&self) -> Result<Replicator> {
        match &*self.phase.borrow() {
            Phase::Running(replicator) => Ok(replicator.clone()),
            Phase::Queued(Some(shortage)) => Err(shortage.clone()),
            _ => Err(Error::of(
                Code::DatabaseStopped,
                format!("database not open: {}", self.path.display()),
            )),
        }
    }

    pub fn status(&self) -> DatabaseStatus {
        let (running, state) = match &*self.phase.borrow() {
            Phase::Queued(shortage) => {
                let error = shortage.clone().map(|error| (jiff::Timestamp::now(), error));
                (true, State { error, ..State::default() })
            }
            Phase::Running(replicator) => (true, replicator.state()),
            Phase::Stopped(state) => (false, State::clone(state)),
        };
        let validation = lock(&self.validation).clone();
        let interval = self.setup.as_ref().map(|setup| setup.database.settings.sync_interval);
        let sync_interval = interval.unwrap_or_default();
        DatabaseStatus { path: self.path.clone(), running, state, sync_interval, validation }
    }

    /// Waits for the first attempt to open the database. If that fails, the replicator keeps trying.
    pub async fn attached(&self) -> Result<()> {
        let attached = self.replicator()?.attached().await;
        if attached.is_err() && !self.path.exists() {
            warn!(path = %self.path.display(), "database does not exist; waiting for it");
        }
        attached
    }

    /// Resolves when a replicator of this database gives up for good, as it does on a refusal.
    pub async fn halted(&self) -> Error {
        let mut phase = self.phase.subscribe();
        loop {
            tokio::select! {
                Some(reason) = async { Some(self.replicator().ok()?.halted().await) } => return reason,
                _ = phase.changed() => {}
            }
        }
    }

    /// Stops after a final upload. If that fails, the database is stopped all the same.
    pub async fn stop(&self, how: FinalSync) -> Result<Change> {
        self.setup()?;
        let _changing = self.changing.lock().await;
        if self.is_stopped() {
            return Ok(Change { made: false, txid: self.status().state.txid });
        }
        let finished = match self.replicator() {
            Ok(replicator) => final_sync::finish(&replicator, &self.path, how).await,
            Err(shortage) => Err(shortage.during("it was not replicated")),
        };
        let state = State { attached: false, ..self.status().state };
        let known = state.txid;
        self.phase.send_replace(Phase::Stopped(Box::new(state)));
        Ok(Change { made: true, txid: finished?.or(known) })
    }
}
