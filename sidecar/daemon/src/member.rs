//! One database of a daemon: waiting for room, running or stopped.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use base::clock::SharedClock;
use base::mutex::lock;
use base::{Code, Error, Result, Txid};
use engine::replicator::{Assignment, Replicator, State};
use replica::Replica;
use tokio::sync::watch;
use tracing::{info, warn};

use crate::config::{FinalSync, Replication, format_duration};
use crate::final_sync;
use crate::replicators::{Named, Replicators};
use crate::status::{DatabaseStatus, Validation};

/// All that it takes to start the replicator of one replica again.
pub struct Setup {
    pub database: Replication,
    pub replica: Replica,
    pub validation: Mutex<Validation>,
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
    /// One for each replica. A supervised database has none, and starts and stops with its process.
    pub setups: Vec<Setup>,
    phase: watch::Sender<Phase>,
    /// Held from the beginning to the end of a start or a stop.
    pub changing: tokio::sync::Mutex<()>,
}

enum Phase {
    /// To be launched when the limit on open files allows. The error says why that is not now.
    Queued(Option<Error>),
    Running(Replicators),
    Stopped(Vec<State>),
}

impl Member {
    pub fn queued(setups: Vec<Setup>) -> Self {
        Self::new(setups[0].database.settings.db.clone(), setups, Phase::Queued(None))
    }

    pub fn supervised(path: &Path, replicator: Replicator) -> Self {
        Self::new(path.into(), Vec::new(), Phase::Running(Replicators::one(replicator)))
    }

    fn new(path: PathBuf, setups: Vec<Setup>, phase: Phase) -> Self {
        Self { path, setups, phase: watch::Sender::new(phase), changing: Default::default() }
    }

    /// The settings of the first replica. A supervised database is refused.
    pub fn setup(&self) -> Result<&Setup> {
        self.setups.first().ok_or_else(|| {
            Error::refused("this database stops only with its sidecar")
                .with_hint(format!("swamp-sidecar shutdown --db {}", self.path.display()))
        })
    }

    /// None for a supervised database.
    pub fn replicas(&self) -> Vec<Replica> {
        let guarded = |Setup { database, replica, .. }: &Setup| {
            replica.clone().guarded(&database.settings.warden)
        };
        self.setups.iter().map(guarded).collect()
    }

    /// The index of the replica with this name. `None` if no name is given.
    pub fn replica_named(&self, name: &str) -> Result<Option<usize>> {
        let names: Vec<_> =
            self.setups.iter().filter_map(|it| it.database.name.as_deref()).collect();
        if name.is_empty() || names.is_empty() {
            return Ok(None);
        }
        names.iter().position(|it| *it == name).map(Some).ok_or_else(|| {
            Error::usage(format!("{} has no replica named {name:?}", self.path.display()))
                .with_hint(format!("its replicas are: {}", names.join(", ")))
        })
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
        self.phase.send_modify(|phase| match (&*phase, room) {
            (Phase::Queued(_), Ok(())) => *phase = Phase::Running(self.start(clock)),
            (Phase::Queued(_), Err(shortage)) => *phase = Phase::Queued(Some(shortage)),
            _ => {}
        });
    }

    fn start(&self, clock: &SharedClock) -> Replicators {
        let db = self.path.display();
        info!(path = %db, "initialized db");
        let assign = |Setup { database, replica, .. }: &Setup| {
            let Replication { name, settings, location, is_waited_for, .. } = database.clone();
            let (kind, interval) =
                (location.backend().name(), format_duration(settings.sync_interval));
            info!("type" = kind, "sync-interval" = interval, path = %location, %db, replica = name, "replicating to");
            Assignment { name, settings, replica: replica.clone(), is_waited_for }
        };
        let started =
            Replicator::start_each(self.setups.iter().map(assign).collect(), clock.clone());
        let name = |(replicator, Setup { database, .. }): (_, &Setup)| Named {
            name: database.name.clone(),
            is_waited_for: database.is_waited_for,
            replicator,
        };
        Replicators(started.into_iter().zip(&self.setups).map(name).collect())
    }

    /// Resolves when it has left the queue.
    pub async fn launched(&self) {
        let _ = self.phase.subscribe().wait_for(|phase| !matches!(phase, Phase::Queued(_))).await;
    }

    pub fn replicator(&self) -> Result<Replicators> {
        match &*self.phase.borrow() {
            Phase::Running(replicator) => Ok(replicator.clone()),
            Phase::Queued(Some(shortage)) => Err(shortage.clone()),
            _ => Err(Error::of(
                Code::DatabaseStopped,
                format!("database not open: {}", self.path.display()),
            )),
        }
    }

    /// One for each replica.
    pub fn statuses(&self) -> Vec<DatabaseStatus> {
        let (running, states) = match &*self.phase.borrow() {
            Phase::Queued(shortage) => {
                let error = shortage.clone().map(|error| (jiff::Timestamp::now(), error));
                (true, vec![State { error, ..State::default() }; self.setups.len()])
            }
            Phase::Running(all) => (true, all.0.iter().map(|it| it.replicator.state()).collect()),
            Phase::Stopped(states) => (false, states.clone()),
        };
        let describe = |(index, state)| {
            let status =
                DatabaseStatus { path: self.path.clone(), running, state, ..Default::default() };
            let Some(Setup { database, validation, .. }) = self.setups.get(index) else {
                return status;
            };
            DatabaseStatus {
                replica: database.name.clone(),
                is_optional: !database.is_waited_for,
                sync_interval: database.settings.sync_interval,
                validation: lock(validation).clone(),
                ..status
            }
        };
        states.into_iter().enumerate().map(describe).collect()
    }

    /// That of the first replica that is waited for, which speaks where one TXID must do for all.
    pub fn status(&self) -> DatabaseStatus {
        self.statuses().into_iter().find(|it| !it.is_optional).expect("one is waited for")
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
        let states = self.statuses().into_iter().map(|it| State { attached: false, ..it.state });
        self.phase.send_replace(Phase::Stopped(states.collect()));
        let known = self.status().state.txid;
        Ok(Change { made: true, txid: finished?.or(known) })
    }
}
