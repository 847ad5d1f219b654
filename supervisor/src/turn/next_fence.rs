//! Taking the lease in the round trip of the first look, for a copy that had the last turn.
//!
//! The copy notes the fence that it has released. If nobody has written since, the next one is free,
//! and creating it is what a look would have led to. Otherwise the create is refused, or makes an old
//! key that the next release deletes.

use std::path::PathBuf;

use base::{Code, Result};
use datastore::copy::TurnLock;
use datastore::lease::{Attempt, Lease, Listing, Release};
use datastore::{Fence, files, marker};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Checkout;
use super::observation::Observation;
use super::wait::Waiter;

/// `released.json`.
#[derive(PartialEq, Serialize, Deserialize)]
struct Released {
    root: String,
    route: String,
    fence: Fence,
}

impl Released {
    fn new(Checkout { datastore, sidecars, .. }: &Checkout, fence: Fence) -> Self {
        Self { root: datastore.root().to_string(), route: sidecars.route(), fence }
    }

    fn path(checkout: &Checkout) -> PathBuf {
        checkout.copy.shared_dir().join("released.json")
    }
}

pub(super) enum Outcome {
    Taken(Lease, TurnLock, Observation),
    /// Another writer has come since. The look is as good as any first one.
    Looked(Observation, Listing),
    Nothing,
}

/// For a lease that has been released. The next write must not go before writers that wait.
pub(super) async fn note_release(checkout: &Checkout, lease: &Lease) {
    if checkout.datastore.is_remote() && !lease.is_lost() && !lease.has_waiters() {
        let released = Released::new(checkout, lease.fence().await);
        // Without it the next write looks first.
        let _ = files::write_json(&Released::path(checkout), &released);
    }
}

pub(super) async fn try_next_fence(waiter: &Waiter<'_>) -> Result<Outcome> {
    let checkout @ Checkout { datastore, copy, machine, sidecars, .. } = waiter.checkout;
    copy.check_dir()?;
    let is_noted =
        |fence| files::read_json(&Released::path(checkout)) == Some(Released::new(checkout, fence));
    let writing = copy.writing().filter(|it| is_noted(it.last_fence) && copy.file().is_some());
    let Some(writing) = writing.filter(|_| !waiter.options.new_datastore) else {
        return Ok(Outcome::Nothing);
    };
    let Some(lock) = TurnLock::try_take(copy.shared_dir())? else { return Ok(Outcome::Nothing) };
    base::files::remove(&Released::path(checkout))?;
    sidecars.stand_by(writing.lineage_fence);
    let memo = copy.shared_dir().join(marker::CREATE_ONLY_MEMO);
    waiter.unless_cancelled(marker::require_create_only(datastore, Some(&memo))).await?;

    let looked = CancellationToken::new();
    let attempt = async {
        let (released, ttl) = (Release::Remembered(writing.last_fence), waiter.options.lease_ttl);
        let attempt = Lease::take_after(datastore, &**machine, released, ttl).await;
        looked.cancel();
        if let Ok(Attempt::Lost(_)) = attempt {
            // This is the first sign that the turn will seed a lineage.
            datastore.open_for_restore();
        }
        attempt
    };
    let look = waiter.unless_cancelled(Observation::beside(checkout, &looked));
    let (attempt, seen) = tokio::join!(biased; attempt, look);
    let lease = match attempt {
        Err(error) => return Err(seen.err().unwrap_or(error)),
        Ok(Attempt::Lost(listing)) => return Ok(Outcome::Looked(seen?, listing)),
        Ok(Attempt::Won(lease)) => lease,
        Ok(Attempt::Misplaced(lease)) => {
            let has_no_marker = match &seen {
                Ok(seen) => seen.state.marker.is_none(),
                Err(error) => error.has_code(Code::NotADatastore),
            };
            // Where there are other writers, a fence must never be free for a second time.
            if has_no_marker {
                lease.withdraw().await?
            } else {
                lease.release(None).await?
            }
            return Ok(Outcome::Nothing);
        }
    };
    datastore.clock().reach("turn: next fence created beside the look").await;
    let with_floor = async {
        let mut seen = seen?;
        // Unless the look shows our own last head, the release may be another's, and later than the look.
        let writer = seen.state.current().map(|head| head.writer_fence);
        if writer != Some(writing.last_fence) || seen.is_of_another_writer() {
            waiter.unless_cancelled(seen.refresh(checkout)).await?;
        }
        Ok((seen.fence_floor(checkout).await?, seen))
    };
    match with_floor.await {
        Ok((floor, seen)) if floor <= Some(writing.last_fence) => {
            Ok(Outcome::Taken(lease, lock, seen))
        }
        Ok(_) => lease.release(None).await.map(|()| Outcome::Nothing),
        Err(error) => Err(lease.give_back(error).await),
    }
}
