//! Bringing the copy to the current head, for a reader and a writer alike.

use base::{Code, Error, Kind, Result};
use datastore::copy::TurnLock;
use datastore::update::Update;
use serde::Serialize;

use super::Checkout;
use super::observation::Observation;
use super::wait::Waiter;

/// How often a restore starts over because its lineage was collected, or its copy moved, under it.
const ATTEMPTS_MAX: usize = 10;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct CaughtUp {
    pub restored: bool,
    /// The copy had commits that it no longer has. They are in a kept copy.
    pub dropped: bool,
}

/// Restores the copy if it needs that. With `force` it is restored, and kept, in any case.
pub(super) async fn catch_up(
    checkout: &Checkout,
    _held: &TurnLock,
    seen: &mut Observation,
    waiter: &mut Waiter<'_>,
    force: bool,
) -> Result<CaughtUp> {
    let Checkout { datastore, copy, .. } = checkout;
    for _ in 0..ATTEMPTS_MAX {
        if seen.is_outdated(checkout) {
            waiter.unless_cancelled(seen.refresh(checkout)).await?;
        }
        let is_forced = force && seen.state.current().is_some();
        if !is_forced && !seen.freshness(checkout).await?.needs_restore() {
            return Ok(CaughtUp::default());
        }
        let _restoring = loop {
            match copy.try_lock_restore()? {
                Some(lock) => break lock,
                None => waiter.pause_for_copy().await?,
            }
        };
        let prepare = Box::pin(Update::prepare(seen.context(checkout)));
        let update = match waiter.unless_cancelled(prepare).await {
            Ok(update) => update,
            Err(error) if error.kind == Kind::Unavailable => return Err(error),
            Err(error) => {
                unless_head_moved(error, checkout, seen, waiter).await?;
                continue;
            }
        };
        datastore.clock().reach("turn: restore prepared").await;
        let _stopped = waiter.unless_cancelled(stop_sidecars(checkout)).await?;
        // swamp knows nothing of the turn's lock, and may have moved the copy meanwhile.
        if !seen.is_outdated(checkout) {
            match update.install(&seen.local, force).await {
                Ok(dropped) => {
                    seen.local = copy.state();
                    return Ok(CaughtUp { restored: true, dropped });
                }
                // An install downloads again if the copy has changed, and the head may have expired.
                Err(error) if error.kind == Kind::NotFound => {
                    unless_head_moved(error, checkout, seen, waiter).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }
    Err(Error::of(
        Code::StorageUnreachable,
        format!("the head moved on {ATTEMPTS_MAX} times before it could be restored"),
    ))
}

/// Nothing replicates the copy until the result is dropped.
pub(super) async fn stop_sidecars(checkout: &Checkout) -> Result<impl Send + use<>> {
    let stopped = checkout.sidecars.stop_for_restore().await?;
    Ok((checkout.copy.keep_replicators_out().await?, stopped))
}

/// A failed restore is worth another try only towards a newer head.
pub(super) async fn unless_head_moved(
    error: Error,
    checkout: &Checkout,
    seen: &mut Observation,
    waiter: &mut Waiter<'_>,
) -> Result<()> {
    let wanted = seen.state.current().cloned();
    waiter.unless_cancelled(seen.refresh(checkout)).await?;
    if seen.state.current() == wanted.as_ref() { Err(error) } else { Ok(()) }
}
