//! Storing a heartbeat, so that no two requests have the same content.
//!
//! A standby knows of a renewal only because the content has changed. The store's own retries repeat
//! a request, and one that landed late would put back what the standby last saw, and hide a renewal.

use std::sync::Mutex;

use base::Result;
use base::mutex::lock;
use jiff::{SignedDuration, Timestamp};
use store::RetryPolicy;

use super::keys::Key;
use crate::Datastore;
use crate::record::Heartbeat;

/// Of the times in a record.
const PRECISION: SignedDuration = SignedDuration::from_millis(1);

/// Each attempt has a later time than the one before. Returns that of one that was stored.
pub(super) async fn store(datastore: &Datastore, heartbeat: &Heartbeat) -> Result<Timestamp> {
    let (key, clock) = (&Key::Heartbeat.at(datastore, heartbeat.fence), datastore.clock());
    let earliest = Mutex::new(heartbeat.renewed_at);
    let attempt = || {
        let renewed_at = clock.now().max(*lock(&earliest));
        *lock(&earliest) = renewed_at + PRECISION;
        let heartbeat = Heartbeat { renewed_at, ..heartbeat.clone() };
        async move { datastore.overwrite_once(key, &heartbeat).await.map(|()| renewed_at) }
    };
    RetryPolicy::Brief.repeat(clock.clone(), attempt).await
}
