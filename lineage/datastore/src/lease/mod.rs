//! The writer's lease: one create-only key for each acquisition, and the highest one wins.
//!
//! Clocks decide only when a silent holder may be passed over. Whether a holder may still
//! acknowledge is decided by [`Lease::check`], from the keys alone.

mod state;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use base::{Code, Error, Result};
use serde_json::json;
use tokio::sync::{RwLock, watch};
use tokio_util::task::AbortOnDropHandle;

pub use state::{LeaseState, LeaseStatus, read};
use state::{legacy_holder, read_listed};

use crate::holder::Machine;
use crate::marker::require_create_only;
use crate::queue::Queue;
use crate::record::{Heartbeat, LEASES, LeaseRecord, stamp};
use crate::{Datastore, Fence};

/// How long a lease lasts unrenewed, unless its taker says otherwise.
pub const TTL: Duration = Duration::from_secs(30);
/// Stands for the holder in a message, when all we know is that our own create was refused.
pub const RIVAL: &str = "a writer that asked at the same moment";
const RELEASE_IN_OUTAGE: Duration = Duration::from_millis(1500);
/// The most keys of earlier leases that one release deletes.
const PRUNE_KEYS_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Fence,
    Heartbeat,
    Released,
}

type Keys = BTreeSet<(Fence, Key)>;

impl Key {
    fn name(self) -> &'static str {
        match self {
            Self::Fence => "fence",
            Self::Heartbeat => "heartbeat",
            Self::Released => "released",
        }
    }

    fn at(self, fence: Fence) -> String {
        format!("{LEASES}{}-{}", self.name(), fence.padded())
    }

    fn parse(name: &str) -> Option<(Fence, Self)> {
        let (name, fence) = name.split_once('-')?;
        let mut all = [Self::Fence, Self::Heartbeat, Self::Released].into_iter();
        Some((Fence::from_padded(fence)?, all.find(|key| key.name() == name)?))
    }
}

/// Why the holder of `fence` may no longer acknowledge, if so.
fn why_lost(keys: &Keys, fence: Fence) -> Option<String> {
    if let Some((higher, _)) = keys.iter().rfind(|&&(at, key)| key == Key::Fence && at > fence) {
        Some(format!("another writer took it at fence {higher}"))
    } else if keys.contains(&(fence, Key::Released)) {
        Some("an operator released it".into())
    } else if !keys.contains(&(fence, Key::Fence)) {
        Some("its record was deleted".into())
    } else {
        None
    }
}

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

/// The keys of the lease, and the tickets of those who wait for it, at one moment.
#[derive(Clone, Default)]
pub struct Listing {
    keys: Keys,
    pub queue: Queue,
}

impl Listing {
    pub fn highest(&self) -> Option<Fence> {
        self.keys.iter().rfind(|(_, key)| *key == Key::Fence).map(|&(fence, _)| fence)
    }

    /// If so, only its record can tell whether the lease is still held.
    pub fn is_unreleased(&self) -> bool {
        self.highest().is_some_and(|fence| !self.keys.contains(&(fence, Key::Released)))
    }
}

pub async fn list(datastore: &Datastore) -> Result<Listing> {
    let names = datastore.ask(datastore.records().children(LEASES)).await?;
    let keys = names.iter().filter_map(|name| Key::parse(name)).collect();
    Ok(Listing { keys, queue: Queue::parse(&names) })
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
    mark_released(datastore, lease.fence, "force").await?;
    Ok(Some(lease))
}

async fn mark_released(datastore: &Datastore, fence: Fence, by: &str) -> Result<()> {
    let record = json!({"fence": fence, "releasedAt": stamp(datastore.clock().now()), "by": by});
    datastore.ensure(&Key::Released.at(fence), &record).await
}

/// A lease that renews itself until it is released or dropped.
pub struct Lease {
    shared: Arc<Shared>,
    renewer: AbortOnDropHandle<()>,
}

/// What a [`Lease`] shares with the task that renews it.
struct Shared {
    datastore: Datastore,
    /// Locked for writing while the fence advances, so that a check does not take it for a rival's.
    record: RwLock<LeaseRecord>,
    /// At the last check.
    listing: watch::Sender<Listing>,
    lost: watch::Sender<Option<Error>>,
    /// Whether a heartbeat may have been stored, which the release must then delete.
    renewed: AtomicBool,
    /// The lease as the bucket is known to hold it.
    stored: watch::Sender<LeaseState>,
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
        require_create_only(datastore, None).await?;
        let record = LeaseRecord {
            holder: machine.me(),
            fence,
            nonce: datastore.clock().uuid(),
            ttl_ms: ttl.as_millis() as u64,
            acquired_at: datastore.clock().now(),
        };
        if !datastore.create(&Key::Fence.at(fence), &record).await? {
            return Ok(None);
        }
        let shared = Arc::new(Shared {
            datastore: datastore.clone(),
            stored: watch::Sender::new(LeaseState::taken(&record)),
            record: RwLock::new(record),
            listing: watch::Sender::default(),
            lost: watch::Sender::default(),
            renewed: AtomicBool::new(false),
        });
        let renewer = AbortOnDropHandle::new(tokio::spawn(shared.clone().renew_every(ttl / 3)));
        Ok(Some(Self { shared, renewer }))
    }

    pub async fn fence(&self) -> Fence {
        self.shared.record.read().await.fence
    }

    /// The record and its last renewal. It sends no request, so it answers in an outage too.
    pub fn state(&self) -> LeaseState {
        self.shared.stored.borrow().clone()
    }

    /// Whether the last check found writers in the queue.
    pub fn has_waiters(&self) -> bool {
        !self.shared.listing.borrow().queue.tickets().is_empty()
    }

    /// Proves that no later writer had begun when the call was made.
    pub async fn check(&self) -> Result<()> {
        self.shared.check(self.shared.record.read().await.fence).await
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
        let next = LeaseRecord { fence, nonce, acquired_at, ..record.clone() };
        if !datastore.create(&Key::Fence.at(fence), &next).await? {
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
            return self.mark_and_prune().await;
        }
        let released = tokio::time::timeout(RELEASE_IN_OUTAGE, self.mark_and_prune()).await;
        released.unwrap_or_else(|_| Err(Error::unavailable("the bucket does not answer")))
    }

    async fn mark_and_prune(&self) -> Result<()> {
        self.renewer.abort();
        let Shared { datastore, listing, lost, renewed, .. } = &*self.shared;
        if lost.borrow().is_some() {
            return Ok(());
        }
        let fence = self.fence().await;
        let old: Vec<_> = (listing.borrow().keys.iter())
            .filter(|(at, _)| at.get() + 1 < fence.get())
            .map(|&(at, key)| key.at(at))
            .take(PRUNE_KEYS_MAX)
            .collect();
        let release = async {
            mark_released(datastore, fence, "holder").await?;
            match renewed.load(SeqCst) {
                true => datastore.delete(&[Key::Heartbeat.at(fence)]).await,
                false => Ok(()),
            }
        };
        // Keys that stay are deleted by a later release.
        tokio::join!(biased; release, datastore.delete(&old)).0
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
            && self.datastore.fetch(&Key::Fence.at(fence)).await?.is_none()
        {
            listing.keys.remove(&(fence, Key::Fence));
        }
        let why = why_lost(&listing.keys, fence);
        self.listing.send_replace(listing);
        why.map_or(Ok(()), |why| Err(self.lose(fence, &why)))
    }

    fn lose(&self, fence: Fence, why: &str) -> Error {
        let error = Error::unavailable(format!("the lease at fence {fence} is lost: {why}"))
            .with_code(Code::WriterFenced);
        self.lost.send_replace(Some(error.clone()));
        error
    }

    async fn renew_every(self: Arc<Self>, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            match self.renew().await {
                Err(error) if error.has_code(Code::WriterFenced) => return,
                Err(error) => tracing::debug!(%error, "the lease was not renewed"),
                Ok(()) => {}
            }
        }
    }

    async fn renew(&self) -> Result<()> {
        let record = self.record.read().await;
        self.check(record.fence).await?;
        let (fence, nonce) = (record.fence, record.nonce.clone());
        drop(record);
        let heartbeat = Heartbeat { fence, nonce, renewed_at: self.datastore.clock().now() };
        self.renewed.store(true, SeqCst);
        self.datastore.overwrite(&Key::Heartbeat.at(fence), &heartbeat).await?;
        self.stored.send_modify(|state| state.renewed_at = Some(heartbeat.renewed_at));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_lost_to_a_higher_fence_a_release_or_a_deletion() {
        let lost = |names: &str| {
            let keys = names.split(' ').map(|name| name.replace('-', "-00000000000"));
            why_lost(&keys.filter_map(|name| Key::parse(&name)).collect(), "5".parse().unwrap())
        };
        assert_eq!(lost("fence-4 released-4 fence-5 heartbeat-5"), None);
        assert_eq!(lost("fence-5 heartbeat-6 released-6 fence-06"), None);
        assert!(lost("fence-5 fence-6 released-6").unwrap().contains("fence 6"));
        assert!(lost("fence-5 released-5").unwrap().contains("operator"));
        assert!(lost("fence-4").unwrap().contains("deleted"));
    }
}
