//! A sidecar from its start to its final sync, apart from its process, its locks and its socket.
//! The simulation runs this too.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base::{Code, Error, Kind, Result};
use daemon::Supervised;
use datastore::copy::LocalCopy;
use datastore::{Datastore, Fence};
use engine::replicator::Settings;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::collector::Collector;
use super::historian::Historian;
use super::verifier::Verifier;
use crate::sidecars::pause;

/// A killed sidecar does not release all its locks in the same instant.
const PREDECESSOR_WAIT: Duration = Duration::from_secs(1);

/// Whether commands still need the sidecar.
pub trait Usage {
    /// While it is held, no command can begin.
    type Lock;

    fn is_idle(&mut self) -> Result<bool>;

    fn lock_if_idle(&mut self) -> Result<Option<Self::Lock>>;
}

#[derive(Clone, Copy)]
pub struct Timing {
    /// How often to look whether a verification or the idle exit is due.
    pub tick: Duration,
    pub verify_interval: Duration,
    /// How long after the last sync its head goes into the history.
    pub history_delay: Duration,
    /// How long the final sync may take.
    pub stop_wait: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Idle,
    Signalled,
    SocketDeleted,
    /// Another sidecar may have started since, so there is no final sync.
    LockDeleted,
    /// There is no final sync.
    Superseded,
}

impl Exit {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Idle => "it is idle",
            Self::Signalled => "it was signalled",
            Self::SocketDeleted | Self::LockDeleted => "its files were deleted",
            Self::Superseded => "its lineage is superseded",
        }
    }
}

pub struct Ended<Lock> {
    pub exit: Exit,
    pub final_sync: Result<()>,
    /// Keep it until the sidecar is gone, so that no command takes it for a running one.
    pub lock: Option<Lock>,
}

#[derive(Clone)]
pub struct Sidecar {
    pub database: Supervised,
    pub collector: Collector,
    pub(super) historian: Arc<Historian>,
    pub(super) verifier: Verifier,
    timing: Timing,
}

impl Sidecar {
    /// Starts to replicate the copy into `lineage`. A verification restores it to `scratch_dir`.
    pub fn start(
        copy: &LocalCopy,
        settings: Settings,
        datastore: &Datastore,
        lineage: Fence,
        scratch_dir: PathBuf,
        timing: Timing,
    ) -> Self {
        let standing = datastore::state::standing_of(datastore, lineage, &copy.state());
        let (replica, clock) = (datastore.replica(lineage), datastore.clock().clone());
        let historian = Historian::new(datastore, lineage, standing.clone());
        let database = Supervised::start(settings, replica, clock.clone(), historian.clone());
        let verifier = Verifier {
            copy: copy.clone(),
            scratch_dir,
            lineage,
            standing,
            database: database.clone(),
            clock,
            interval: timing.verify_interval,
            attempt: None,
        };
        let collector = Collector::new(datastore, lineage, historian.clone());
        Self { database, collector, historian, verifier, timing }
    }

    /// Fails if a `replicate` has the database. One that is only busy or missing is attached to later.
    pub async fn attached(&self) -> Result<()> {
        let since = Instant::now();
        loop {
            match self.database.replicator.attached().await {
                Err(error) if !error.has_code(Code::DatabaseHasAnotherSidecar) => {
                    let is_temporary = matches!(error.kind, Kind::Unavailable | Kind::NotFound);
                    return if is_temporary { Ok(()) } else { Err(error) };
                }
                Err(_) if since.elapsed() < PREDECESSOR_WAIT => pause(since).await,
                Err(_) => {
                    return Err(Error::refused("another process replicates this database")
                        .with_code(Code::DatabaseHasAnotherSidecar)
                        .with_hint(
                            "stop its `replicate`: a copy is replicated by its own sidecar",
                        ));
                }
                Ok(()) => return Ok(()),
            }
        }
    }

    /// Runs until it is idle or superseded, or until `stop` resolves.
    pub async fn run<U: Usage>(
        self,
        usage: U,
        stop: impl Future<Output = Exit>,
    ) -> Result<Ended<U::Lock>> {
        tokio::select! {
            biased;
            ended = self.run_until_exit(usage, stop) => ended,
            never = self.collector.run(&self.database.replicator) => match never {},
            never = self.historian.run(&self.database.replicator, self.timing.history_delay) => match never {},
        }
    }

    async fn run_until_exit<U: Usage>(
        &self,
        usage: U,
        stop: impl Future<Output = Exit>,
    ) -> Result<Ended<U::Lock>> {
        let (exit, lock) = tokio::select! {
            biased;
            () = self.superseded() => (Exit::Superseded, None),
            exit = stop => (exit, None),
            idle = self.until_idle(usage) => idle?,
        };
        let final_sync = match exit {
            Exit::Superseded | Exit::LockDeleted => Ok(()),
            _ => {
                let collected = timeout(self.timing.stop_wait, async {
                    self.collector.finished().await;
                    self.historian.catch_up(&self.database.replicator).await;
                });
                tokio::join!(biased; self.final_sync(), collected).0
            }
        };
        Ok(Ended { exit, final_sync, lock })
    }

    async fn superseded(&self) {
        match self.database.replicator.halted().await {
            reason if reason.has_code(Code::LineageSuperseded) => return,
            reason if reason.has_code(Code::ReplicaHasAnotherWriter) => {
                self.verifier.record_broken(&reason);
            }
            _ => {}
        }
        // The sidecar stays up, so that `status` and the next sync learn the reason.
        std::future::pending().await
    }

    async fn until_idle<U: Usage>(&self, mut usage: U) -> Result<(Exit, Option<U::Lock>)> {
        let mut verifier = self.verifier.clone();
        loop {
            sleep(self.timing.tick).await;
            if verifier.run_if_due(false).await.is_break() {
                break;
            }
            if !usage.is_idle()? {
                continue;
            }
            // These may take long, so they run before the lock is taken, and hold up no command.
            if verifier.run_if_due(true).await.is_break() {
                break;
            }
            self.historian.catch_up(&self.database.replicator).await;
            if let Err(error) = self.database.maintain_before_exit().await {
                warn!(%error, "maintenance is left to the next sidecar");
            }
            self.collector.finished().await;
            if let Some(lock) = usage.lock_if_idle()? {
                return Ok((Exit::Idle, Some(lock)));
            }
        }
        Ok((Exit::Superseded, None))
    }

    async fn final_sync(&self) -> Result<()> {
        let stopped = timeout(self.timing.stop_wait, self.database.replicator.stop()).await;
        match stopped.unwrap_or_else(|_| Err(Error::unavailable("the time for it ran out"))) {
            Err(error) if !error.has_code(Code::LineageSuperseded) => {
                Err(error.during("the final sync failed"))
            }
            _ => Ok(()),
        }
    }
}
