//! Compaction, snapshots and retention, beside the uploads and never in their way.

use std::sync::Arc;
use std::time::Duration;

use base::{Context, Error, Kind, Result, Txid};
use replica::maintain::{self, Policy, Task};
use replica::{Created, FileInfo, Level};
use tokio::time::sleep;

use super::ownership::other_writer;
use super::shared::{Orders, Shared};
use super::ship::Want;
use super::upload::{Image, Upload};

const RETRY_PAUSE_MIN: Duration = Duration::from_secs(1);
const RETRY_PAUSE_MAX: Duration = Duration::from_mins(5);
/// The wall clock may jump while we sleep towards a moment on it.
const SLEEP_MAX: Duration = Duration::from_mins(1);
/// The least time between looks at the published head, while it holds a chore back.
const HEAD_PAUSE: Duration = Duration::from_secs(5);

pub struct Order {
    pub policy: Policy,
    pub scope: Scope,
}

#[derive(Clone, Copy)]
pub enum Scope {
    Due,
    /// The process is about to exit.
    Leaving,
    Holes,
}

struct Chores<'a> {
    shared: &'a Arc<Shared>,
    /// The published head, and the newest TXID when it was read.
    head: Option<(Option<Txid>, Option<Txid>)>,
}

/// Returns only if the replicator must give up.
pub async fn run(shared: &Arc<Shared>, mut orders: Orders) -> Error {
    let mut chores = Chores { shared, head: None };
    let mut rest: Option<Duration> = None;
    let mut retry_pause = RETRY_PAUSE_MIN;
    loop {
        let own = shared.settings.maintenance.as_ref();
        let wait = rest.or_else(|| chores.due_in(own?));
        let (order, reply) = tokio::select! {
            biased;
            Some((order, reply)) = orders.recv() => (order, Some(reply)),
            () = shared.catalogued.notified(), if rest.is_none() && wait != Some(Duration::ZERO) => continue,
            () = sleep(wait.unwrap_or_default().min(SLEEP_MAX)), if wait.is_some() => {
                rest = rest.and_then(|rest| rest.checked_sub(SLEEP_MAX));
                match own.filter(|&policy| rest.is_none() && chores.due_in(policy) == Some(Duration::ZERO)) {
                    Some(policy) => (Order { policy: policy.clone(), scope: Scope::Due }, None),
                    None => continue,
                }
            }
        };
        let result = chores.carry_out(&order, reply.is_none()).await;
        let now = shared.clock.now();
        shared.update(|state| {
            state.maintenance_error = result.clone().err().map(|error| (now, error))
        });
        match &result {
            Ok(wait) => {
                retry_pause = RETRY_PAUSE_MIN;
                rest =
                    (shared.lineage.is_some() && reply.is_none()).then_some(HEAD_PAUSE).or(*wait);
            }
            Err(error) if error.kind == Kind::Refused => return error.clone(),
            Err(error) => {
                tracing::warn!(%error, "maintenance failed");
                rest = own.map(|_| retry_pause);
                retry_pause = (retry_pause * 2).min(RETRY_PAUSE_MAX);
            }
        }
        if let Some(reply) = reply {
            let _ = reply.send(result.map(drop));
        }
    }
}

impl Chores<'_> {
    /// The oldest TXID that must stay exactly restorable. Until the head has been read since the
    /// last upload, this hopes that it is the newest, so that a chore falls due and reads it.
    fn keep_from(&self, newest: Option<Txid>) -> Option<Txid> {
        self.shared.lineage.as_ref()?;
        match self.head {
            Some((head, when)) if when == newest => head.or(Some(Txid::FIRST)),
            _ => newest,
        }
    }

    fn due_in(&self, policy: &Policy) -> Option<Duration> {
        let now = self.shared.clock.now();
        let books = self.shared.books();
        let catalog = Some(books.catalog()).filter(|_| books.whole)?;
        let keep_from = self.keep_from(catalog.newest());
        let level0 = maintain::level0_counts(catalog, policy, now, keep_from);
        let due = maintain::next_due(catalog, policy, now, keep_from);
        drop(books);
        self.shared.update(|state| state.level0 = level0);
        due.map(|due| due.duration_since(now).try_into().unwrap_or(Duration::ZERO))
    }

    /// A lineage has a lease, and so no second writer.
    fn wait_before(&self, chore: &Task) -> Option<Duration> {
        let (Task::Delete(files), None) = (chore, &self.shared.lineage) else { return None };
        let freed = files.iter().filter(|id| id.level == Level::ZERO).map(|id| id.max).max()?;
        let wait =
            self.shared.books().ownership.wait_before_freeing(freed, self.shared.clock.uptime());
        Some(wait).filter(|wait| !wait.is_zero())
    }

    /// Gives how long the rest must wait, if it `may_wait` and must.
    async fn carry_out(&mut self, order: &Order, may_wait: bool) -> Result<Option<Duration>> {
        let shared = self.shared;
        if shared.update(|state| state.txid.is_none()) {
            shared.ask(Want::PROOF).await?;
        }
        let newest = shared.books().catalog().newest();
        let head = shared.head().await?;
        self.head = Some((head, newest));
        let keep_from = self.keep_from(newest);
        // Time stands still for the order, so that it ends however fast the uploads come. It does
        // not fall far behind, or new files would seem to come from a wrong clock.
        let began = shared.clock.now();
        let next = |policy: &Policy| {
            let now = began.max(shared.clock.now() - SLEEP_MAX);
            let books = shared.books();
            let catalog = Some(books.catalog()).filter(|_| books.whole)?;
            match order.scope {
                Scope::Due => maintain::next_task(catalog, policy, now, keep_from),
                Scope::Leaving => maintain::task_before_exit(catalog, policy, now, keep_from),
                Scope::Holes => maintain::gap_task(catalog, policy, now),
            }
        };
        let (mut policy, mut outcome) = (order.policy.clone(), Ok(None));
        while let Some(chore) = next(&policy) {
            // First, since the wait may outlast a proof.
            let _room = shared.settings.budget.chore(&chore).await;
            if !shared.books().ownership.is_fresh(shared.clock.uptime()) {
                shared.ask(Want::PROOF).await?;
            }
            let Some(chore) = next(&policy) else { break };
            if let Some(wait) = self.wait_before(&chore).filter(|_| may_wait) {
                (policy.delete, outcome) = (false, Ok(Some(wait)));
                continue;
            }
            let deletes = matches!(chore, Task::Delete(_));
            if let Err(error) = perform(shared, chore).await {
                match error.kind {
                    // A store that forbids deletion still gets its compactions and snapshots.
                    Kind::Failed if deletes => {
                        (policy.delete, outcome) = (false, Err(error));
                        continue;
                    }
                    Kind::Damaged => drop(shared.ask(Want::REPAIR).await?),
                    Kind::NotFound => drop(shared.ask(Want::LISTING).await?),
                    _ => {}
                }
                return Err(error);
            }
        }
        outcome
    }
}

async fn perform(shared: &Arc<Shared>, chore: Task) -> Result<()> {
    match chore {
        Task::Snapshot => snapshot(shared).await.map(drop),
        Task::Compact(compaction) => {
            let began = shared.clock.uptime();
            let file = maintain::compact(&shared.replica, &compaction).await?;
            shared.clock.reach("compaction: stored, not yet recorded").await;
            record(shared, file, began).await?;
            tracing::info!(level = file.id.level.get(), min_txid = %file.id.min, max_txid = %file.id.max, size = file.size, "compaction complete");
            Ok(())
        }
        Task::Delete(files) => {
            // Forgotten first, since a request that fails may still have deleted them. A listing
            // brings back those that remain.
            files.iter().for_each(|&id| shared.books().deleted(id));
            shared.replica.delete(&files).await?;
            let (raw, deleted) = (files.iter().all(|id| id.level == Level::ZERO), files.len());
            tracing::info!(
                deleted,
                "{}",
                if raw { "l0 retention enforced" } else { "retention enforced" }
            );
            Ok(())
        }
    }
}

/// Adds a file whose upload `began` then to the catalog. An old reply is not believed: the file may
/// be lost again, and the entry would hide that from a listing under way.
async fn record(shared: &Shared, file: FileInfo, began: Duration) -> Result<()> {
    if !shared.books().ownership.is_young(Some(began), shared.clock.uptime()) {
        return shared.ask(Want::LISTING).await.map(drop);
    }
    shared.books().stored(file);
    Ok(())
}

/// Syncs, then makes sure of a level 9 file at the TXID reached.
pub async fn snapshot(shared: &Arc<Shared>) -> Result<Txid> {
    let reached = shared.ask(Want::IMAGE).await?;
    let exists = shared
        .books()
        .catalog()
        .ending_at(reached.txid)
        .any(|file| file.id.level == Level::SNAPSHOT);
    if let Some(image) = reached.image.filter(|_| !exists) {
        let began = shared.clock.uptime();
        let file = write_snapshot(shared, reached.txid, image).await?;
        record(shared, file, began).await?;
        announce_snapshot(shared, file);
    }
    // The view held back checkpoints.
    shared.wake.notify_one();
    Ok(reached.txid)
}

pub fn announce_snapshot(shared: &Shared, file: FileInfo) {
    shared.update(|state| state.snapshot = state.snapshot.max(Some(file.id.max)));
    shared.catalogued.notify_one();
    tracing::info!(txid = %file.id.max, size = file.size, "snapshot complete");
}

pub async fn write_snapshot(shared: &Arc<Shared>, txid: Txid, image: Image) -> Result<FileInfo> {
    let upload = shared.off_thread(move |shared| Upload::snapshot(txid, &image, shared)).await?;
    let id = upload.id();
    match upload.create(shared, Arc::default()).await.during(|| format!("upload {id}"))? {
        Created::Stored(file) => Ok(file),
        Created::Exists => {
            let gone = || Error::unavailable(format!("{id} can be neither created nor read"));
            if shared.replica.header(id).await?.ok_or_else(gone)?.digest != upload.header.digest {
                return Err(other_writer(txid));
            }
            shared.replica.list().await?.get(id).copied().ok_or_else(gone)
        }
    }
}
