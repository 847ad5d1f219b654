//! The writer's lease: one create-only key for each acquisition, and the highest one wins.
//!
//! Clocks decide only when a silent holder may be passed over. Whether a holder may still
//! acknowledge is decided by [`Lease::check`], from the keys alone.

mod heartbeat;
mod keys;
mod state;
mod watch;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use base::{Code, Error, Result};
use tokio::sync::RwLock;
use tokio::sync::watch::Sender;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use heartbeat::Heartbeats;
use keys::{Key, release_record, why_lost};
pub use keys::{Listing, list};
use state::legacy_holder;
pub use state::{LeaseState, LeaseStatus, read, read_listed};
pub use watch::Watch;

use crate::holder::Machine;
use crate::marker::require_create_only;
use crate::queue::Queue;
use crate::record::{LeaseRecord, decode};
use crate::{Datastore, Fence};

/// How long a lease lasts unrenewed, unless its taker says otherwise.
pub const TTL: Duration = Duration::from_secs(30);
/// Stands for the holder in a message, when all we know is that our own create was refused.
pub const RIVAL: &str = "a writer that asked at the same moment";
const RELEASE_IN_OUTAGE: Duration = Duration::from_millis(1500);
/// A lease that [reports](Lease::report) tries this many times as often after a renewal has failed.
const RETRIES_IN_AN_INTERVAL: u32 = 10;
/// The most keys of earlier leases that one release deletes.
const PRUNE_KEYS_MAX: usize = 64;
/// A listing that is answered this long before the create beside it is out of date.
const LISTING_LEAD_MAX: Duration = Duration::from_secs(1);

/// The refusal for a writer that has waited long enough for `holder`.
pub fn busy(holder: &str) -> Error {
    Error::of(Code::WriterBusy, format!("the lease is held by {holder}"))
        .with_hint("try again; if the holder is stuck, `swamp-sidecar lease release` frees it")
}

/// Whether a writer may try for the lease.
pub enum Availability {
    /// With the highest fence so far.
    Free(Option<Fence>),
    /// Names the holder, with control characters escaped.
    Taken(String),
}

pub async fn availability(datastore: &Datastore, machine: &dyn Machine) -> Result<Availability> {
    Ok(look(datastore, machine).await?.1)
}

pub async fn look(datastore: &Datastore, machine: &dyn Machine) -> Result<(Listing, Availability)> {
    let listing = list(datastore).await?;
    let availability = judge(datastore, machine, &listing).await?;
    Ok((listing, availability))
}

/// On a bucket, it sends no request for a lease that is released.
pub async fn judge(
    datastore: &Datastore,
    machine: &dyn Machine,
    listing: &Listing,
) -> Result<Availability> {
    let (lease, legacy) = tokio::try_join!(biased; read_listed(datastore, listing), legacy_holder(datastore, machine))?;
    let now = datastore.clock().now();
    let held = lease.as_ref().filter(|lease| lease.status(machine, now) == LeaseStatus::Held);
    Ok(match held.map(LeaseState::to_string).or(legacy) {
        Some(holder) => Availability::Taken(holder),
        None => Availability::Free(lease.map(|lease| lease.fence)),
    })
}

/// Releases somebody else's lease, and returns it. `None` if it was not taken.
pub async fn force_release(datastore: &Datastore) -> Result<Option<LeaseState>> {
    let Some(lease) = read(datastore).await?.filter(|lease| !lease.released) else {
        return Ok(None);
    };
    // A fence's record never changes, so this cannot hit a holder who came after we looked.
    let record = release_record(lease.fence, datastore.clock().now(), None);
    datastore.ensure(&Key::Released.at(datastore, lease.fence), &record).await?;
    Ok(Some(lease))
}

/// How a writer knows that the holder of a fence has released it.
#[derive(Clone, Copy)]
pub enum Release {
    /// A listing has shown it, as the highest.
    Seen(Fence),
    /// It was that holder. In a datastore that was put back from a backup, the fence may be another's.
    Remembered(Fence),
}

/// How a try for the fence after a released one has ended.
pub enum Attempt {
    Won(Lease),
    /// Another writer has had that fence. This is the lease as it was listed beside the try.
    Lost(Listing),
    /// The fence is ours, but the release is not there: this is not the datastore that had it.
    Misplaced(Lease),
}

async fn new_record(
    datastore: &Datastore,
    machine: &dyn Machine,
    fence: Fence,
    ttl: Duration,
) -> Result<LeaseRecord> {
    require_create_only(datastore, None).await?;
    Ok(LeaseRecord {
        holder: machine.me(),
        fence,
        nonce: datastore.clock().uuid(),
        ttl_ms: ttl.as_millis() as u64,
        acquired_at: datastore.clock().now(),
        after_release: None,
    })
}

/// A lease that renews itself until it is released or dropped.
pub struct Lease {
    shared: Arc<Shared>,
    renewer: AbortOnDropHandle<()>,
    /// Set before a release is sent. Nothing may be acknowledged that is stored after that.
    has_ended: AtomicBool,
    /// The outcome of a release that went out beside the last check.
    released_early: OnceLock<Result<()>>,
}

/// What a [`Lease`] shares with the task that renews it.
struct Shared {
    datastore: Datastore,
    /// Locked for writing while the fence advances, so that a check does not take it for a rival's.
    record: RwLock<LeaseRecord>,
    /// At the last check.
    listing: Sender<Listing>,
    lost: Sender<Option<Error>>,
    /// The last fence that passed a check. Until then it may be an old one that was deleted.
    checked: Sender<Option<Fence>>,
    /// Whether a heartbeat may have been stored, which the release must then delete.
    renewed: AtomicBool,
    heartbeats: Heartbeats,
    /// The lease as the bucket is known to hold it.
    stored: Sender<LeaseState>,
    /// See [`Lease::unbroken_since`].
    unbroken_since: Sender<Duration>,
    progress: Sender<Option<u64>>,
}

impl Lease {
    /// Creates the record at `fence`, or returns `None` if a rival was first.
    ///
    /// A higher fence may exist already, so nothing may rest on it before a [`Lease::check`].
    pub async fn take(
        datastore: &Datastore,
        machine: &dyn Machine,
        fence: Fence,
        ttl: Duration,
    ) -> Result<Option<Self>> {
        let record = new_record(datastore, machine, fence, ttl).await?;
        let sent = datastore.clock().uptime();
        let is_created = datastore.create(&Key::Fence.at(datastore, fence), &record).await?;
        Ok(is_created.then(|| Self::held(datastore, record, sent)))
    }

    /// Takes the fence after one whose holder has released it, and checks it in the same round trip.
    ///
    /// The caller may look at the lineages meanwhile. Every head that was acknowledged under that fence
    /// or a lower one is stored already, and a writer above it makes each later check of ours fail.
    pub async fn take_after(
        datastore: &Datastore,
        machine: &dyn Machine,
        release: Release,
        ttl: Duration,
    ) -> Result<Attempt> {
        let (released, after_release) = match release {
            Release::Seen(fence) => (fence, Some(fence)),
            Release::Remembered(fence) => (fence, None),
        };
        let fence = Fence::after(Some(released))?;
        let (key, record) =
            (Key::Fence.at(datastore, fence), new_record(datastore, machine, fence, ttl).await?);
        let record = LeaseRecord { after_release, ..record };
        let sent = datastore.clock().uptime();
        let look = async { (list(datastore).await, Instant::now()) };
        let (written, (listing, listed_at)) =
            tokio::join!(biased; datastore.put_new(&key, &record), look);
        let is_passed = |listing: &Listing| {
            listing.highest() > Some(fence) || listing.keys.contains(&(fence, Key::Released))
        };
        if listing.as_ref().is_ok_and(is_passed)
            || !datastore.holds(&key, &record, written?).await?
        {
            return listing.map(Attempt::Lost);
        }
        let lease = Self::held(datastore, record, sent);
        // Old keys are deleted, so a create that was slow may have succeeded after three other turns.
        let listing = match listing {
            Ok(_) if listed_at.elapsed() > LISTING_LEAD_MAX => list(datastore).await,
            listing => listing,
        };
        let listing = match listing {
            Ok(listing) => listing,
            Err(error) => return Err(lease.give_back(error).await),
        };
        if is_passed(&listing) {
            return Ok(Attempt::Lost(listing));
        }
        if !listing.keys.contains(&(released, Key::Released)) {
            return Ok(Attempt::Misplaced(lease));
        }
        lease.shared.listing.send_replace(listing);
        Ok(Attempt::Won(lease))
    }

    fn held(datastore: &Datastore, record: LeaseRecord, sent: Duration) -> Self {
        let ttl = Duration::from_millis(record.ttl_ms);
        let shared = Arc::new(Shared {
            datastore: datastore.clone(),
            stored: Sender::new(LeaseState::taken(&record)),
            record: RwLock::new(record),
            listing: Sender::default(),
            lost: Sender::default(),
            checked: Sender::default(),
            renewed: AtomicBool::new(false),
            heartbeats: Heartbeats::default(),
            unbroken_since: Sender::new(sent),
            progress: Sender::default(),
        });
        let renewer = AbortOnDropHandle::new(tokio::spawn(shared.clone().renew_every(ttl / 3)));
        Self { shared, renewer, has_ended: AtomicBool::new(false), released_early: OnceLock::new() }
    }

    pub async fn fence(&self) -> Fence {
        self.shared.record.read().await.fence
    }

    /// The record and its last renewal. It sends no request, so it answers in an outage too.
    pub fn state(&self) -> LeaseState {
        self.shared.stored.borrow().clone()
    }

    /// The uptime from which the TTL runs. No [`Watch`] finds the lease expired before it has run
    /// out, and a renewal that is stored later than that does not count.
    pub fn unbroken_since(&self) -> Duration {
        *self.shared.unbroken_since.borrow()
    }

    /// Has each heartbeat tell a [`Watch`] this number, which changes when the holder has written.
    pub fn report(&self, progress: u64) {
        self.shared.progress.send_replace(Some(progress));
    }

    /// The tickets that the last check found.
    pub fn waiters(&self) -> Queue {
        self.shared.listing.borrow().queue.clone()
    }

    /// Whether the last check found writers in the queue.
    pub fn has_waiters(&self) -> bool {
        !self.shared.listing.borrow().queue.tickets().is_empty()
    }

    /// Proves that no later writer had begun when the call was made.
    pub async fn check(&self) -> Result<()> {
        self.shared.check(self.shared.record.read().await.fence).await
    }

    /// The last [`Self::check`] of a turn, with the release beside it. Listings must be atomic.
    ///
    /// The check may then find a successor whom our release has let in. That one has seen all that
    /// was stored before this call, and its record says so. swamp's does not, and fails the check.
    pub async fn check_and_release(&self) -> Result<()> {
        let (Shared { datastore, lost, .. }, fence) = (&*self.shared, self.fence().await);
        lost.borrow().clone().map_or(Ok(()), Err)?;
        if self.has_ended() {
            return Err(self.shared.lose(fence, "it is released"));
        }
        if *self.shared.checked.borrow() != Some(fence) {
            // A successor's record might speak of the first holder of this fence.
            return self.check().await;
        }
        let (listing, released) = tokio::join!(biased; list(datastore), self.mark_and_prune());
        self.released_early.get_or_init(|| released);
        datastore.clock().reach("turn: released beside the check").await;
        let mut listing = listing?;
        if listing.ended.contains(&fence) {
            listing.keys.remove(&(fence, Key::Released));
        }
        let why = why_lost(&listing.keys, fence);
        self.shared.listing.send_replace(listing);
        let Some(why) = why else { return Ok(()) };
        let next = datastore.fetch(&Key::Fence.at(datastore, Fence::after(Some(fence))?)).await?;
        match next.and_then(|bytes| decode::<LeaseRecord>(&bytes)) {
            Some(next) if next.after_release == Some(fence) => Ok(()),
            _ => Err(self.shared.lose(fence, &why)),
        }
    }

    /// Whether a release has been sent.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn is_lost(&self) -> bool {
        self.shared.lost.borrow().is_some()
    }

    /// Resolves once a check or a renewal has found the lease gone.
    pub async fn lost(&self) -> Error {
        let mut lost = self.shared.lost.subscribe();
        let found = lost.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        found.expect("the sender lives as long as the lease")
    }

    /// Moves to the next fence without letting another writer in. A late request of the old fence
    /// can then do no harm.
    pub async fn advance(&self) -> Result<Fence> {
        let Shared { datastore, record, .. } = &*self.shared;
        let mut record = record.write().await;
        self.shared.check(record.fence).await?;
        let fence = Fence::after(Some(record.fence))?;
        let (nonce, acquired_at) = (datastore.clock().uuid(), datastore.clock().now());
        let next = LeaseRecord { fence, nonce, acquired_at, after_release: None, ..record.clone() };
        if !datastore.create(&Key::Fence.at(datastore, fence), &next).await? {
            return Err(self.shared.lose(record.fence, "another writer took it"));
        }
        self.shared.stored.send_replace(LeaseState::taken(&next));
        *record = next;
        self.shared.check(fence).await?;
        Ok(fence)
    }

    /// Lets the next writer in. After a `failure` that was an outage it tries only briefly, since an
    /// unreleased lease expires, and is free at once to writers on this machine.
    pub async fn release(&self, failure: Option<&Error>) -> Result<()> {
        if !failure.is_some_and(|error| error.has_code(Code::StorageUnreachable)) {
            return self.finish().await;
        }
        let released = tokio::time::timeout(RELEASE_IN_OUTAGE, self.finish()).await;
        released.unwrap_or_else(|_| Err(Error::unavailable("the bucket does not answer")))
    }

    /// Releases the lease of a turn that `error` has ended before it began.
    pub async fn give_back(&self, error: Error) -> Error {
        // A lease that stays expires by itself.
        let _ = self.release(Some(&error)).await;
        error
    }

    /// Deletes a fence on which nothing rests, as where there is no datastore.
    pub async fn withdraw(&self) -> Result<()> {
        self.renewer.abort();
        let (datastore, fence) = (&self.shared.datastore, self.fence().await);
        datastore
            .delete(&[Key::Fence.at(datastore, fence), Key::Heartbeat.at(datastore, fence)])
            .await
    }

    async fn finish(&self) -> Result<()> {
        self.renewer.abort();
        if self.is_lost() {
            return Ok(());
        }
        match self.released_early.get() {
            Some(outcome) => outcome.clone()?,
            None => self.mark_and_prune().await?,
        }
        let datastore = &self.shared.datastore;
        match self.shared.renewed.load(SeqCst) {
            true => datastore.delete(&[Key::Heartbeat.at(datastore, self.fence().await)]).await,
            false => Ok(()),
        }
    }

    async fn mark_and_prune(&self) -> Result<()> {
        self.renewer.abort();
        self.has_ended.store(true, SeqCst);
        let Shared { datastore, listing, record, .. } = &*self.shared;
        let LeaseRecord { fence, nonce, .. } = record.read().await.clone();
        let old: Vec<_> = (listing.borrow().keys.iter())
            .filter(|(at, _)| at.get() + 1 < fence.get())
            .map(|&(at, key)| key.at(datastore, at))
            .take(PRUNE_KEYS_MAX)
            .collect();
        let key = Key::Released.at(datastore, fence);
        let record = release_record(fence, datastore.clock().now(), Some(&nonce));
        // Keys that stay are deleted by a later release.
        tokio::join!(biased; datastore.ensure(&key, &record), datastore.delete(&old)).0
    }
}

impl Shared {
    async fn check(&self, fence: Fence) -> Result<()> {
        if let Some(error) = self.lost.borrow().clone() {
            return Err(error);
        }
        let mut listing = list(&self.datastore).await?;
        // A folder is not listed in one step, so the listing can miss a successor's key that is
        // deleted meanwhile. Our own key is deleted before any later one, so we look for it again.
        if !self.datastore.records().capabilities().lists_atomically
            && self.datastore.fetch(&Key::Fence.at(&self.datastore, fence)).await?.is_none()
        {
            listing.keys.remove(&(fence, Key::Fence));
        }
        let why = why_lost(&listing.keys, fence);
        self.listing.send_replace(listing);
        why.map_or(Ok(()), |why| Err(self.lose(fence, &why)))?;
        self.checked.send_replace(Some(fence));
        Ok(())
    }

    fn lose(&self, fence: Fence, why: &str) -> Error {
        let error = Error::unavailable(format!("the lease at fence {fence} is lost: {why}"))
            .with_code(Code::WriterFenced);
        self.lost.send_replace(Some(error.clone()));
        error
    }

    async fn renew_every(self: Arc<Self>, interval: Duration) {
        let (mut progress, mut pause, mut has_reported) =
            (self.progress.subscribe(), interval, false);
        loop {
            // The first report is not kept waiting.
            let first_report = async { progress.wait_for(Option::is_some).await.is_ok() };
            tokio::select! {
                biased;
                () = tokio::time::sleep(pause) => {}
                _ = first_report, if !has_reported => {}
            }
            has_reported = self.progress.borrow().is_some();
            pause = match self.renew().await {
                Err(error) if error.has_code(Code::WriterFenced) => return,
                Err(error) => {
                    tracing::debug!(%error, "the lease was not renewed");
                    if has_reported { interval / RETRIES_IN_AN_INTERVAL } else { interval }
                }
                Ok(()) => interval,
            };
        }
    }

    async fn renew(&self) -> Result<()> {
        let record = self.record.read().await;
        self.check(record.fence).await?;
        let lease = record.clone();
        drop(record);
        let (clock, ttl) = (self.datastore.clock(), Duration::from_millis(lease.ttl_ms));
        let (sent, progress) = (clock.uptime(), *self.progress.borrow());
        self.renewed.store(true, SeqCst);
        let renewed_at = self.heartbeats.store(&self.datastore, &lease, progress).await?;
        if clock.uptime().saturating_sub(*self.unbroken_since.borrow()) < ttl {
            self.unbroken_since.send_replace(sent);
        }
        self.stored.send_modify(|state| state.renewed_at = Some(renewed_at));
        Ok(())
    }
}
