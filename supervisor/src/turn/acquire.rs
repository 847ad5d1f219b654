//! Taking the lease and the lock on the copy, never holding one while waiting for the other.

use std::time::Duration;

use base::{Code, Result};
use datastore::copy::TurnLock;
use datastore::decide::{LineageChoice, check_is_expected, choose_lineage};
use datastore::lease::{self, Attempt, Availability, Lease, Listing, RIVAL, Release};
use datastore::{Fence, encryption, marker};
use engine::state_dir::StateDir;
use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use super::Checkout;
use super::next_fence::{Outcome, try_next_fence};
use super::observation::Observation;
use super::queue::Place;
use super::wait::Waiter;

const AFTER_RIVAL: Duration = Duration::from_millis(10);
/// For a copy that is up to two turns behind. They go out before connections could be opened for them.
const SECOND_LOOK_REQUESTS: usize = 10;

pub(super) struct Acquired {
    pub lease: Lease,
    pub lock: TurnLock,
    /// It holds every head that has been acknowledged.
    pub seen: Observation,
    /// Nobody has had the lease since this copy, or is known to want it.
    pub is_undisturbed: bool,
}

pub(super) async fn acquire(waiter: &mut Waiter<'_>) -> Result<Acquired> {
    let checkout = waiter.checkout;
    let Checkout { datastore, copy, machine, sidecars, .. } = checkout;
    if !sidecars.borrow_connections().await {
        datastore.open_ahead(SECOND_LOOK_REQUESTS);
    }
    let (seen, first) = match Box::pin(try_next_fence(waiter)).await? {
        Outcome::Taken(lease, lock, seen) => {
            return Ok(Acquired { lease, lock, seen, is_undisturbed: true });
        }
        Outcome::Looked(seen, listing) => {
            let judge = lease::judge(datastore, &**machine, &listing);
            let availability = waiter.unless_cancelled(judge).await?;
            (seen, (listing, availability))
        }
        Outcome::Nothing => {
            let looked = CancellationToken::new();
            let seen = Observation::beside(checkout, &looked);
            let lease = lease::look(datastore, &**machine).inspect(|_| looked.cancel());
            waiter.unless_cancelled(async { tokio::try_join!(biased; seen, lease) }).await?
        }
    };
    let mut seen = seen.with_lease(&first.0);
    check_is_expected(&seen.state, &seen.local, waiter.options.new_datastore)?;
    if seen.local.file.is_some() && !copy.shared_dir().exists() {
        // Leave nothing beside a file that turns out to be no database.
        copy.check_is_database().await?;
    }
    copy.prepare_dir()?;
    let memo = copy.shared_dir().join(marker::CREATE_ONLY_MEMO);
    waiter.unless_cancelled(marker::require_create_only(datastore, Some(&memo))).await?;
    encryption::set_up(datastore, &mut seen.state).await?;

    if seen.is_of_another_writer() {
        // The sidecar, whose connections we may be using, ends before the seeding.
        datastore.open_for_restore();
        StateDir::beside(copy.db()).read_table_ahead();
    }

    let mut place = Place::new(checkout, &seen.state);
    match take_in_order(waiter, &mut place, &mut seen, first).await {
        Ok((lease, lock)) => {
            place.leave();
            Ok(Acquired { lease, lock, seen, is_undisturbed: false })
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
        let mut free = Some(place.wait(waiter, known.take()).await?);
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

/// Gives the lease, or who has it. `free` is an earlier listing, at which the lease was free.
async fn try_lease(
    waiter: &Waiter<'_>,
    seen: &mut Observation,
    free: Option<Listing>,
) -> Result<Result<Lease, String>> {
    let checkout @ Checkout { datastore, machine, sidecars, .. } = waiter.checkout;
    seen.reread_copy(checkout);
    let (floor, ttl) = (seen.fence_floor(checkout).await?, waiter.options.lease_ttl);
    // If the copy knows a higher fence than that look found, a lease has been taken since.
    let free = match free.filter(|listing| listing.highest() >= floor) {
        Some(listing) => listing,
        None => match waiter.unless_cancelled(lease::look(datastore, &**machine)).await? {
            (listing, Availability::Free(_)) => listing,
            (_, Availability::Taken(holder)) => return Ok(Err(holder)),
        },
    };
    let fence = Fence::after(free.highest().max(floor))?;
    sidecars.stand_by(match choose_lineage(&seen.state, &seen.local, fence, false) {
        LineageChoice::Continue(lineage) => lineage,
        _ => fence,
    });
    if let Some(released) = free.ended().filter(|&it| datastore.is_remote() && Some(it) >= floor) {
        let take = Lease::take_after(datastore, &**machine, Release::Seen(released), ttl);
        let (attempt, looked) = tokio::join!(biased; take, seen.refresh_after(checkout, released));
        datastore.clock().reach("turn: fence created beside the second look").await;
        return match (attempt?, looked) {
            (Attempt::Won(lease), Ok(())) => Ok(Ok(lease)),
            (Attempt::Won(lease), Err(error)) => Err(lease.give_back(error).await),
            (Attempt::Misplaced(lease), _) => lease.release(None).await.map(|()| Err(RIVAL.into())),
            (Attempt::Lost(_), _) => Ok(Err(RIVAL.into())),
        };
    }
    let Some(lease) = Lease::take(datastore, &**machine, fence, ttl).await? else {
        return Ok(Err(RIVAL.into()));
    };
    datastore.clock().reach("turn: fence created").await;
    // With no holder's release to go by, only what is read after our fence exists is sure to hold every
    // acknowledged head.
    match tokio::try_join!(biased; lease.check(), seen.refresh(checkout)) {
        Ok(_) => Ok(Ok(lease)),
        Err(error) if error.has_code(Code::WriterFenced) => Ok(Err(RIVAL.into())),
        Err(error) => Err(lease.give_back(error).await),
    }
}
