//! Storing a heartbeat, so that no two requests have the same content.
//!
//! A standby knows of a renewal only because the content has changed. The store's own retries repeat
//! a request, and one that landed late would put back what the standby last saw, and hide a renewal.

use std::sync::Mutex;
use std::time::Duration;

use base::Result;
use base::mutex::lock;
use jiff::{SignedDuration, Timestamp};
use store::RetryPolicy;

use super::keys::Key;
use crate::Datastore;
use crate::record::{Heartbeat, LeaseRecord};

/// Of the times in a record.
const PRECISION: SignedDuration = SignedDuration::from_millis(1);

/// The heartbeats of one lease.
#[derive(Default)]
pub(super) struct Heartbeats {
    last_sent: Mutex<Option<Timestamp>>,
}

impl Heartbeats {
    /// Returns the time of an attempt that was stored.
    pub async fn store(
        &self,
        datastore: &Datastore,
        lease: &LeaseRecord,
        progress: Option<u64>,
    ) -> Result<Timestamp> {
        let (fence, clock) = (lease.fence, datastore.clock());
        let key = &Key::Heartbeat.at(datastore, fence);
        let attempt = || {
            let renewed_at = self.next_time(clock.now(), Duration::from_millis(lease.ttl_ms));
            let heartbeat = Heartbeat { fence, nonce: lease.nonce.clone(), renewed_at, progress };
            async move { datastore.overwrite_once(key, &heartbeat).await.map(|()| renewed_at) }
        };
        RetryPolicy::Brief.repeat(clock.clone(), attempt).await
    }

    /// Later than the last, even if the clock stands still or steps back. A step of more than the TTL
    /// is followed, because those who judge by the time would otherwise wait that long for a dead holder.
    fn next_time(&self, now: Timestamp, ttl: Duration) -> Timestamp {
        let mut last_sent = lock(&self.last_sent);
        let is_near = |last: &Timestamp| last.duration_since(now).unsigned_abs() <= ttl;
        let earliest = last_sent.filter(is_near).map_or(now, |last| last + PRECISION);
        *last_sent.insert(now.max(earliest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times_sent<const N: usize>(clock_millis: [i64; N]) -> [i64; N] {
        let heartbeats = Heartbeats::default();
        clock_millis.map(|now| {
            let now = Timestamp::from_millisecond(now).unwrap();
            heartbeats.next_time(now, Duration::from_secs(10)).as_millisecond()
        })
    }

    #[test]
    fn a_clock_that_stands_still_or_steps_back_repeats_no_time() {
        assert_eq!(times_sent([5000, 5000, 8000, 5000, 9000]), [5000, 5001, 8000, 8001, 9000]);
    }

    #[test]
    fn a_clock_that_was_far_ahead_does_not_keep_the_lease_in_the_future() {
        assert_eq!(times_sent([5000, 3_600_000, 11_000]), [5000, 3_600_000, 11_000]);
    }
}
