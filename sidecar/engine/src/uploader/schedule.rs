//! When to upload, and when a sync is acknowledged.
//!
//! A request is answered by a round that starts after it. All the requests that have queued up
//! share one round, and so one upload.

use std::time::Duration;

use base::{Backoff, Code, Error, Result};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep_until};

use super::machine::Uploader;
use super::request::{Reached, SyncRequest};
use crate::request_queue::{Inbox, Queued};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
/// A request that has queued this long behind a failing round shares its failure, so that in an
/// outage it does not wait through the retries of two rounds.
const QUEUED_FAILS_AFTER: Duration = Duration::from_secs(1);

type Batch = Vec<Queued<SyncRequest, Reached>>;

/// Runs until it is told to stop or the uploader halts, and returns why. `admitted` hears how the
/// first attempt to reconcile went, but not before a catch-up is done.
pub async fn run(
    mut uploader: Uploader,
    mut inbox: Inbox<SyncRequest, Reached>,
    admitted: &SetOnce<Result<()>>,
) -> Error {
    let (capture, destination) = (uploader.capture.clone(), uploader.destination.clone());
    let status = destination.status();
    let (mut due, mut not_before, mut retries) = (None::<Instant>, Instant::now(), RETRIES);
    let mut batch = Batch::new();

    let first = uploader.reconcile().await;
    if let Some(reason) = uploader.halted() {
        return reason;
    }
    if let Err(error) = &first {
        status.stall(error);
        due = retry_after(error, &mut retries);
        if due.is_some() {
            fail_long_queued(&mut inbox, &mut batch, error);
        }
    }
    if !uploader.is_behind() {
        let _ = admitted.set(first);
    }
    loop {
        if batch.is_empty() {
            tokio::select! {
                biased;
                Some(request) = inbox.recv() => batch.push(request),
                () = destination.subscriber.changed.notified(), if due.is_none() => {
                    due = Some(not_before.max(later(destination.terms.upload_delay)));
                    continue;
                }
                () = uploader.summoned() => {}
                () = sleep_until(due.unwrap_or(not_before)), if due.is_some() => {}
            }
        }
        batch.extend(std::iter::from_fn(|| inbox.try_recv().ok()));
        let request = batch.iter().fold(SyncRequest::UNASKED, |all, one| all.and(one.request));
        let (started, before) = (Instant::now(), status.update(|state| state.txid));
        let next_slot = later(destination.settings().sync_interval);
        let result = uploader.round(request).await;
        status.update(|state| {
            state.uploading = None;
            state.syncs.add(started.elapsed(), result.is_ok());
        });
        if let Some(reason) = uploader.halted() {
            return reason;
        }
        if !uploader.is_behind() {
            let _ = admitted.set(Ok(()));
        }
        due = match &result {
            Ok(reached) => {
                let acknowledged = request.in_turn || Some(reached.txid) != before;
                if acknowledged {
                    not_before = next_slot;
                }
                retries.reset();
                status.caught_up(acknowledged);
                None
            }
            Err(error) => {
                status.stall(error);
                retry_after(error, &mut retries)
            }
        };
        batch.drain(..).for_each(|queued| queued.answer(result.clone()));
        if request.last {
            return stopped();
        }
        if let Some(error) = result.err() {
            fail_long_queued(&mut inbox, &mut batch, &error);
        }
        if !capture.settings.is_watched() {
            capture.wake.notify_one();
        }
        // Uploads that stream back to back would otherwise keep the WAL from ever restarting.
        if uploader.take_streamed()
            && let Some(wal) = capture.wal_status()
        {
            capture.checkpoint_if_due(wal.index).await;
        }
    }
}

pub fn stopped() -> Error {
    Error::of(Code::ReplicatorStopped, "replication of this database has stopped")
}

/// Attaching is retried by the monitor, which reports a change when it has worked.
fn retry_after(error: &Error, retries: &mut Backoff) -> Option<Instant> {
    let detached =
        error.has_code(Code::DatabaseMissing) || error.has_code(Code::DatabaseHasAnotherSidecar);
    (!detached).then(|| later(retries.pause()))
}

/// An interval may be configured in centuries, which would overflow an `Instant`.
fn later(wait: Duration) -> Instant {
    Instant::now() + wait.min(Duration::from_hours(24 * 365))
}

fn fail_long_queued(inbox: &mut Inbox<SyncRequest, Reached>, kept: &mut Batch, error: &Error) {
    while let Ok(queued) = inbox.try_recv() {
        if queued.request.last || queued.asked.elapsed() < QUEUED_FAILS_AFTER {
            kept.push(queued);
        } else {
            queued.answer(Err(error.clone()));
        }
    }
}
