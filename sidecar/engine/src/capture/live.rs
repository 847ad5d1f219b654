//! One database, captured on behalf of its uploaders for as long as the sidecar runs.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use base::clock::{SharedClock, blocking};
use base::mutex::lock;
use base::sys::fs::FileIdentity;
use base::{Code, Error, Kind, PageCount, Pgno, Result};
use jiff::{SignedDuration, Timestamp};
use ltx::digest::Digest;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::checkpoint::{Access, Checkpointer, Outcome, Thresholds};
use super::checkpoint_schedule::CheckpointSchedule;
use super::dirty::Dirty;
use super::retained::Retained;
use super::source::{Source, WalStatus};
use super::stamper::Stamper;
use super::subscriber::Subscriber;
use super::view::View;
use crate::settings::Settings;
use crate::state_dir::{Claim, Origin, StateDir};
use crate::status::State;
use crate::wal::{Index, WalPosition};

/// The newest uploads, of which the last few may not have reached the replica.
const ORIGINS_TO_FOLLOW: usize = 3;
/// The times of captures stand still over a step back of the clock that is no longer than this.
const CLOCK_STEP_MAX: SignedDuration = SignedDuration::from_secs(10);

/// One unbroken stretch of capturing. Between two of them, anything may have happened to the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attachment(u64);

pub struct Capture {
    /// Those of the first replica. Only what all replicas have in common is read from here.
    pub settings: Arc<Settings>,
    pub clock: SharedClock,
    /// Tells the monitor to look at the WAL.
    pub wake: Arc<Notify>,
    subscribers: Vec<Arc<Subscriber>>,
    /// Whether the state folder gets a [`Stamper`]'s stamps.
    stamps: bool,
    live: Mutex<Live>,
    /// Locked while a checkpoint runs.
    checkpoints: tokio::sync::Mutex<CheckpointSchedule>,
    retained: Mutex<Vec<Weak<Retained>>>,
}

#[derive(Default)]
struct Live {
    source: Option<Source>,
    claim: Option<Claim>,
    attachment: Attachment,
    wal_written: u64,
    /// For each earlier upload whose WAL is still there, the pages written since. Admission needs it.
    written_since: Vec<(WalPosition, Dirty)>,
    /// The database as it was last seen, if track of it has been lost since.
    lost_at: Option<WalStatus>,
    stamper: Option<Stamper>,
    /// The time of the latest capture, if the states of several replicas must be put in order.
    last_time: Option<Timestamp>,
    /// How much had been written to the WAL when uploads began to keep every checkpoint from running.
    held_since: Option<u64>,
    /// Why the database must not be opened.
    barred: Option<Error>,
}

/// The database at one moment.
pub struct Captured {
    pub view: View,
    /// The pages written since the subscriber last captured.
    pub dirty: Dirty,
    /// No commit in the view is younger.
    pub time: Timestamp,
    pub attachment: Attachment,
    pub node: u64,
    pub has_lost_node: bool,
    pub file: FileIdentity,
    pub wal: WalPosition,
    wal_written: u64,
}

impl Capture {
    pub fn new(clock: SharedClock, subscribers: Vec<Arc<Subscriber>>) -> Self {
        Self {
            stamps: subscribers[0].settings.stamps,
            settings: subscribers[0].settings.clone(),
            clock,
            wake: Arc::default(),
            subscribers,
            live: Mutex::default(),
            checkpoints: Default::default(),
            retained: Mutex::default(),
        }
    }

    /// Has it keep and believe stamps. It must have one subscriber.
    pub fn stamping(self, stamps: bool) -> Self {
        Self { stamps: stamps || self.stamps, ..self }
    }

    pub async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let (capture, span) = (self.clone(), tracing::Span::current());
        blocking(move || span.in_scope(|| work(&capture))).await
    }

    pub fn subscribers(&self) -> impl Iterator<Item = &Arc<Subscriber>> {
        self.subscribers.iter().filter(|it| !it.has_left.load(Ordering::Relaxed))
    }

    pub fn has_several_replicas(&self) -> bool {
        self.subscribers.len() > 1
    }

    pub(super) fn report(&self, change: impl Fn(&mut State)) {
        self.subscribers().for_each(|subscriber| subscriber.status.update(&change));
    }

    /// Attaches if need be, and notes the commits made so far.
    pub fn catch_up(&self) -> Result<(Attachment, WalStatus)> {
        let live = &mut *lock(&self.live);
        let status = *self.capture(live)?.captured();
        Ok((live.attachment, status))
    }

    /// The database as it is now, and what has changed in it for one subscriber.
    pub fn take(&self, subscriber: &Subscriber) -> Result<Captured> {
        let live = &mut *lock(&self.live);
        let source = self.capture(live)?;
        let (view, file, wal) =
            (source.view(), source.database.identity, source.captured().index.position());
        subscriber.status.update(|state| state.unshipped_since = None);
        Ok(Captured {
            view,
            dirty: std::mem::take(&mut subscriber.dirty()),
            time: self.next_time(live),
            attachment: live.attachment,
            node: live.claim.as_ref().map_or(0, |claim| claim.node),
            has_lost_node: live.claim.as_ref().is_some_and(|claim| claim.has_lost_node),
            file,
            wal,
            wal_written: live.wal_written,
        })
    }

    /// Among the files with one node id, a later time must mean a later state; see [`crate::order`].
    fn next_time(&self, live: &mut Live) -> Timestamp {
        let now = self.clock.now();
        let Some(last) = live.last_time else { return now };
        let next = last.checked_add(SignedDuration::from_millis(1)).unwrap_or(last);
        if next.duration_since(now) > CLOCK_STEP_MAX {
            self.change_node_of(live);
            return *live.last_time.insert(now);
        }
        *live.last_time.insert(now.max(next))
    }

    /// Says that the states to come may not follow from those that were sent so far.
    pub fn change_node(&self) {
        self.change_node_of(&mut lock(&self.live));
    }

    fn change_node_of(&self, live: &mut Live) {
        let node = self.settings.state_dir.change_node(&*self.clock);
        live.claim.iter_mut().for_each(|claim| claim.node = node);
    }

    /// The database as it is now, for a look that changes nothing for the subscribers.
    pub fn view(&self) -> Result<View> {
        Ok(self.capture(&mut lock(&self.live))?.view())
    }

    /// The pages written since an earlier upload, if the WAL proves which they are.
    pub fn written_since(&self, position: WalPosition) -> Option<Dirty> {
        let live = lock(&self.live);
        live.written_since.iter().find(|(at, _)| *at == position).map(|(_, dirty)| dirty.clone())
    }

    /// The pages that commits have written since the WAL last restarted, as far as it still shows.
    pub fn written_since_restart(&self) -> BTreeSet<Pgno> {
        let live = lock(&self.live);
        live.source.as_ref().and_then(|it| it.written_since_restart().ok()).unwrap_or_default()
    }

    /// Keeps pages of a captured state readable, without letting the WAL grow for ever.
    pub fn retain(&self, captured: &Captured, pages: Arc<[Pgno]>) -> Arc<Retained> {
        let retained = Arc::new(Retained::new(captured.view.clone(), pages, captured.wal_written));
        let mut all = lock(&self.retained);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&retained));
        retained
    }

    fn capture<'a>(&self, live: &'a mut Live) -> Result<&'a mut Source> {
        if let Some(reason) = &live.barred {
            return Err(reason.clone());
        }
        if let Some(Err(error)) = live.source.as_mut().map(Source::capture) {
            tracing::warn!(%error, "lost track of the database; attaching again to compare every page");
            let lost = live.source.take();
            live.lost_at = lost.as_ref().map(|source| *source.captured());
            if lost.is_some_and(|source| source.was_overwritten) {
                self.disown_file();
            }
        }
        let source = match live.source.take() {
            Some(source) => source,
            None => self.attach(live)?,
        };
        let source = live.source.insert(source);
        let (now, grown, dirty) =
            (self.clock.now(), source.take_wal_growth(), source.take_changes());
        live.wal_written += grown;
        live.written_since.iter_mut().for_each(|(_, written)| written.absorb(&dirty));
        live.stamper.iter_mut().for_each(|stamper| stamper.written.absorb(&dirty));
        for subscriber in self.subscribers() {
            let mut pending = subscriber.dirty();
            pending.absorb(&dirty);
            subscriber.status.update(|state| {
                state.attached = true;
                state.seen = Some(source.captured().index.position());
                state.db_bytes = source.db_bytes();
                state.wal_bytes = source.captured().index.committed.end(source.page_size());
                state.wal_bytes_total = live.wal_written;
                if !pending.is_empty() {
                    state.behind_since.get_or_insert(now);
                    state.unshipped_since.get_or_insert(now);
                }
            });
        }
        Ok(source)
    }

    fn disown_file(&self) {
        self.settings.state_dir.of_every_replica().iter().for_each(StateDir::disown_file);
    }

    fn attach(&self, live: &mut Live) -> Result<Source> {
        let Settings { db, state_dir, busy_timeout, .. } = &*self.settings;
        self.report(|state| state.attached = false);
        super::permissions::prepare(db, state_dir.path())?;
        let source = Source::attach(db, *busy_timeout).map_err(|error| match error.kind {
            Kind::NotFound => error.with_code(Code::DatabaseMissing),
            _ => error,
        })?;
        if live.claim.is_none() {
            live.claim = Some(state_dir.claim(db, &*self.clock)?);
        }
        if live.lost_at.take().is_some_and(|then| !source.captured().has_file_of(&then)) {
            self.disown_file();
        }
        live.attachment.0 += 1;
        live.stamper = self.stamps.then(|| Stamper::new(&source, state_dir)).flatten();
        // Read now, since a checkpoint may restart the WAL before the replica has answered.
        let latest = |dir: StateDir| dir.origins().into_iter().rev().take(ORIGINS_TO_FOLLOW);
        let recent: Vec<Origin> =
            state_dir.of_every_replica().into_iter().flat_map(latest).collect();
        if state_dir.is_shared() && live.last_time.is_none() {
            live.last_time = recent.iter().map(|it| it.time).max().or(Some(Timestamp::UNIX_EPOCH));
        }
        live.written_since = recent
            .iter()
            .filter_map(|origin| Some((origin.wal, source.written_since(origin.wal)?)))
            .collect();
        for subscriber in &self.subscribers {
            subscriber.suspect_all();
            subscriber.is_admitted.store(false, Ordering::Relaxed);
        }
        Ok(source)
    }

    /// Leaves the subscriber only those pages to hash that may differ from the table with this
    /// digest. False if no stamp tells which they are.
    pub fn narrow_to_stamp(&self, subscriber: &Subscriber, digest: Digest) -> bool {
        let Live { stamper: Some(stamper), source: Some(source), .. } = &*lock(&self.live) else {
            return false;
        };
        stamper.written_since(digest, source).map(|it| *subscriber.dirty() = it).is_some()
    }

    /// Notes that the saved table is the one that the subscriber hashed last.
    pub fn stamp(&self, subscriber: &Subscriber, digest: Digest, pages: PageCount) {
        self.restamp(|stamper, _| stamper.table_saved(digest, pages, subscriber.dirty().clone()));
    }

    fn restamp(&self, change: impl FnOnce(&mut Stamper, &Source)) {
        let live = &mut *lock(&self.live);
        if live.stamper.is_some()
            && live.source.is_some()
            && self.capture(live).is_ok()
            && let Live { stamper: Some(stamper), source: Some(source), .. } = live
        {
            change(stamper, source);
            stamper.save(source, &self.settings.state_dir);
        }
    }

    pub fn node(&self) -> u64 {
        lock(&self.live).claim.as_ref().map_or(0, |claim| claim.node)
    }

    /// Stops following the WAL on behalf of admission, once no replica has need of that.
    pub fn admitted(&self, subscriber: &Subscriber) {
        subscriber.is_admitted.store(true, Ordering::Relaxed);
        if self.subscribers().all(|it| it.is_admitted.load(Ordering::Relaxed)) {
            lock(&self.live).written_since.clear();
        }
    }

    /// A look that never waits. `None` if the database is detached, busy or in need of a capture.
    pub fn wal_status(&self) -> Option<WalStatus> {
        self.live.try_lock().ok()?.source.as_ref()?.wal_status()
    }

    /// About how many bytes a subscriber would now have to hash, if that can be told without waiting.
    pub fn bytes_to_hash(&self, subscriber: &Subscriber) -> Option<u64> {
        let live = self.live.try_lock().ok()?;
        let source = live.source.as_ref()?;
        let pages = PageCount(source.uncaptured_frames()?);
        let suspects = subscriber.dirty().count(source.pages(), source.pages());
        Some(pages.bytes(source.page_size()) + suspects * u64::from(source.page_size().get()))
    }

    fn thresholds(&self) -> Thresholds {
        Thresholds {
            frames: self.settings.min_checkpoint_pages,
            age: self.settings.checkpoint_interval,
            truncate_frames: self.settings.truncate_pages,
        }
    }

    pub async fn checkpoint_if_due(self: &Arc<Self>, index: Index) {
        let limits = self.thresholds();
        let mut schedule = self.checkpoints.lock().await;
        if !schedule.is_due(&index, limits) {
            return;
        }
        let started = Instant::now();
        let checkpoint = move |capture: &Self| {
            capture.spill_outgrown();
            let result = capture.checkpoint().transpose();
            let live = &mut *lock(&capture.live);
            live.held_since = result.is_none().then(|| live.held_since.unwrap_or(live.wal_written));
            result
        };
        // With no result, an upload is reading the database. The uploader comes back when it is done.
        let Some(result) = self.off_thread(checkpoint).await else { return };
        let outcome = result.inspect_err(|error| tracing::warn!(%error, "checkpoint failed")).ok();
        self.report(|state| {
            let tally = match outcome.is_some_and(|outcome| outcome.truncated) {
                true => &mut state.truncate_checkpoints,
                false => &mut state.passive_checkpoints,
            };
            tally.add(started.elapsed(), outcome.is_some());
        });
        schedule.note(&index, limits, outcome);
    }

    /// Linux never writes again what it has failed to write, but it can still be read for a while.
    /// So after a failed flush of the WAL, only a checkpoint gets those commits onto the disk.
    /// False if some are left, as when a reader is in the way.
    pub async fn rescue_wal(self: &Arc<Self>) -> bool {
        let _turn = self.checkpoints.lock().await;
        let after = self.off_thread(|it| it.checkpoint().and_then(|_| it.catch_up())).await;
        let after = after.inspect_err(|error| tracing::warn!(%error, "checkpoint failed"));
        after.is_ok_and(|(_, wal)| wal.index.unbackfilled() == 0)
    }

    fn checkpoint(&self) -> Result<Option<Outcome>> {
        let was_untouched = self.is_stamped();
        let outcome = Checkpointer::run(self, self.thresholds());
        if was_untouched {
            self.restamp(Stamper::checkpointed);
        }
        outcome
    }

    fn is_stamped(&self) -> bool {
        let live = lock(&self.live);
        live.stamper.as_ref().zip(live.source.as_ref()).is_some_and(|(it, db)| it.is_untouched(db))
    }

    /// Comes before [`Self::close`], whose own checkpoint would leave the file without a stamp.
    pub fn checkpoint_for_stamp(&self) {
        if let Some(Err(error)) = self.is_stamped().then(|| self.checkpoint()) {
            tracing::debug!(%error, "left the WAL to the last connection");
        }
    }

    fn spill_outgrown(&self) {
        let Live { wal_written, held_since, .. } = *lock(&self.live);
        let others = self.has_several_replicas().then(|| held_since.unwrap_or(wal_written));
        let retained: Vec<_> = lock(&self.retained).iter().filter_map(Weak::upgrade).collect();
        for pages in retained {
            pages.spill_if_outgrown(wal_written, others, || {
                self.settings.state_dir.temporary_file()
            });
        }
    }

    /// Closes the database, and answers with `reason` until [`Self::resume`].
    pub fn suspend(&self, reason: Error) {
        let mut live = lock(&self.live);
        live.barred = Some(reason);
        if let Some(Err(error)) = live.source.take().map(Source::close) {
            tracing::debug!(%error, "left the WAL in place");
        }
    }

    pub fn resume(&self) {
        lock(&self.live).barred = None;
        self.wake.notify_one();
    }

    /// Closes the database for good, and lets another sidecar have it.
    pub fn close(&self, reason: Error) {
        self.suspend(reason);
        lock(&self.live).claim = None;
    }
}

impl Access for Capture {
    fn with<T>(&self, step: impl FnOnce(&mut Source) -> Result<T>) -> Result<T> {
        let detached = || Error::unavailable("the database is detached");
        step(lock(&self.live).source.as_mut().ok_or_else(detached)?)
    }
}
