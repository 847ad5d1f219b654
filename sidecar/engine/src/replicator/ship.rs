//! When to upload, and who gets told.
//!
//! A request is answered by a round that starts after it. All the requests that have queued up
//! share one round, and so one upload.

use std::sync::Arc;
use std::time::Duration;

use base::{Code, Error, Kind, Result, Txid};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::follow;
use super::round::Shipper;
use super::shared::{self, Shared};
use super::upload::Image;

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(500);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(10);
/// A request that has queued this long behind a failing round shares its failure, so that an outage
/// does not cost it two rounds' patience.
const QUEUED_FAILS_AFTER: Duration = Duration::from_secs(1);

/// What a round must do beyond shipping the changes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Want {
    /// Somebody waits to hear that their commits are restorable, or that the replica is ours.
    pub proof: bool,
    /// The caller holds the datastore's lease, so the lineage's standing need not be asked.
    pub in_turn: bool,
    pub listing: bool,
    /// Hand back the state at the TXID reached.
    pub image: bool,
    /// Write a new base, however whole the replica looks.
    pub repair: bool,
    /// Stop afterwards.
    pub last: bool,
}

impl Want {
    const NOTHING: Self = Self {
        proof: false,
        in_turn: false,
        listing: false,
        image: false,
        repair: false,
        last: false,
    };
    pub const PROOF: Self = Self { proof: true, ..Self::NOTHING };
    pub const SYNC: Self = Self { in_turn: true, ..Self::PROOF };
    pub const LISTING: Self = Self { listing: true, ..Self::PROOF };
    pub const IMAGE: Self = Self { image: true, ..Self::PROOF };
    pub const REPAIR: Self = Self { repair: true, ..Self::LISTING };
    pub const LAST: Self = Self { last: true, ..Self::PROOF };

    fn and(self, other: Self) -> Self {
        Self {
            proof: self.proof || other.proof,
            in_turn: self.in_turn || other.in_turn,
            listing: self.listing || other.listing,
            image: self.image || other.image,
            repair: self.repair || other.repair,
            last: self.last || other.last,
        }
    }
}

pub struct Request {
    pub want: Want,
    pub asked: Instant,
    pub reply: oneshot::Sender<Result<Reached>>,
}

#[derive(Clone)]
pub struct Reached {
    pub txid: Txid,
    pub image: Option<Image>,
}

/// Runs until it is told to stop or must give up, and returns why.
pub async fn run(shared: &Arc<Shared>, mut requests: mpsc::UnboundedReceiver<Request>) -> Error {
    let interval = shared.settings.sync_interval;
    let mut shipper = Shipper::new(shared.clone());
    let mut due: Option<Instant> = None;
    let mut not_before = Instant::now();
    let mut retry_pause = RETRY_PAUSE_MIN;
    let mut batch: Vec<Request> = Vec::new();
    // A turn is about to ask for a sync: have the listing done and a connection warm by then.
    if shared.lineage.is_some()
        && let Err(error) = shipper.tie().await
    {
        if error.kind == Kind::Refused {
            return error;
        }
        shared.stall(&error);
        fail_long_queued(&mut requests, &mut batch, &error);
    }
    loop {
        if batch.is_empty() {
            tokio::select! {
                biased;
                Some(request) = requests.recv() => batch.push(request),
                () = shared.changed.notified(), if due.is_none() => {
                    // Only a published head makes a lineage's uploads visible, and a sync comes before that.
                    let wait = if shared.lineage.is_some() { interval } else { Duration::ZERO };
                    due = Some(not_before.max(later(wait)));
                    continue;
                }
                () = sleep_until(due.unwrap_or(not_before)), if due.is_some() => {}
            }
        }
        batch.extend(std::iter::from_fn(|| requests.try_recv().ok()));
        let want = batch.iter().fold(Want::NOTHING, |want, request| want.and(request.want));
        let (started, before) = (Instant::now(), shipper.position());
        let next_slot = later(interval);
        let result = shipper.round(want).await;
        shared.update(|state| {
            state.uploading = None;
            state.syncs.add(started.elapsed(), result.is_ok());
        });
        due = None;
        match &result {
            Ok(reached) => {
                let acknowledged = want.in_turn || Some(reached.txid) != before;
                if acknowledged {
                    not_before = next_slot;
                }
                retry_pause = RETRY_PAUSE_MIN;
                caught_up(shared, acknowledged);
            }
            Err(error) if error.kind == Kind::Refused => return error.clone(),
            Err(error) => {
                shared.stall(error);
                // Attaching is retried by `follow`, which says when it has worked.
                let detached = error.has_code(Code::DatabaseMissing)
                    || error.has_code(Code::DatabaseHasAnotherSidecar);
                due = (!detached).then(|| later(retry_pause));
                retry_pause = (retry_pause * 2).min(RETRY_PAUSE_MAX);
            }
        }
        for request in batch.drain(..) {
            let _ = request.reply.send(result.clone());
        }
        if want.last {
            return shared::stopped();
        }
        match result {
            Ok(reached) => drop(reached),
            Err(error) => fail_long_queued(&mut requests, &mut batch, &error),
        }
        if !shared.settings.is_watched() {
            shared.wake.notify_one();
        }
        // Uploads that stream back to back would otherwise keep the WAL from ever restarting.
        if shipper.take_streamed()
            && let Some(status) = shared.wal_status()
        {
            follow::checkpoint_if_due(shared, status.index).await;
        }
    }
}

/// An interval may be configured in centuries.
fn later(wait: Duration) -> Instant {
    Instant::now() + wait.min(Duration::from_hours(24 * 365))
}

fn caught_up(shared: &Shared, acknowledged: bool) {
    let now = shared.clock.now();
    let recovered = shared.update(|state| {
        state.last_sync = Some(now);
        state.last_ack = if acknowledged { Some(now) } else { state.last_ack };
        state.behind_since = state.unshipped_since;
        state.error.take().is_some()
    });
    if recovered {
        tracing::info!("replication has resumed");
    }
}

fn fail_long_queued(
    requests: &mut mpsc::UnboundedReceiver<Request>,
    kept: &mut Vec<Request>,
    error: &Error,
) {
    while let Ok(request) = requests.try_recv() {
        if request.want.last || request.asked.elapsed() < QUEUED_FAILS_AFTER {
            kept.push(request);
        } else {
            let _ = request.reply.send(Err(error.clone()));
        }
    }
}
