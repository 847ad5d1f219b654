//! Waiting for the lease and for this copy, never holding one while waiting for the other.

use std::time::Duration;

use base::lock::FileLock;
use base::{Code, Error, Result};
use datastore::decide::fence_floor;
use datastore::files::LOCK_POLL;
use datastore::lease::{self, Lease, RIVAL, Vacancy};
use datastore::{Event, Fence, marker};
use tokio::time::{Instant, sleep};

use super::catch_up::Observation;
use super::{Checkout, Options};

const LEASE_POLL_FIRST: Duration = Duration::from_millis(250);
const LEASE_POLL_MAX: Duration = Duration::from_secs(2);

/// A turn's allowance of waiting.
pub(super) struct Waiter<'a> {
    checkout: &'a Checkout,
    options: &'a Options,
    left: Duration,
}

impl<'a> Waiter<'a> {
    pub fn new(checkout: &'a Checkout, options: &'a Options) -> Self {
        Self { checkout, options, left: options.lease_wait }
    }

    /// Runs work that may be dropped at any moment.
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.options.cancel.cancelled() => {
                Err(Error::of(Code::TurnCancelled, "interrupted"))
            }
            result = work => result,
        }
    }

    /// Sleeps while `holder` is in the way. False if the allowance is spent.
    async fn pause(&mut self, holder: &str, pause: Duration) -> Result<bool> {
        if self.left.is_zero() {
            return Ok(false);
        }
        (self.checkout.events)(Event::Waiting(holder.into()));
        let began = Instant::now();
        self.unless_cancelled(async {
            sleep(pause.min(self.left)).await;
            Ok(())
        })
        .await?;
        self.left = self.left.saturating_sub(began.elapsed());
        Ok(true)
    }

    /// Sleeps one poll while another process has this copy.
    pub async fn pause_for_copy(&mut self) -> Result<()> {
        let holder = match self.checkout.copy.turn_in_progress() {
            Some(fence) => format!("the write that began at fence {fence}, or a command of its"),
            None => "another command".into(),
        };
        self.pause_while_used(&holder, LOCK_POLL).await
    }

    /// The same for a writer that is known only by its record and its lease.
    pub async fn pause_for_writer(&mut self) -> Result<()> {
        self.pause_while_used("the writer that took the last lease", LEASE_POLL_FIRST).await
    }

    async fn pause_while_used(&mut self, holder: &str, poll: Duration) -> Result<()> {
        if self.pause(holder, poll).await? {
            return Ok(());
        }
        Err(Error::of(
            Code::WriterBusy,
            format!("{} is in use by {holder}", self.checkout.copy.db().display()),
        )
        .with_hint("try again when it has ended"))
    }
}

/// The lease, and the lock on this copy.
pub(super) struct Hold {
    pub lease: Lease,
    pub lock: FileLock,
}

impl Hold {
    /// Also returns the datastore as it stood after the lease was taken.
    pub async fn take(waiter: &mut Waiter<'_>) -> Result<(Self, Observation)> {
        let checkout = waiter.checkout;
        let Checkout { datastore, copy, machine, .. } = checkout;
        let look = async {
            tokio::try_join!(biased; Observation::new(checkout), lease::vacancy(datastore, &**machine))
        };
        let (mut seen, vacancy) = waiter.unless_cancelled(look).await?;
        if seen.local.file.is_some() && !copy.shared_dir().exists() {
            // Leave nothing beside a file that turns out to be no database.
            copy.check_is_database().await?;
        }
        copy.prepare_dir()?;
        if seen.state.current().is_none() {
            seen.state.marker = Some(marker::set_up(datastore, seen.state.marker.take()).await?);
        }

        let mut vacancy = Some(vacancy);
        let mut poll = LEASE_POLL_FIRST;
        loop {
            let known = vacancy.take();
            let Some(lock) = copy.try_lock_turn()? else {
                let Err(in_use) = waiter.pause_for_copy().await else { continue };
                return Err(match lease::vacancy(datastore, &**machine).await {
                    Ok(Vacancy::Taken(holder)) if in_use.has_code(Code::WriterBusy) => {
                        lease::busy(&holder)
                    }
                    _ => in_use,
                });
            };
            let holder = match try_lease(waiter, &mut seen, known).await? {
                Ok(lease) => return Ok((Self { lease, lock }, seen)),
                Err(holder) => holder,
            };
            drop(lock);
            // Up to half is taken off, so that rivals fall out of step.
            let pause = poll - poll * u32::from(datastore.clock().random() as u8) / 512;
            if !waiter.pause(&holder, pause).await? {
                return Err(lease::busy(&holder));
            }
            poll = (poll * 2).min(LEASE_POLL_MAX);
        }
    }
}

/// The lease, or who has it.
async fn try_lease(
    waiter: &Waiter<'_>,
    seen: &mut Observation,
    vacancy: Option<Vacancy>,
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
    // A floor above the highest fence may be the trace of a lease taken since we looked.
    let vacancy = match vacancy {
        Some(Vacancy::Free(highest)) if highest < floor => None,
        other => other,
    };
    let vacancy = match vacancy {
        Some(vacancy) => vacancy,
        None => waiter.unless_cancelled(lease::vacancy(datastore, &**machine)).await?,
    };
    let fence = match vacancy {
        Vacancy::Free(highest) => Fence::after(highest.max(floor))?,
        Vacancy::Taken(holder) => return Ok(Err(holder)),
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
