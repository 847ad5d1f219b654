//! Storing a heartbeat, so that no two requests have the same content.
//!
//! A standby knows of a renewal only because the content has changed. The store's own retries repeat
//! a request, and one that landed late would put back what the standby last saw, and hide a renewal.

use std::time::Duration;

use base::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::time::sleep;

use super::keys::Key;
use crate::Datastore;
use crate::record::Heartbeat;

const ATTEMPTS_MAX: u32 = 5;
/// An attempt that has had no answer for this long gets another beside it.
const HEDGE_AFTER: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// Each attempt has its own time in place of the heartbeat's. Returns that of one that was stored.
pub(super) async fn store(datastore: &Datastore, heartbeat: &Heartbeat) -> Result<Timestamp> {
    let key = Key::Heartbeat.at(datastore, heartbeat.fence);
    let attempt = async || {
        let renewed_at = datastore.clock().now();
        let heartbeat = Heartbeat { renewed_at, ..heartbeat.clone() };
        datastore.overwrite_once(&key, &heartbeat).await.map(|()| renewed_at)
    };
    let (mut under_way, mut left) = (FuturesUnordered::new(), ATTEMPTS_MAX);
    loop {
        if left > 0 {
            under_way.push(attempt());
            left -= 1;
        }
        tokio::select! {
            biased;
            Some(outcome) = under_way.next() => match outcome {
                Err(_) if left > 0 || !under_way.is_empty() => sleep(RETRY_AFTER).await,
                outcome => return outcome,
            },
            () = sleep(HEDGE_AFTER), if left > 0 => {}
        }
    }
}
