//! Watching another's lease for a long time, with few requests and no trust in its clock.
//!
//! A holder that has not been seen to renew for a TTL of our own uptime has expired. Most looks read
//! only its heartbeat: a release deletes that, and a successor leaves it overdue.

use std::time::Duration;

use base::Result;

use super::keys::{Key, Listing, list};
use super::state::{LeaseState, lease_part, read_listed};
use crate::{Datastore, Fence};

/// Nothing shows an operator's release but a listing, so silence gets one this often.
const SILENCE_MAX: Duration = Duration::from_secs(5);

pub struct Watch {
    datastore: Datastore,
    /// At the highest fence that has been seen. It stays if its keys are deleted.
    lease: Option<LeaseState>,
    listing: Listing,
    /// The uptime at which the lease was last seen to change.
    changed: Duration,
    listed: Duration,
    /// After an outage that the holder may have shared, it has until then to renew.
    excused_until: Duration,
}

impl Watch {
    pub fn new(datastore: Datastore) -> Self {
        let (changed, listed, excused_until) = Default::default();
        Self { datastore, lease: None, listing: Listing::default(), changed, listed, excused_until }
    }

    /// `None` if it has never been taken.
    pub fn lease(&self) -> Option<&LeaseState> {
        self.lease.as_ref()
    }

    /// The last one. It is recent whenever the lease is found free.
    pub fn listing(&self) -> &Listing {
        &self.listing
    }

    /// Notes a lease that this process has had, and has stopped using. Its release may have failed.
    pub fn given_up(&mut self, lease: LeaseState) {
        self.lease = Some(LeaseState { released: true, ..lease });
    }

    /// How long the lease lasts yet, unless it is renewed. Zero if it is free.
    pub async fn look(&mut self) -> Result<Duration> {
        let clock = self.datastore.clock().clone();
        let sent = clock.uptime();
        let found = self.read(sent).await;
        let Some(lease) = found.inspect_err(|_| self.excuse())? else { return Ok(Duration::ZERO) };
        let ttl = lease.ttl();
        if self.lease.as_ref() != Some(&lease) {
            self.changed = clock.uptime();
        }
        Ok(match self.lease.insert(lease).released {
            true => Duration::ZERO,
            false => self.changed.saturating_add(ttl).max(self.excused_until).saturating_sub(sent),
        })
    }

    fn excuse(&mut self) {
        let interval = self.lease.as_ref().map_or(Duration::ZERO, |lease| lease.ttl() / 3);
        self.excused_until = self.datastore.clock().uptime().saturating_add(interval);
    }

    async fn read(&mut self, now: Duration) -> Result<Option<LeaseState>> {
        let datastore = &self.datastore;
        let is_punctual = |lease: &LeaseState| {
            let is_news_recent =
                now - self.changed.max(self.listed) < SILENCE_MAX.min(lease.ttl() / 2);
            let is_alive = lease.renewed_at.is_some() && now - self.changed < lease.ttl();
            !lease.released && is_alive && is_news_recent
        };
        if let Some(known) = self.lease.clone().filter(is_punctual) {
            let key = Key::Heartbeat.at(datastore, known.fence);
            let lease = known.with_heartbeat(lease_part(datastore, Some(key)).await?);
            if lease.renewed_at.is_some() {
                return Ok(Some(lease));
            }
        }
        (self.listing, self.listed) = (list(datastore).await?, now);
        let is_over =
            |lease: &LeaseState| lease.released && self.listing.highest() == Some(lease.fence);
        match &self.lease {
            Some(known) if is_over(known) || self.listing.highest() < Some(known.fence) => {
                Ok(self.lease.clone())
            }
            _ => read_listed(datastore, &self.listing).await,
        }
    }

    /// The fence for a taker.
    pub fn next_fence(&self) -> Result<Fence> {
        Fence::after(self.lease.as_ref().map(|lease| lease.fence))
    }
}
