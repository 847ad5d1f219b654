//! A write turn once it has begun: confirm as often as the caller likes, and release.

use std::convert::Infallible;
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base::{Code, Commits, Error, Result, Txid};
use datastore::collect::Expendable;
use datastore::contents::{LogPosition, Since};
use datastore::copy::{FileTimes, Signature, TurnLock};
use datastore::decide::check_is_expected;
use datastore::lease::{Lease, LeaseState};
use datastore::mark::Mark;
use datastore::publish::Publisher;
use datastore::start::Base;
use datastore::undo::Undo;
use datastore::{Event, Fence, Root, changes};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::acquire::{Acquired, acquire};
use super::begin::{Begun, Ready, begin, is_found_broken, start_lineage};
use super::catch_up::catch_up;
use super::collection::Collection;
use super::next_fence::note_release;
use super::observation::Observation;
use super::wait::Waiter;
use super::{Checkout, Options};
use crate::sidecars::InUse;

/// The longest that a turn goes without looking whether its replica was found broken.
const VERDICT_INTERVAL: Duration = Duration::from_secs(30);
const SLOW_CONFIRMATION: Duration = Duration::from_secs(1);

/// Dropping it without [`WriteTurn::release`] is a crash: the lease is left to expire.
pub struct WriteTurn {
    pub checkout: Checkout,
    pub ready: Ready,
    publish_interval: Duration,
    /// Of the copy when the turn began.
    at_start: Signature,
    progress: Mutex<Progress>,
    lease: Lease,
    lock: TurnLock,
    /// See [`Acquired::is_undisturbed`].
    is_undisturbed: bool,
    /// The next confirmation is the last.
    is_closed: AtomicBool,
}

struct Progress {
    seen: Observation,
    publisher: Publisher,
    /// `None` while the lineage is being replaced.
    sidecar: Option<Box<dyn InUse>>,
    /// The fence in this checkout's writer record, and the record.
    writer_record: (Fence, Box<dyn Send + Sync>),
    expendable: Expendable,
    collection: Option<Collection>,
    /// At the turn's start, or at its last head.
    reached: LogPosition,
    /// The last state that this turn published.
    acknowledged: Option<(Txid, Signature)>,
    /// Of the copy when it was last published to the present lineage.
    published_times: Option<FileTimes>,
    /// Why the last confirmation failed.
    failure: Option<Error>,
}

impl WriteTurn {
    /// On success the caller may commit to the copy.
    pub async fn begin(checkout: Checkout, options: Options) -> Result<Self> {
        let untouched = |error: Error| error.with_commits(Commits::NothingWritten);
        let mut waiter = Waiter::new(&checkout, &options);
        let Acquired { lease, mut lock, mut seen, is_undisturbed } =
            acquire(&mut waiter).await.map_err(untouched)?;
        let fence = lease.fence().await;
        let writer_record = (fence, checkout.machine.record_writer(fence));
        let Begun { ready, lineage, expendable, sidecar, reached, signature } =
            match Box::pin(begin(&mut waiter, fence, &mut lock, &mut seen)).await {
                Ok(begun) => begun,
                Err(error) => {
                    let error = blame_lost_lease(&lease, error).await;
                    return Err(untouched(lease.give_back(error).await));
                }
            };
        let progress = Mutex::new(Progress {
            publisher: Publisher::new(seen.context(&checkout), &lineage),
            seen,
            sidecar: Some(sidecar),
            writer_record,
            expendable,
            collection: None,
            reached,
            acknowledged: None,
            published_times: None,
            failure: None,
        });
        let publish_interval = options.publish_interval;
        Ok(Self {
            checkout,
            ready,
            publish_interval,
            at_start: signature,
            progress,
            lease,
            lock,
            is_undisturbed,
            is_closed: AtomicBool::new(false),
        })
    }

    /// The lock on the copy. A command that inherits it keeps restores away if we are killed.
    pub fn lock_file(&self) -> &File {
        self.lock.file()
    }

    /// Stops commands from joining the turn. It comes before the last confirmation, which would not
    /// cover what they commit, and which may release the lease.
    pub fn close_to_commands(&self) -> Result<()> {
        self.is_closed.store(true, Ordering::Relaxed);
        self.lock.close_to_commands()
    }

    pub fn lease(&self) -> LeaseState {
        self.lease.state()
    }

    /// Resolves when the lease is found lost. The caller must stop writing, and then pass the error
    /// through [`Self::unconfirmed`] or [`Self::unfinished`].
    pub async fn lost(&self) -> Error {
        self.lease.lost().await
    }

    /// Whether the copy has changed since the turn began. In doubt it has.
    pub async fn has_committed(&self) -> bool {
        !self.copy_is(&self.at_start).await
    }

    async fn copy_is(&self, state: &Signature) -> bool {
        let Checkout { copy, contents_of, .. } = &self.checkout;
        changes::matches(copy, *contents_of, state.clone()).await == Ok(true)
    }

    /// Acknowledges every commit made before the call. An error says how far they got.
    pub async fn confirm(&self) -> Result<Txid> {
        // Somebody may kill a confirmation that hangs, and a checkpoint ends the quick approval.
        let if_slow = async {
            sleep(SLOW_CONFIRMATION).await;
            self.approve().await;
            std::future::pending().await
        };
        let publish = async {
            let was_publishing = self.progress.try_lock().is_err();
            let progress = &mut *self.progress.lock().await;
            match &progress.failure {
                // Trying again at once would double the wait in an outage.
                Some(error) if was_publishing && error.has_code(Code::StorageUnreachable) => {
                    Err(error.clone())
                }
                _ => self.publish(progress, true).await,
            }
        };
        let confirmed = tokio::select! {
            biased;
            confirmed = publish => confirmed,
            never = if_slow => never,
        };
        match confirmed {
            Err(cause) => Err(self.unconfirmed(cause).await),
            confirmed => confirmed,
        }
    }

    /// The error for commits that were to be confirmed, and are not. The next write publishes them.
    pub async fn unconfirmed(&self, cause: Error) -> Error {
        if cause.has_code(Code::CommitLogWentBack) {
            return cause;
        }
        if let Err(moved) = self.lock.check() {
            return moved;
        }
        self.approve().await;
        self.describe(cause, "another write on this copy publishes them").await
    }

    /// Lets the next write publish the copy as it is now. If this fails, that write asks.
    pub async fn approve(&self) {
        if self.lock.check().is_ok() {
            let _ = changes::approve(&self.checkout.copy, self.checkout.contents_of, true).await;
        }
    }

    /// The error for work that was stopped halfway. The next write asks what to do with its commits.
    pub async fn unfinished(&self, cause: Error) -> Error {
        self.describe(cause, "`write --local-changes=publish` on this copy publishes them").await
    }

    async fn describe(&self, cause: Error, way_on: &str) -> Error {
        let mut error = match cause.code {
            Some(Code::WriterFenced | Code::TurnCancelled) => cause,
            _ => cause.reported_as(Code::ReplicationUnconfirmed),
        };
        // Only a publication that is under way holds the lock, and we do not wait for it.
        let (mut commits, acknowledged) = match self.progress.try_lock() {
            Ok(mut progress) => (progress.publisher.take_landed(), progress.acknowledged.clone()),
            Err(_) => (Commits::PerhapsPublished, None),
        };
        let last = acknowledged.as_ref().map_or(&self.at_start, |(_, state)| state);
        // A failed confirmation may also be that of an earlier turn's commits.
        let is_about_this_turn = !error.has_code(Code::ReplicationUnconfirmed);
        if commits == Commits::SavedLocally && is_about_this_turn && self.copy_is(last).await {
            commits = acknowledged.map_or(Commits::NothingWritten, |_| Commits::Acknowledged);
            return error.with_commits(commits);
        }
        if let Some((txid, _)) = acknowledged {
            error = error.during(format!("after publishing TXID {txid}"));
        }
        let advice = match commits {
            Commits::SavedLocally => {
                format!("{way_on}; if another checkout writes first, they move to a kept copy")
            }
            _ => "look before you repeat them".into(),
        };
        let hint = error.hint.as_ref().map_or(advice.clone(), |first| format!("{first}; {advice}"));
        error.with_commits(commits).with_hint(hint)
    }

    /// Makes the turn all or nothing, before its first commit. It then ends in [`Self::go_back`], or
    /// in [`Undo::forget`] and a confirmation, and must not be [`Self::publishing`] meanwhile.
    pub async fn prepare_to_go_back(&self) -> Result<()> {
        if Undo::needs_confirmation_first(&self.checkout.copy.state()) {
            self.confirm().await?;
        }
        Undo::prepare(&self.checkout.copy)
    }

    /// Gives the copy the published state again. After an error, its next turn does that.
    pub async fn go_back(&self) -> Result<()> {
        let checkout @ Checkout { copy, contents_of, .. } = &self.checkout;
        self.lock.check()?;
        Undo::fail(copy).await?;
        let (progress, options) = (&mut *self.progress.lock().await, Options::default());
        progress.sidecar = None;
        let restore = async {
            let (seen, waiter) = (&mut progress.seen, &mut Waiter::new(checkout, &options));
            seen.refresh(checkout).await?;
            check_is_expected(&seen.state, &seen.local, false)?;
            Box::pin(catch_up(checkout, &self.lock, seen, waiter, false)).await
        };
        restore.await.inspect_err(|error| progress.failure = Some(error.clone()))?;

        // The lineage may have some of the commits, and the next writer would keep it for them. It
        // now gets the old pages and the version numbers that stay spent, but no head.
        let take_back_uploads = async {
            self.lease.check().await?;
            Undo::keep_versions_spent(copy, *contents_of, self.lease.fence().await).await?;
            match copy.writing().is_some() && !copy.has_spent_versions() {
                true => self.sync(progress).await.map(drop),
                false => Ok(()),
            }
        };
        let failure = take_back_uploads.await.err();
        progress.failure = failure;
        Ok(())
    }

    /// Runs `work`, which includes the last confirmation. Meanwhile it publishes what has been
    /// committed every `publish_interval`, and replaces a lineage that is found broken.
    pub async fn publishing<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            outcome = work => outcome,
            never = self.keep_up() => match never {},
        }
    }

    async fn keep_up(&self) -> Infallible {
        let publishes = !self.publish_interval.is_zero();
        let pause =
            if publishes { self.publish_interval.min(VERDICT_INTERVAL) } else { VERDICT_INTERVAL };
        let (mut waited, mut unmendable, mut is_failing) = (Duration::ZERO, None, false);
        loop {
            sleep(pause).await;
            waited += pause;
            let progress = &mut *self.progress.lock().await;
            if self.lease.has_ended() {
                return std::future::pending().await;
            }
            let mut outcome = self.replace_if_broken(progress, &mut unmendable).await;
            if publishes && waited >= self.publish_interval {
                waited = Duration::ZERO;
                if progress.published_times != Some(FileTimes::read(self.checkout.copy.db())) {
                    outcome = outcome.and(self.publish(progress, false).await.map(drop));
                }
            }
            // The caller hears of a lost lease through `lost`.
            let failure = outcome.err().filter(|error| !error.has_code(Code::WriterFenced));
            if let Some(error) = failure.as_ref().filter(|_| !is_failing) {
                let warning =
                    format!("the commits so far are not published; trying again: {error}");
                (self.checkout.events)(Event::Warning(warning));
            }
            is_failing = failure.is_some();
        }
    }

    /// `unmendable` remembers a lineage whose copy is damaged too, so that it is checked only once.
    async fn replace_if_broken(
        &self,
        progress: &mut Progress,
        unmendable: &mut Option<Fence>,
    ) -> Result<()> {
        let (copy, lineage) = (&self.checkout.copy, Some(progress.publisher.lineage()));
        if *unmendable == lineage || !is_found_broken(copy, &[lineage]) {
            return Ok(());
        }
        if !copy.passes_quick_check().await? {
            *unmendable = lineage;
            return Ok(());
        }
        let moved = Box::pin(self.move_to_new_lineage(progress)).await;
        self.note_fence(progress).await;
        moved.map(drop)
    }

    /// `is_requested` if the caller has asked for it, and so vouches that the commits are complete.
    async fn publish(&self, progress: &mut Progress, is_requested: bool) -> Result<Txid> {
        let published = Box::pin(self.sync_and_publish(progress, is_requested)).await;
        progress.failure = published.as_ref().err().cloned();
        self.note_fence(progress).await;
        let txid = published?;

        if progress.collection.is_none() {
            let Progress { seen, publisher, expendable, sidecar, .. } = &*progress;
            let (lineage, sidecar) = (publisher.lineage(), sidecar.as_deref());
            progress.collection =
                Collection::start(&self.checkout, seen, lineage, expendable, sidecar).await;
        }
        Ok(txid)
    }

    async fn note_fence(&self, progress: &mut Progress) {
        let fence = self.lease.fence().await;
        if progress.writer_record.0 != fence {
            progress.writer_record = (fence, self.checkout.machine.record_writer(fence));
            (self.checkout.events)(Event::Advanced {
                fence,
                lineage: progress.publisher.lineage(),
            });
        }
    }

    async fn sync_and_publish(&self, progress: &mut Progress, is_requested: bool) -> Result<Txid> {
        let Checkout { datastore, copy, contents_of, .. } = &self.checkout;
        loop {
            self.lock.check()?;
            let (last, path) = (progress.reached.clone(), copy.db().to_owned());
            let earlier = progress.acknowledged.as_ref().map_or(&self.at_start, |it| &it.1).clone();
            let look = copy.with_contents(*contents_of, move |it, db| {
                Ok((Signature::quick(it, db, &path, Some(&earlier))?, last.advance(it, db, &path)?))
            });
            let (signature, reached) = look.await?;
            let times = signature.times.unwrap_or_else(|| FileTimes::read(copy.db()));
            if is_requested {
                // So that they still go out if we are killed before the confirmation ends.
                changes::approve_quickly(copy, &signature)?;
            }
            let txid = self.sync_unless_fenced(progress).await?;
            self.lock.check()?;
            datastore.clock().reach("turn: synced").await;
            let mark = reached.mark.clone();
            match copy.with_contents(*contents_of, move |it, db| it.since(db, &mark)).await? {
                // The log is compacted past the mark, so that head could not be restored. Try again.
                Since::Compaction => {}
                since => {
                    progress.reached = reached.clone();
                    let releases = is_requested && self.releases_beside_check(&reached.mark);
                    let publish = progress.publisher.publish(
                        &self.lease,
                        txid,
                        reached,
                        signature,
                        since,
                        releases,
                    );
                    progress.acknowledged = Some((txid, publish.await?));
                    progress.published_times = Some(times);
                    return Ok(txid);
                }
            }
        }
    }

    /// A swamp that takes the lease between the two makes the check fail. It writes only commit logs,
    /// so there the release waits for the check unless this copy has had the datastore to itself.
    fn releases_beside_check(&self, mark: &Mark) -> bool {
        self.is_closed.load(Ordering::Relaxed)
            && self.checkout.datastore.is_remote()
            && (self.is_undisturbed || mark.cursor == 0)
    }

    async fn sync_unless_fenced(&self, progress: &mut Progress) -> Result<Txid> {
        if let Root::Folder(_) = self.checkout.datastore.root() {
            // If the folder was unmounted, the sync would create it anew.
            self.lease.check().await?;
        }
        // This check runs beside the sync. It keeps a writer that is already fenced from storing a head.
        let note = progress.publisher.note_last_head();
        let (early, synced, ()) =
            tokio::join!(biased; self.lease.check(), self.sync(progress), note);
        match (early, synced) {
            (Err(error), Err(_)) => Err(error),
            (Err(error), _) if error.has_code(Code::WriterFenced) => Err(error),
            // A replica has one page size.
            (_, Err(error)) if error.has_code(Code::ReplicaPageSizeDiffers) => {
                Box::pin(self.move_to_new_lineage(progress)).await
            }
            (_, Err(error)) => Err(blame_lost_lease(&self.lease, error).await),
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

    /// Takes the next fence, starts a lineage there from an image of the copy, and syncs.
    async fn move_to_new_lineage(&self, progress: &mut Progress) -> Result<Txid> {
        let (checkout, own) = (&self.checkout, Some(progress.publisher.lineage()));
        progress.sidecar = None;
        let fence = self.lease.advance().await?;
        checkout.copy.extend_writing(fence)?;
        progress.seen.refresh(checkout).await?;
        let (lineage, expendable) =
            start_lineage(checkout, &progress.seen, fence, Base::Image, own).await?;
        progress.publisher = Publisher::new(progress.seen.context(checkout), &lineage);
        progress.expendable = expendable.into_iter().chain(progress.expendable.clone()).collect();
        progress.collection = None;
        progress.published_times = None;
        self.sync(progress).await
    }

    /// Tidies up and lets the next writer in. It confirms nothing, and a failure is only a warning.
    pub async fn release(self) {
        let Self { checkout, progress, lease, lock: _lock, .. } = self;
        let Checkout { datastore, events, .. } = &checkout;
        let mut progress = progress.into_inner();
        if let Some(collection) = progress.collection.filter(|_| progress.failure.is_none())
            && let Err(error) = collection.finish().await
        {
            events(Event::Warning(format!("old lineages are left for a later write: {error}")));
            progress.failure = Some(error);
        }
        drop(progress.sidecar);
        datastore.clock().reach("turn: releasing").await;
        match lease.release(progress.failure.as_ref()).await {
            Ok(()) => note_release(&checkout, &lease).await,
            Err(error) => events(Event::Warning(format!("the lease is left to expire: {error}"))),
        }
    }
}

/// A later writer makes many things fail: our sidecar exits, or cannot start. If the lease is lost,
/// that is the cause to report.
async fn blame_lost_lease(lease: &Lease, error: Error) -> Error {
    if error.has_code(Code::StorageUnreachable) || error.has_code(Code::TurnCancelled) {
        return error;
    }
    lease.check().await.err().filter(|lost| lost.has_code(Code::WriterFenced)).unwrap_or(error)
}
