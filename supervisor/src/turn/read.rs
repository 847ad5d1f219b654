//! A read turn: no lease, no sidecar, and no write to the bucket.

use base::{Code, Error, Result};
use datastore::Event;
use datastore::lease::{self, Tenancy};
use datastore::record::Head;

use super::catch_up::{Observation, catch_up};
use super::wait::Waiter;
use super::{Checkout, Options};

/// A copy that holds every commit acknowledged before the read began.
#[derive(Clone, Debug)]
pub struct ReadTurn {
    /// `None` if nothing is published. The database may then be missing.
    pub head: Option<Head>,
    pub restored: bool,
}

/// Brings the copy up to date. A current copy takes no lock, so it never waits for a writer.
pub async fn read(checkout: &Checkout, options: &Options) -> Result<ReadTurn> {
    bring_up_to_date(checkout, options).await.map_err(|error| {
        let error = Error { message: format!("{error}; nothing was read"), ..error };
        match error.has_code(Code::StorageUnreachable) {
            true => error.with_code(Code::CatchUpUnreachable),
            false => error,
        }
    })
}

async fn bring_up_to_date(checkout: &Checkout, options: &Options) -> Result<ReadTurn> {
    let Checkout { copy, events, .. } = checkout;
    let mut waiter = Waiter::new(checkout, options);
    let mut seen = waiter.unless_cancelled(Observation::new(checkout)).await?;
    let mut restored = false;
    while seen.freshness(checkout).await?.needs_restore() {
        if seen.local.file.is_some() {
            copy.check_is_database().await?;
        }
        copy.prepare_dir()?;
        // Whoever has the copy is bringing it up to date, and may then hold it for days.
        match copy.try_lock_turn()? {
            None => waiter.pause_for_copy().await?,
            Some(lock) if !swamp_writes_here(checkout).await? => {
                restored = catch_up(checkout, &lock, &mut seen, &mut waiter).await?;
                break;
            }
            // A restore would pull the copy from under swamp, and the mark proves that none is needed.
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
    let head = seen.state.current().cloned();
    if head.is_none() && seen.local.file.is_some() {
        copy.check_is_database().await?;
        events(Event::Warning(format!(
            "nothing is published in {}; the copy is read as it is",
            checkout.datastore.root()
        )));
    }
    Ok(ReadTurn { head, restored })
}

/// Whether a writer that does not take the turn's lock has this checkout.
async fn swamp_writes_here(Checkout { datastore, machine, .. }: &Checkout) -> Result<bool> {
    if !machine.has_writer_record() {
        return Ok(false);
    }
    Ok(lease::read(datastore).await?.is_some_and(|lease| {
        let held = lease.tenancy(&**machine, datastore.clock().now()) == Tenancy::Held;
        let holder = lease.record.as_ref().map(|record| &record.holder);
        machine.another_writes_here(lease.fence, holder, held)
    }))
}
