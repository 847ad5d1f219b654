//! Compaction, snapshots and retention, beside the uploads and never in their way.

use std::sync::Arc;
use std::time::Duration;

use base::{Backoff, Code, Error, Kind, Result, Txid};
use replica::maintain::{self, Policy, Task};
use replica::timeline::Tags;
use replica::{FileInfo, Level};
use tokio::time::sleep;

use crate::capture::Capture;
use crate::lineage::Guard;
use crate::request_queue::Inbox;
use crate::uploader::{Destination, SyncQueue, SyncRequest};

const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(5));
/// The wall clock may jump while we sleep towards a moment on it.
const SLEEP_MAX: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub struct MaintenanceRequest {
    pub policy: Policy,
    pub scope: Scope,
}

#[derive(Clone, Copy)]
pub enum Scope {
    Due,
    /// Also compact what would otherwise wait for the next sidecar.
    BeforeExit,
    /// Only compact past the gaps that lost files have left.
    Gaps,
}

pub struct Maintenance {
    pub capture: Arc<Capture>,
    pub destination: Arc<Destination>,
    pub uploader: SyncQueue,
}

/// The published head, and the replica's newest TXID when it was read.
type HeadRead = Option<(Option<Txid>, Option<Txid>)>;

impl Maintenance {
    /// Returns only if the replicator must give up.
    pub async fn run(&self, mut inbox: Inbox<MaintenanceRequest, ()>) -> Error {
        let (destination, own) =
            (&self.destination, self.destination.settings().maintenance.as_ref());
        let (mut head, mut rest, mut retries) = (None, None::<Duration>, RETRIES);
        loop {
            let wait = rest.or_else(|| self.due_in(own?, head));
            let (request, queued) = tokio::select! {
                biased;
                Some(queued) = inbox.recv() => (queued.request.clone(), Some(queued)),
                () = destination.catalog_changed.notified(), if rest.is_none() && wait != Some(Duration::ZERO) => continue,
                () = sleep(wait.unwrap_or_default().min(SLEEP_MAX)), if wait.is_some() => {
                    rest = rest.and_then(|rest| rest.checked_sub(SLEEP_MAX));
                    match own.filter(|&policy| rest.is_none() && self.due_in(policy, head) == Some(Duration::ZERO)) {
                        Some(policy) => (MaintenanceRequest { policy: policy.clone(), scope: Scope::Due }, None),
                        None => continue,
                    }
                }
            };
            let result = self.carry_out(&request, &mut head, queued.is_none()).await;
            let failure = result.clone().err().map(|error| (destination.clock.now(), error));
            destination.status().update(|state| state.maintenance_error = failure);
            rest = match &result {
                Ok(wait) => {
                    retries.reset();
                    destination.terms.maintenance_pause.filter(|_| queued.is_none()).or(*wait)
                }
                Err(error) if error.kind == Kind::Refused => return error.clone(),
                Err(error) => {
                    tracing::warn!(%error, "maintenance failed");
                    own.map(|_| retries.pause())
                }
            };
            if let Some(queued) = queued {
                queued.answer(result.map(drop));
            }
        }
    }

    fn due_in(&self, policy: &Policy, head: HeadRead) -> Option<Duration> {
        let now = self.destination.clock.now();
        let cache = self.destination.cache();
        let catalog = cache.whole_catalog()?;
        // A head read before the last upload may be out of date. Assuming that the newest TXID is
        // published makes a task fall due, and that reads the head.
        let newest = catalog.newest();
        let head = head.filter(|&(_, when)| when == newest).map_or(newest, |(head, _)| head);
        let keep_from = self.destination.terms.keep_from(head);
        let level0 = maintain::level0_counts(catalog, policy, now, keep_from);
        let due = maintain::next_due(catalog, policy, now, keep_from);
        drop(cache);
        self.destination.status().update(|state| state.level0 = level0);
        due.map(|due| due.duration_since(now).try_into().unwrap_or(Duration::ZERO))
    }

    /// How long a deletion must wait, because another writer may rely on the names being taken.
    fn wait_before(&self, task: &Task) -> Option<Duration> {
        let Destination { terms, clock, .. } = &*self.destination;
        let (Task::Delete(files), Guard::Admission) = (task, terms.guard) else { return None };
        let freed = files.iter().filter(|id| id.level == Level::ZERO).map(|id| id.max).max()?;
        let wait = self.destination.cache().ownership.wait_before_freeing(freed, clock.uptime());
        Some(wait).filter(|wait| !wait.is_zero())
    }

    /// Does every task that is due. If `may_wait`, it leaves a deletion that must wait, and says how long.
    async fn carry_out(
        &self,
        request: &MaintenanceRequest,
        head_read: &mut HeadRead,
        may_wait: bool,
    ) -> Result<Option<Duration>> {
        let destination = &self.destination;
        if destination.status().update(|state| state.txid.is_none()) {
            self.uploader.ask(SyncRequest::PROOF).await?;
        }
        let newest = destination.cache().catalog().newest();
        let head = destination.terms.head().await?;
        *head_read = Some((head, newest));
        let keep_from = destination.terms.keep_from(head);
        // Tasks are judged by the time at which the request began, so that it ends however fast the
        // uploads come. That time is kept near the present, or new files would seem to be misdated.
        let began = destination.clock.now();
        let next = |policy: &Policy| {
            let now = began.max(destination.clock.now() - SLEEP_MAX);
            let cache = destination.cache();
            let catalog = cache.whole_catalog()?;
            match request.scope {
                Scope::Due => maintain::next_task(catalog, policy, now, keep_from),
                Scope::BeforeExit => maintain::task_before_exit(catalog, policy, now, keep_from),
                Scope::Gaps => maintain::gap_task(catalog, policy, now),
            }
        };
        let (mut policy, mut outcome) = (request.policy.clone(), Ok(None));
        while let Some(task) = next(&policy) {
            // Wait for memory first, since the proof of ownership may expire meanwhile.
            let _share = destination.settings().budget.task(&task).await;
            if !destination.is_proven() {
                self.uploader.ask(SyncRequest::PROOF).await?;
            }
            let Some(task) = next(&policy) else { break };
            if let Some(wait) = self.wait_before(&task).filter(|_| may_wait) {
                (policy.delete, outcome) = (false, Ok(Some(wait)));
                continue;
            }
            let sweeps = task == Task::Snapshot && policy.delete;
            let deletes = matches!(task, Task::Delete(_));
            if let Err(error) = self.perform(task).await {
                match error.kind {
                    // A store that forbids deletion still gets its compactions and snapshots.
                    Kind::Failed if deletes => {
                        (policy.delete, outcome) = (false, Err(error));
                        continue;
                    }
                    Kind::Damaged => drop(self.uploader.ask(SyncRequest::REPAIR).await?),
                    Kind::NotFound => drop(self.uploader.ask(SyncRequest::LISTING).await?),
                    // Old files wait for their key, which is no reason to stop the uploads.
                    _ if error.has_code(Code::EncryptionKeyWrong) => {
                        return Err(Error { kind: Kind::Failed, ..error });
                    }
                    _ => {}
                }
                return Err(error);
            }
            // A datastore keeps its tags outside its lineages.
            if sweeps && destination.terms.guard == Guard::Admission {
                Tags::of(&destination.replica).tidy(destination.clock.now()).await;
            }
        }
        outcome
    }

    async fn perform(&self, task: Task) -> Result<()> {
        let Destination { replica, clock, .. } = &*self.destination;
        match task {
            Task::Snapshot => drop(self.snapshot().await?),
            Task::Compact(compaction) => {
                let began = clock.uptime();
                let file = maintain::compact(replica, &compaction).await?;
                clock.reach("compaction: stored, not yet recorded").await;
                self.record(file, began).await?;
                tracing::info!(level = file.id.level.get(), min_txid = %file.id.min, max_txid = %file.id.max, size = file.size, "compaction complete");
            }
            Task::Delete(files) => {
                // Forgotten first, since a request that fails may still have deleted them. A listing
                // brings back those that remain.
                files.iter().for_each(|&id| self.destination.cache().deleted(id));
                replica.delete(&files).await?;
                let kind = if files.iter().all(|id| id.level == Level::ZERO) { "l0 " } else { "" };
                tracing::info!(deleted = files.len(), "{kind}retention enforced");
            }
        }
        Ok(())
    }

    /// Adds a file to the catalog. If its upload `began` long ago, the replica is listed instead:
    /// the file may be lost again, and its entry would hide that from a listing under way.
    async fn record(&self, file: FileInfo, began: Duration) -> Result<()> {
        if !self.destination.is_recent(began) {
            return self.uploader.ask(SyncRequest::LISTING).await.map(drop);
        }
        self.destination.cache().stored(file);
        Ok(())
    }

    /// Syncs, then makes sure of a level 9 file at the TXID reached.
    pub async fn snapshot(&self) -> Result<Txid> {
        let reached = self.uploader.ask(SyncRequest::IMAGE).await?;
        let exists = self.destination.cache().has_snapshot_at(Some(reached.txid));
        if let Some(image) = reached.image.filter(|_| !exists) {
            let began = self.destination.clock.uptime();
            let file = self.destination.write_snapshot(reached.txid, image).await?;
            self.record(file, began).await?;
            self.destination.announce_snapshot(file);
        }
        // The image held back checkpoints.
        self.capture.wake.notify_one();
        Ok(reached.txid)
    }
}
