//! Keeps replicas equal to one database.
//!
//! Loops share one task, and none waits for another's network requests: the monitor notices commits
//! and checkpoints the WAL. For each replica, an uploader turns them into level 0 files, and
//! maintenance compacts, snapshots and expires.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use base::clock::SharedClock;
use base::{Code, Error, Kind, Result, Txid};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use replica::Replica;
use replica::maintain::Policy;
use tokio::sync::{Notify, SetOnce};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

pub use crate::budget::Budget;
pub use crate::lineage::{Lineage, Standing};
pub use crate::settings::Settings;
pub use crate::status::{State, Tally};

use crate::admission::{ANSWER_WAIT, Siblings};
use crate::capture::{Capture, Subscriber, monitor};
use crate::lineage::Terms;
use crate::maintenance::{Maintenance, MaintenanceRequest, Scope};
use crate::request_queue::{Ending, RequestQueue};
use crate::status::Status;
use crate::uploader::{self, Destination, SyncRequest, Uploader};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Synced {
    /// The replica restores every commit made before the call at this TXID.
    pub txid: Txid,
    /// Whether that took a new TXID.
    pub changed: bool,
}

/// One of the replicas of a database.
pub struct Assignment {
    /// For the log, if there are several.
    pub name: Option<String>,
    /// Those of two replicas may differ in `sync_interval`, `maintenance` and `budget`, and must have
    /// records of their own in `state_dir`.
    pub settings: Settings,
    pub replica: Replica,
    /// The others wait longer for its first answer if so.
    pub is_waited_for: bool,
}

/// A handle on the replication of a database to one replica. Dropping the database's last one ends the task with no final sync.
#[derive(Clone)]
pub struct Replicator {
    parts: Arc<Parts>,
    _task: Arc<AbortOnDropHandle<()>>,
}

struct Parts {
    maintenance: Maintenance,
    maintenance_queue: RequestQueue<MaintenanceRequest, ()>,
    admitted: SetOnce<Result<()>>,
    /// `None` if the database has no other replica.
    siblings: Option<Siblings>,
    abandoned: Notify,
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
        let only = Assignment { name: None, settings, replica, is_waited_for: true };
        Self::launch(vec![only], clock, lineage).remove(0)
    }

    /// A replicator for each replica of one database, in the same order. They share one capture.
    pub fn start_each(assignments: Vec<Assignment>, clock: SharedClock) -> Vec<Self> {
        Self::launch(assignments, clock, None)
    }

    fn launch(
        assignments: Vec<Assignment>,
        clock: SharedClock,
        lineage: Option<Arc<dyn Lineage>>,
    ) -> Vec<Self> {
        let span = tracing::error_span!("replicator", db = %assignments[0].settings.db.display());
        let siblings = (assignments.len() > 1)
            .then(|| Siblings::new(assignments.iter().map(|it| it.is_waited_for)));
        let subscribe = |Assignment { name, settings, replica, .. }| {
            (Arc::new(Subscriber::new(settings, Status::new(clock.clone()))), (name, replica))
        };
        let (subscribers, replicas): (Vec<_>, Vec<_>) =
            assignments.into_iter().map(subscribe).unzip();
        let capture =
            Arc::new(Capture::new(clock, subscribers.clone()).stamping(lineage.is_some()));

        let (mut all, loops) = (Vec::new(), FuturesUnordered::new());
        for (index, (subscriber, (name, replica))) in
            subscribers.into_iter().zip(replicas).enumerate()
        {
            let terms = Terms::new(lineage.clone(), &subscriber.settings);
            let destination = Arc::new(Destination::new(replica, terms, &capture, subscriber));
            let seat = siblings.as_ref().map(|it| it.seat(index));
            let uploader = Uploader::new(capture.clone(), destination.clone(), seat);
            let (ending, admitted, abandoned) = Default::default();
            let (sync_queue, syncs) = RequestQueue::new(&ending);
            let (maintenance_queue, requests) = RequestQueue::new(&ending);
            let maintenance =
                Maintenance { capture: capture.clone(), destination, uploader: sync_queue };
            let siblings = siblings.clone();
            let parts = Arc::new(Parts {
                maintenance,
                maintenance_queue,
                admitted,
                siblings,
                abandoned,
                ending,
            });
            all.push(parts.clone());
            let own_span = name
                .as_ref()
                .map(|replica| tracing::error_span!(parent: &span, "replica", replica));
            let run = async move {
                let reason = tokio::select! {
                    biased;
                    reason = uploader::run(uploader, syncs, &parts.admitted) => reason,
                    reason = parts.maintenance.run(requests) => reason,
                    () = parts.abandoned.notified() => uploader::stopped(),
                };
                match name.filter(|_| reason.kind == Kind::Refused) {
                    Some(name) => (index, reason.during(format!("replica {name}"))),
                    None => (index, reason),
                }
            };
            loops.push(run.instrument(own_span.unwrap_or_else(tracing::Span::none)));
        }
        let task = run(capture, loops, EndOnDrop(all.clone())).instrument(span);
        let task = Arc::new(AbortOnDropHandle::new(tokio::spawn(task)));
        all.into_iter().map(|parts| Self { parts, _task: task.clone() }).collect()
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
    ///
    /// Of several replicas, one that is silent or known to be behind is not waited for.
    pub async fn admitted(&self) -> Result<()> {
        let silence = async {
            tokio::time::sleep(ANSWER_WAIT).await;
            if self.parts.maintenance.destination.reached.initialized() {
                std::future::pending::<()>().await;
            }
        };
        let opened = async {
            match &self.parts.siblings {
                Some(siblings) => siblings.opened().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            reason = self.parts.ending.wait() => Err(reason.clone()),
            first = self.parts.admitted.wait() => match first {
                Err(error) if error.has_code(Code::DatabaseMissing) => Ok(()),
                first => first.clone(),
            },
            () = opened => Ok(()),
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

    /// Stops at once, with no final sync.
    pub async fn abandon(&self) {
        self.parts.abandoned.notify_one();
        self.parts.ending.wait().await;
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

/// Runs until the last replica has ended, or one ends for a reason that holds for all.
async fn run(
    capture: Arc<Capture>,
    mut loops: FuturesUnordered<impl Future<Output = (usize, Error)>>,
    running: EndOnDrop,
) {
    let replicas = async {
        loop {
            let (index, reason) = loops.next().await.expect("the last one ends this loop");
            let parts = &running.0[index];
            let Some(siblings) = parts.siblings.as_ref().filter(|_| !loops.is_empty()) else {
                return reason;
            };
            if reason.kind == Kind::Refused {
                // Another writer is about to write the other replicas too, and must find them free.
                if !siblings.is_open() || reason.has_code(Code::ReplicaHasAnotherWriter) {
                    return reason;
                }
                tracing::error!(error = %reason, hint = reason.hint, "replication to one replica has stopped");
            }
            siblings.leave(index);
            parts.maintenance.destination.subscriber.has_left.store(true, Ordering::Relaxed);
            parts.end(reason);
        }
    };
    let reason = tokio::select! {
        biased;
        reason = replicas => reason,
        reason = monitor::run(&capture) => reason,
    };
    drop(loops);
    if reason.kind == Kind::Refused {
        tracing::error!(error = %reason, hint = reason.hint, "replication has stopped");
    }
    let closing = reason.clone();
    let close = move |capture: &Capture| {
        // The other writer may be a clone of this disk, whose files would pass for ours.
        if closing.has_code(Code::ReplicaHasAnotherWriter) {
            capture.change_node();
        }
        capture.checkpoint_for_stamp();
        capture.close(closing);
    };
    capture.off_thread(close).await;
    running.0.iter().for_each(|parts| parts.end(reason.clone()));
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
struct EndOnDrop(Vec<Arc<Parts>>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        let reason = Error::failed("the replicator ended unexpectedly");
        if std::thread::panicking() {
            self.0[0].maintenance.capture.close(reason.clone());
        }
        self.0.iter().for_each(|parts| parts.end(reason.clone()));
    }
}
