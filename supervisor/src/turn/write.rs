//! A write turn: take the lease, make the copy current, settle the lineage, get a sidecar; then
//! confirm as often as the caller likes, and release.

use std::os::fd::{AsFd, BorrowedFd};

use base::{Code, Commits, Error, Result, Txid};
use datastore::collect::{collect, prune_heads};
use datastore::contents::{Reached, Since};
use datastore::decide::{Succession, succession};
use datastore::mark::Mark;
use datastore::publish::Publisher;
use datastore::start::{Base, NewLineage};
use datastore::state::Lineage;
use datastore::{Event, Fence};
use futures::future::OptionFuture;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::catch_up::{Observation, catch_up};
use super::wait::{self, Hold, Waiter};
use super::{Checkout, Options};
use crate::sidecars::InUse;

/// Dropping it without [`WriteTurn::release`] is a crash: the lease is left to expire.
pub struct WriteTurn {
    checkout: Checkout,
    fence: Fence,
    lineage: Fence,
    restored: bool,
    sidecar_pid: u32,
    progress: Mutex<Progress>,
    hold: Hold,
}

struct Progress {
    seen: Observation,
    publisher: Publisher,
    /// `None` while the lineage is being replaced.
    sidecar: Option<Box<dyn InUse>>,
    /// The fence in this checkout's writer record, and the record.
    writer_record: (Fence, Box<dyn Send + Sync>),
    collection: Option<AbortOnDropHandle<Result<()>>>,
    /// At the turn's start, or at its last head.
    reached: Reached,
    acknowledged: bool,
    /// Why the last confirmation failed.
    failure: Option<Error>,
}

impl WriteTurn {
    /// On success the caller may commit to the copy. On failure nothing was published.
    pub async fn begin(checkout: Checkout, options: Options) -> Result<Self> {
        let untouched = |error: Error| error.with_commits(Commits::NothingWritten);
        let mut waiter = Waiter::new(&checkout, &options);
        let (hold, seen) = Hold::take(&mut waiter).await.map_err(untouched)?;
        let (progress, restored) = match ready(&checkout, &hold, seen, &options, &mut waiter).await
        {
            Ok(ready) => ready,
            Err(error) => {
                let error = blame_lost_lease(&hold, error).await;
                return Err(untouched(wait::give_back(&hold.lease, error).await));
            }
        };
        Ok(Self {
            fence: progress.writer_record.0,
            lineage: progress.publisher.lineage(),
            restored,
            sidecar_pid: progress.sidecar.as_ref().map_or(0, |sidecar| sidecar.pid()),
            progress: Mutex::new(progress),
            hold,
            checkout,
        })
    }

    pub fn checkout(&self) -> &Checkout {
        &self.checkout
    }

    /// The fence at which the turn began, which its commits carry.
    pub fn fence(&self) -> Fence {
        self.fence
    }

    /// The lineage on which the turn began.
    pub fn lineage(&self) -> Fence {
        self.lineage
    }

    pub fn restored(&self) -> bool {
        self.restored
    }

    /// The sidecar with which the turn began.
    pub fn sidecar_pid(&self) -> u32 {
        self.sidecar_pid
    }

    /// The lock on the copy. A command that inherits it keeps restores away if we are killed.
    pub fn lock_fd(&self) -> BorrowedFd<'_> {
        self.hold.lock.file().as_fd()
    }

    /// Stops commands from joining the turn. It comes before the last confirmation, which would not
    /// cover what they commit.
    pub fn close_to_commands(&self) -> Result<()> {
        self.checkout.copy.withdraw_turn(&self.hold.lock)
    }

    /// Resolves when the lease is found lost, with the error to report. The caller must stop writing.
    pub async fn lost(&self) -> Error {
        let lost = self.hold.lease.lost().await;
        self.progress.lock().await.publisher.unconfirmed(lost)
    }

    /// Acknowledges every commit made before the call. An error says how far they got.
    pub async fn confirm(&self) -> Result<Txid> {
        let progress = &mut *self.progress.lock().await;
        let confirmed = self.sync_and_publish(progress).await;
        progress.failure = confirmed.as_ref().err().cloned();
        let txid = confirmed.map_err(|error| {
            let says_all = error.has_code(Code::CommitLogWentBack)
                || error.has_code(Code::ReplicationUnconfirmed);
            if says_all { error } else { progress.publisher.unconfirmed(error) }
        })?;
        progress.acknowledged = true;

        let fence = self.hold.lease.fence().await;
        if progress.writer_record.0 != fence {
            progress.writer_record = (fence, self.checkout.machine.record_writer(fence));
        }
        let lineage = progress.publisher.lineage();
        if progress.collection.is_none() && !progress.seen.state.collection(lineage).is_empty() {
            let (datastore, cache) = (self.checkout.datastore.clone(), progress.seen.cache.clone());
            let collect =
                async move { datastore.watched(collect(&datastore, lineage, cache)).await };
            progress.collection = Some(AbortOnDropHandle::new(tokio::spawn(collect)));
        }
        Ok(txid)
    }

    async fn sync_and_publish(&self, progress: &mut Progress) -> Result<Txid> {
        let (Checkout { datastore, copy, .. }, lease) = (&self.checkout, &self.hold.lease);
        loop {
            let (last, path, contents_of) =
                (progress.reached.clone(), copy.db().to_owned(), self.checkout.contents_of);
            let reached =
                copy.with_contents(contents_of, move |it, db| last.advance(it, db, &path));
            let Reached { mark, fence: log_fence } = reached.await?;
            let txid = self.sync_unless_fenced(progress).await?;
            copy.check_turn_lock(&self.hold.lock)?;
            datastore.clock().reach("turn: synced").await;
            let read = mark.clone();
            match copy.with_contents(contents_of, move |it, db| it.since(db, &read)).await? {
                // Nobody could restore that head, so it takes a later mark.
                Since::Compaction => {}
                since => {
                    progress.reached = Reached { mark: mark.clone(), fence: log_fence };
                    progress.publisher.publish(lease, txid, mark, since, log_fence).await?;
                    return Ok(txid);
                }
            }
        }
    }

    async fn sync_unless_fenced(&self, progress: &mut Progress) -> Result<Txid> {
        // This check costs no time. It spares readers the head of a writer that is already fenced.
        let (early, synced) = tokio::join!(biased; self.hold.lease.check(), self.sync(progress));
        match (early, synced) {
            (Err(error), Err(_)) => Err(error),
            (Err(error), _) if error.has_code(Code::WriterFenced) => Err(error),
            (_, Err(error)) if error.has_code(Code::ReplicaPageSizeDiffers) => {
                self.move_to_new_path(progress).await
            }
            (_, Err(error)) => Err(blame_lost_lease(&self.hold, error).await),
            (_, synced) => synced,
        }
    }

    async fn sync(&self, progress: &mut Progress) -> Result<Txid> {
        let Checkout { datastore, sidecars, .. } = &self.checkout;
        let sidecar = match &mut progress.sidecar {
            Some(sidecar) => sidecar,
            none => none.insert(sidecars.acquire(progress.publisher.lineage()).await?),
        };
        datastore.watched(sidecar.sync()).await
    }

    /// A replica has one page size, so a database that changes its own needs a new lineage.
    async fn move_to_new_path(&self, progress: &mut Progress) -> Result<Txid> {
        progress.sidecar = None;
        let fence = self.hold.lease.advance().await?;
        progress.seen.refresh(&self.checkout).await?;
        let lineage = start(&self.checkout, &progress.seen, fence, Base::Image).await?;
        progress.publisher = publisher(&self.checkout, &progress.seen, &lineage);
        progress.collection = None;
        self.sync(progress).await
    }

    /// Tidies up and lets the next writer in. It confirms nothing, and a failure is only a warning.
    pub async fn release(self) {
        let Self { checkout: Checkout { datastore, events, .. }, progress, hold, .. } = self;
        let mut progress = progress.into_inner();
        if let Some(collection) = progress.collection.filter(|_| progress.failure.is_none())
            && let Ok(Err(error)) = collection.await
        {
            events(Event::Warning(format!("old lineages are left for a later write: {error}")));
            progress.failure = Some(error);
        }
        drop(progress.sidecar);
        datastore.clock().reach("turn: releasing").await;
        let lineage = progress.seen.state.lineages.get(&progress.publisher.lineage());
        let lineage = lineage.filter(|_| progress.acknowledged && progress.failure.is_none());
        let fence = progress.writer_record.0;
        let prune = OptionFuture::from(lineage.map(|it| prune_heads(&datastore, it, fence)));
        // Heads that stay are pruned sixteen writes later.
        let (released, _) =
            tokio::join!(biased; hold.lease.release(progress.failure.as_ref()), prune);
        if let Err(error) = released {
            events(Event::Warning(format!("the lease is left to expire: {error}")));
        }
    }
}

/// A later writer makes many things fail: our sidecar exits, or cannot start. If the lease is lost,
/// that is the cause to report, and it says to try again.
async fn blame_lost_lease(hold: &Hold, error: Error) -> Error {
    if error.has_code(Code::StorageUnreachable) || error.has_code(Code::TurnCancelled) {
        return error;
    }
    hold.lease.check().await.err().filter(|lost| lost.has_code(Code::WriterFenced)).unwrap_or(error)
}

/// Everything between taking the lease and the caller's first commit.
async fn ready(
    checkout: &Checkout,
    hold: &Hold,
    mut seen: Observation,
    options: &Options,
    waiter: &mut Waiter<'_>,
) -> Result<(Progress, bool)> {
    let Checkout { datastore, copy, machine, sidecars, .. } = checkout;
    let fence = hold.lease.fence().await;
    let writer_record = (fence, machine.record_writer(fence));
    let restored = catch_up(checkout, &hold.lock, &mut seen, waiter).await?;
    if seen.local.file.is_none() {
        let _stopped = waiter.unless_cancelled(sidecars.stop_for_restore()).await?;
        copy.create().await?;
        seen.local = copy.state();
    }
    datastore.clock().reach("turn: copy current").await;

    let state = &seen.state;
    let newest = [state.newest_start(), state.current().map(|head| head.fence)];
    let broken =
        copy.verdict().is_some_and(|it| !it.ok && newest.contains(&Some(it.lineage_fence)))
            && copy.passes_quick_check().await?;
    let next = succession(state, &seen.local, fence, broken);
    if let Succession::Continue(_) = next {
        copy.extend_writing(fence)?;
    }
    if let Some(claim) = copy.with_contents(checkout.contents_of, |it, db| it.claim(db)).await? {
        claim.admit(options.owner.as_deref())?;
    }
    let lineage = match next {
        Succession::Continue(lineage) => state.lineages[&lineage].clone(),
        Succession::Restart => {
            let base = if broken { Base::Image } else { Base::Parent };
            waiter.unless_cancelled(start(checkout, &seen, fence, base)).await?
        }
        Succession::Outranked(higher) => {
            let cause = format!("lineage {higher} was started over the lease at fence {fence}");
            return Err(Error::unavailable(cause).with_code(Code::WriterFenced));
        }
    };
    let db_path = copy.db().to_owned();
    let reached = copy.with_contents(checkout.contents_of, move |contents, db| {
        contents.begin_write(db, &db_path, fence)?;
        Ok(Reached { mark: Mark::default(), fence: contents.writer_fence(db)? })
    });
    let reached = reached.await?;
    datastore.clock().reach("turn: lineage settled").await;

    let sidecar = waiter.unless_cancelled(sidecars.acquire(lineage.fence)).await?;
    copy.announce_turn(&hold.lock, fence)?;
    let progress = Progress {
        publisher: publisher(checkout, &seen, &lineage),
        seen,
        sidecar: Some(sidecar),
        writer_record,
        collection: None,
        reached,
        acknowledged: false,
        failure: None,
    };
    Ok((progress, restored))
}

async fn start(
    checkout: &Checkout,
    seen: &Observation,
    fence: Fence,
    base: Base,
) -> Result<Lineage> {
    let Checkout { datastore, copy, contents_of, machine, sidecars, events } = checkout;
    let _stopped = sidecars.stop_for_restore().await?;
    let (contents_of, state, holder) = (*contents_of, &seen.state, machine.me().holder);
    NewLineage { datastore, copy, contents_of, state, events, fence, holder }.start(base).await
}

fn publisher(checkout: &Checkout, seen: &Observation, lineage: &Lineage) -> Publisher {
    Publisher::new(&checkout.datastore, &checkout.copy, seen.state.datastore_id(), lineage)
}
