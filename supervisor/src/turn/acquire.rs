//! Taking the lease and the lock on the copy, never holding one while waiting for the other.

use std::time::Duration;

use base::{Code, Error, Result};
use datastore::copy::TurnLock;
use datastore::decide::{check_is_expected, fence_floor};
use datastore::lease::{self, Availability, Lease, Listing, RIVAL};
use datastore::{Fence, marker};

use super::Checkout;
use super::observation::Observation;
use super::queue::Place;
use super::wait::Waiter;

const AFTER_RIVAL: Duration = Duration::from_millis(10);

/// Also returns the datastore as it stood after the lease was taken.
pub(super) async fn acquire(waiter: &mut Waiter<'_>) -> Result<(Lease, TurnLock, Observation)> {
    let checkout = waiter.checkout;
    let Checkout { datastore, copy, machine, .. } = checkout;
    let look = async {
        tokio::try_join!(biased; Observation::new(checkout), lease::look(datastore, &**machine))
    };
    let (mut seen, first) = waiter.unless_cancelled(look).await?;
    check_is_expected(&seen.state, &seen.local, waiter.options.new_datastore)?;
    if seen.local.file.is_some() && !copy.shared_dir().exists() {
        // Leave nothing beside a file that turns out to be no database.
        copy.check_is_database().await?;
    }
    copy.prepare_dir()?;
    let memo = copy.shared_dir().join("create-only.json");
    waiter.unless_cancelled(marker::require_create_only(datastore, Some(&memo))).await?;
    if seen.state.current().is_none() {
        seen.state.marker = Some(marker::set_up(datastore, seen.state.marker.take()).await?);
    }

    let mut place = Place::new(checkout, &seen.state);
    match take_in_order(waiter, &mut place, &mut seen, first).await {
        Ok((lease, lock)) => {
            place.leave();
            Ok((lease, lock, seen))
        }
        Err(error) => Err(place.give_up(error).await),
    }
}

async fn take_in_order(
    waiter: &mut Waiter<'_>,
    place: &mut Place<'_>,
    seen: &mut Observation,
    first: (Listing, Availability),
) -> Result<(Lease, TurnLock)> {
    let mut known = Some(first);
    loop {
        let mut free = Some(Availability::Free(place.wait(waiter, known.take()).await?));
        let lock = loop {
            match TurnLock::try_take(waiter.checkout.copy.shared_dir())? {
                Some(lock) => break lock,
                None => waiter.pause_for_copy().await?,
            }
            free = None;
        };
        let holder = match try_lease(waiter, seen, free).await? {
            Ok(lease) => return Ok((lease, lock)),
            Err(holder) => holder,
        };
        drop(lock);
        if !waiter.pause(&holder, AFTER_RIVAL).await? {
            return Err(lease::busy(&holder));
        }
    }
}

/// Gives the lease, or who has it. `availability` is what an earlier look found.
async fn try_lease(
    waiter: &Waiter<'_>,
    seen: &mut Observation,
    availability: Option<Availability>,
) -> Result<Result<Lease, String>> {
    let Checkout { datastore, copy, machine, .. } = waiter.checkout;
    seen.local = copy.state();
    let writer_fence = match seen.local.file {
        Some(_) => {
            copy.with_contents(waiter.checkout.contents_of, |it, db| it.writer_fence(db)).await?
        }
        None => None,
    };
    let floor = fence_floor(&seen.state, &seen.local, writer_fence);
    // If the copy knows a higher fence than that look found, a lease has been taken since.
    let availability = match availability {
        Some(Availability::Free(highest)) if highest < floor => None,
        other => other,
    };
    let availability = match availability {
        Some(availability) => availability,
        None => waiter.unless_cancelled(lease::availability(datastore, &**machine)).await?,
    };
    let fence = match availability {
        Availability::Free(highest) => Fence::after(highest.max(floor))?,
        Availability::Taken(holder) => return Ok(Err(holder)),
    };
    let Some(lease) = Lease::take(datastore, &**machine, fence, waiter.options.lease_ttl).await?
    else {
        return Ok(Err(RIVAL.into()));
    };
    datastore.clock().reach("turn: fence created").await;
    // Only what is read after our fence exists is sure to hold every acknowledged head.
    match tokio::try_join!(biased; lease.check(), seen.refresh(waiter.checkout)) {
        Ok(_) => Ok(Ok(lease)),
        Err(error) if error.has_code(Code::WriterFenced) => Ok(Err(RIVAL.into())),
        Err(error) => Err(give_back(&lease, error).await),
    }
}

/// Releases the lease of a turn that `error` has ended before it began.
pub(super) async fn give_back(lease: &Lease, error: Error) -> Error {
    // A lease that stays expires by itself.
    let _ = lease.release(Some(&error)).await;
    error
}
