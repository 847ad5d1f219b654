//! Keeps one replica equal to one database.
//!
//! Three loops share one task, and none waits for another's network requests: the monitor notices
//! commits and checkpoints the WAL, the uploader turns them into level 0 files, and maintenance
//! compacts, snapshots and expires.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use base::clock::SharedClock;
use base::{Code, Error, Kind, Result, Txid};
use replica::Replica;
use replica::maintain::Policy;
use tokio::sync::SetOnce;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

pub use crate::budget::Budget;
pub use crate::lineage::{Lineage, Standing};
pub use crate::settings::Settings;
pub use crate::status::{State, Tally};

use crate::capture::{Capture, Subscriber, monitor};
use crate::lineage::{Guard, Terms};
use crate::maintenance::{Maintenance, MaintenanceRequest, Scope};
use crate::request_queue::{Ending, RequestQueue};
use crate::status::Status;
use crate::uploader::{self, Destination, SyncRequest, Uploader};

/// How long [`Replicator::admitted`] waits for a store that does not answer.
const FIRST_ANSWER_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Synced {
    /// The replica restores every commit made before the call at this TXID.
    pub txid: Txid,
    /// Whether that took a new TXID.
    pub changed: bool,
}

/// A handle on a replicator's task. Dropping the last one ends the task with no final sync.
#[derive(Clone)]
pub struct Replicator {
    parts: Arc<Parts>,
    _task: Arc<AbortOnDropHandle<()>>,
}

struct Parts {
    maintenance: Maintenance,
    maintenance_queue: RequestQueue<MaintenanceRequest, ()>,
    admitted: SetOnce<Result<()>>,
    ending: Ending,
}

impl Replicator {
    /// Attaches at once, or as soon as the database exists. Under a `lineage` the datastore's turns
    /// decide what may be uploaded, so no database is refused.
    pub fn start(
        settings: Settings,
        replica: Replica,
        clock: SharedClock,
        lineage: Option<Arc<dyn Lineage>>,
    ) -> Self {
        let span = tracing::error_span!("replicator", db = %settings.db.display());
        let terms = Terms::new(lineage, &settings);
        let subscriber = Arc::new(Subscriber::new(Status::new(clock.clone())));
        let capture = Capture::new(settings, clock, vec![subscriber.clone()]);
        let capture = Arc::new(capture.stamping(terms.guard == Guard::Lease));
        let destination = Arc::new(Destination::new(replica, terms, &capture, subscriber));
        let uploader = Uploader::new(capture.clone(), destination.clone());

        let ending = Ending::default();
        let (sync_queue, syncs) = RequestQueue::new(&ending);
        let (maintenance_queue, requests) = RequestQueue::new(&ending);
        let maintenance =
            Maintenance { capture: capture.clone(), destination, uploader: sync_queue };
        let parts =
            Arc::new(Parts { maintenance, maintenance_queue, admitted: SetOnce::new(), ending });
        let running = EndOnDrop(parts.clone());
        let task = async move {
            let reason = tokio::select! {
                biased;
                reason = uploader::run(uploader, syncs, &running.0.admitted) => reason,
                reason = running.0.maintenance.run(requests) => reason,
                reason = monitor::run(&capture) => reason,
            };
            if reason.kind == Kind::Refused {
                tracing::error!(error = %reason, hint = reason.hint, "replication has stopped");
            }
            let closing = reason.clone();
            let close = move |capture: &Capture| {
                // The other writer may be a clone of this disk, whose files would pass for ours.
                if closing.has_code(Code::ReplicaHasAnotherWriter) {
                    capture.settings.state_dir.change_node(&*capture.clock);
                }
                capture.checkpoint_for_stamp();
                capture.close(closing);
            };
            capture.off_thread(close).await;
            running.0.end(reason);
        };
        Self { parts, _task: Arc::new(AbortOnDropHandle::new(tokio::spawn(task.instrument(span)))) }
    }

    /// Never waits for the replicator.
    pub fn state(&self) -> State {
        self.parts.status().get()
    }

    /// Takes the read lock if it is not yet held. It needs no network.
    pub async fn attached(&self) -> Result<()> {
        self.parts.maintenance.capture.off_thread(Capture::catch_up).await.map(drop)
    }

    /// Waits until the database is admitted to the replica, caught up if need be, or is found not
    /// to exist yet. An error of `Kind::Refused` is final. After any other the task keeps trying.
    pub async fn admitted(&self) -> Result<()> {
        let silence = async {
            tokio::time::sleep(FIRST_ANSWER_WAIT).await;
            if self.parts.maintenance.destination.reached.initialized() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            reason = self.parts.ending.wait() => Err(reason.clone()),
            first = self.parts.admitted.wait() => match first {
                Err(error) if error.has_code(Code::DatabaseMissing) => Ok(()),
                first => first.clone(),
            },
            () = silence => Err(Error::of(Code::BucketUnreachable, "the replica does not answer")),
        }
    }

    /// Makes every earlier commit restorable. It fails when one attempt has; the task keeps trying.
    pub async fn sync(&self) -> Result<Synced> {
        let before = self.parts.status().update(|state| state.txid);
        let txid = self.ask(SyncRequest::SYNC).await?;
        Ok(Synced { txid, changed: Some(txid) != before })
    }

    /// Syncs, then makes sure of a level 9 file at the newest TXID.
    pub async fn snapshot(&self) -> Result<Txid> {
        self.parts.maintenance.snapshot().await
    }

    /// Writes a new snapshot from the live database, above a replica that was found damaged.
    pub async fn repair(&self) -> Result<Txid> {
        self.ask(SyncRequest::REPAIR).await
    }

    /// Does the compaction, snapshot and retention that `policy` makes due now.
    pub async fn maintain(&self, policy: Policy) -> Result<()> {
        self.parts.maintenance_queue.ask(MaintenanceRequest { policy, scope: Scope::Due }).await
    }

    /// As [`Self::maintain`], and also compacts what would otherwise wait for the next sidecar.
    pub async fn maintain_before_exit(&self, policy: Policy) -> Result<()> {
        self.parts
            .maintenance_queue
            .ask(MaintenanceRequest { policy, scope: Scope::BeforeExit })
            .await
    }

    /// Compacts only as far as it takes to get past the gaps that lost files have left.
    pub async fn bridge_holes(&self, policy: Policy) -> Result<()> {
        self.parts.maintenance_queue.ask(MaintenanceRequest { policy, scope: Scope::Gaps }).await
    }

    /// Tries a final sync once, saves the local state and closes the database.
    /// `None` means that there was no database to sync.
    pub async fn stop(&self) -> Result<Option<Txid>> {
        let last = self.ask(SyncRequest::LAST).await;
        self.parts.ending.wait().await;
        match last {
            Err(error) if error.has_code(Code::DatabaseMissing) => Ok(None),
            last => last.map(Some),
        }
    }

    /// Resolves if the replicator gives up for good.
    pub async fn halted(&self) -> Error {
        match self.parts.ending.wait().await {
            reason if reason.has_code(Code::ReplicatorStopped) => std::future::pending().await,
            reason => reason.clone(),
        }
    }

    async fn ask(&self, request: SyncRequest) -> Result<Txid> {
        Ok(self.parts.maintenance.uploader.ask(request).await?.txid)
    }
}

impl Parts {
    fn status(&self) -> &Status {
        self.maintenance.destination.status()
    }

    /// The first reason stands.
    fn end(&self, reason: Error) {
        if !self.ending.initialized() {
            self.status().end(&reason);
            let _ = self.ending.set(reason);
        }
    }
}

/// Even a panic must not leave callers waiting, the WAL pinned, or a state that looks healthy.
struct EndOnDrop(Arc<Parts>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        let reason = Error::failed("the replicator ended unexpectedly");
        if std::thread::panicking() {
            self.0.maintenance.capture.close(reason.clone());
        }
        self.0.end(reason);
    }
}
