//! A read turn: no lease, no sidecar, and no write to the bucket.

use base::{Code, Result};
use datastore::copy::TurnLock;
use datastore::decide::check_is_expected;
use datastore::lease::{self, LeaseStatus};
use datastore::record::Head;
use datastore::{Event, changes};

use super::catch_up::{CaughtUp, catch_up, unless_head_moved};
use super::observation::Observation;
use super::wait::Waiter;
use super::{Checkout, Options};

/// A copy that holds every commit acknowledged before the read began.
#[derive(Clone, Debug)]
pub struct ReadTurn {
    /// `None` if nothing is published. The database may then be missing.
    pub head: Option<Head>,
    pub caught_up: CaughtUp,
}

/// Brings the copy up to date. A current copy takes no lock, so it never waits for a writer.
pub async fn read(checkout: &Checkout, options: &Options) -> Result<ReadTurn> {
    bring_up_to_date(checkout, options).await.map_err(|mut error| {
        error.message += "; nothing was read";
        match error.has_code(Code::StorageUnreachable) {
            true => error.reported_as(Code::CatchUpUnreachable),
            false => error,
        }
    })
}

async fn bring_up_to_date(checkout: &Checkout, options: &Options) -> Result<ReadTurn> {
    let Checkout { copy, events, .. } = checkout;
    let mut waiter = Waiter::new(checkout, options);
    checkout.sidecars.borrow_connections().await;
    let mut seen = waiter.unless_cancelled(Observation::new(checkout)).await?;
    check_is_expected(&seen.state, &seen.local, false)?;
    loop {
        let caught_up = make_current(checkout, &mut seen, &mut waiter).await?;
        let (head, root) = (seen.state.current().cloned(), checkout.datastore.root());
        if head.is_none() && seen.local.file.is_some() {
            copy.check_is_database().await?;
            events(Event::Warning(format!(
                "nothing is published in {root}; the copy is read as it is"
            )));
        } else if head.is_none() {
            events(Event::Warning(format!("nothing is published in {root}, and there is no copy")));
        } else if !caught_up.restored && options.local_changes.is_none() {
            let check = changes::check_for_reader(seen.context(checkout), &seen.local);
            match waiter.unless_cancelled(check).await {
                Ok(true) => {}
                Ok(false) => {
                    waiter.pause_for_copy().await?;
                    if seen.is_outdated(checkout) {
                        waiter.unless_cancelled(seen.refresh(checkout)).await?;
                    }
                    continue;
                }
                // The check reads the head's files, which go once another writer has published.
                Err(error) if error.has_code(Code::RestoreFailed) => {
                    unless_head_moved(error, checkout, &mut seen, &mut waiter).await?;
                    continue;
                }
                Err(error) => return Err(error),
            }
        }
        return Ok(ReadTurn { head, caught_up });
    }
}

async fn make_current(
    checkout: &Checkout,
    seen: &mut Observation,
    waiter: &mut Waiter<'_>,
) -> Result<CaughtUp> {
    let copy = &checkout.copy;
    while seen.freshness(checkout).await?.needs_restore() {
        if seen.local.file.is_some() {
            copy.check_is_database().await?;
        }
        copy.prepare_dir()?;
        // Whoever has the copy is bringing it up to date, and may then hold it for days.
        match TurnLock::try_take(copy.shared_dir())? {
            None => waiter.pause_for_copy().await?,
            Some(lock) if !swamp_writes_here(checkout).await? => {
                return catch_up(checkout, &lock, seen, waiter, false).await;
            }
            // swamp is writing to the copy, which already has the head's last commit.
            Some(_) if seen.holds_mark(checkout).await? == Some(true) => break,
            Some(lock) => {
                drop(lock);
                waiter.pause_for_writer().await?;
            }
        }
        if seen.is_outdated(checkout) {
            waiter.unless_cancelled(seen.refresh(checkout)).await?;
        }
    }
    Ok(CaughtUp::default())
}

/// swamp takes no lock on the copy, and is known by its writer record and its lease.
async fn swamp_writes_here(Checkout { datastore, machine, .. }: &Checkout) -> Result<bool> {
    if !machine.has_writer_record() {
        return Ok(false);
    }
    Ok(lease::read(datastore).await?.is_some_and(|lease| {
        let held = lease.status(&**machine, datastore.clock().now()) == LeaseStatus::Held;
        let holder = lease.record.as_ref().map(|record| &record.holder);
        machine.another_writes_here(lease.fence, holder, held)
    }))
}
