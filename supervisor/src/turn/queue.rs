//! Waiting for the lease behind the writers that came earlier.
//!
//! A writer that finds the lease free and nobody waiting sends nothing from here. Any other stores
//! a ticket and polls, as [`Line`] tells it.

use std::collections::BTreeSet;
use std::time::Duration;

use base::{Error, Result};
use datastore::DatastoreState;
use datastore::lease::{self, Availability, Listing};
use datastore::queue::{self, Ticket};
use tokio::time::{Instant, timeout};

use super::Checkout;
use super::line::{Line, Look, Step};
use super::wait::Waiter;

/// How often the lease's record is read, to learn whether its holder has died or fallen silent.
const JUDGE_INTERVAL: Duration = Duration::from_secs(1);
/// The same for those behind the first in line, who need to know only if that one has died too.
const JUDGE_INTERVAL_BEHIND: Duration = Duration::from_secs(5);
const LEAVE_WAIT: Duration = Duration::from_secs(1);
const EARLIER_WRITER: &str = "a writer that came earlier";

/// One writer's place in the queue.
pub(super) struct Place<'a> {
    checkout: &'a Checkout,
    line: Line,
    ticket: Option<Ticket>,
    /// Tickets whose writers are taken for gone. They are passed even if they cannot be deleted.
    abandoned: BTreeSet<Ticket>,
    /// Who had the lease when its record was last read.
    holder: Option<(String, Instant)>,
}

impl<'a> Place<'a> {
    pub fn new(checkout: &'a Checkout, state: &DatastoreState) -> Self {
        // swamp writes nothing but commit logs.
        let is_log = state.current().is_some_and(|head| head.mark.cursor > 0);
        let line = Line::new(is_log);
        Self { checkout, line, ticket: None, abandoned: BTreeSet::new(), holder: None }
    }

    /// Returns the lease's listing once the lease is free and it is our turn. `known` is what a look
    /// has just found. When the time is up, a free lease is tried whoever waits.
    pub async fn wait(
        &mut self,
        waiter: &mut Waiter<'_>,
        mut known: Option<(Listing, Availability)>,
    ) -> Result<Listing> {
        let Checkout { datastore, machine, .. } = self.checkout;
        loop {
            let (began, is_last) = (Instant::now(), waiter.left().is_zero());
            let (listing, availability) = match known.take() {
                Some(known) => known,
                None => waiter.unless_cancelled(self.look(is_last)).await?,
            };
            let (tickets, now) = (listing.queue.tickets(), datastore.clock().now());
            self.abandoned.retain(|it| tickets.contains(it));
            let others = tickets.iter().filter(|&&it| Some(it) != self.ticket);
            self.abandoned.extend(others.filter(|it| it.has_expired(now)));
            let ahead = tickets.iter().filter(|&it| self.ticket.is_none_or(|ours| *it < ours));
            let ahead: Vec<_> = ahead.filter(|it| !self.abandoned.contains(it)).copied().collect();

            let (is_free, holder) = match &availability {
                Availability::Free(_) => (true, EARLIER_WRITER),
                Availability::Taken(holder) => (false, holder.as_str()),
            };
            let look = Look { fence: listing.highest(), is_free, ahead: ahead.len(), clock: now };
            let pause = match self.line.step(look, Instant::now()) {
                _ if is_last && !is_free => return Err(lease::busy(holder)),
                Step::PassOver(count) if !is_last => {
                    let gone = &ahead[..count];
                    self.abandoned.extend(gone);
                    // A writer that is alive after all puts its ticket back, in the same place.
                    waiter.unless_cancelled(advice(queue::remove(datastore, gone))).await?;
                    Duration::ZERO
                }
                Step::Wait(pause) if !is_last => pause,
                _ => return Ok(listing),
            };
            let next = || listing.queue.next(datastore, listing.highest(), waiter.left());
            let ticket = *self.ticket.get_or_insert_with(next);
            if !tickets.contains(&ticket) {
                waiter.unless_cancelled(advice(ticket.store(datastore, &machine.me()))).await?;
            }
            waiter.spend(began.elapsed());
            waiter.pause(holder, pause).await?;
        }
    }

    /// Most looks are one listing. The last names the present holder.
    async fn look(&mut self, is_last: bool) -> Result<(Listing, Availability)> {
        let Checkout { datastore, machine, .. } = self.checkout;
        let listing = lease::list(datastore).await?;
        if listing.is_unreleased() {
            let first = listing.queue.tickets().iter().find(|it| !self.abandoned.contains(it));
            let is_first =
                first.zip(self.ticket.as_ref()).is_none_or(|(first, ours)| ours <= first);
            let interval = if is_first { JUDGE_INTERVAL } else { JUDGE_INTERVAL_BEHIND };
            self.holder.take_if(|(_, at)| is_last || at.elapsed() >= interval);
            if let Some((holder, _)) = &self.holder {
                return Ok((listing, Availability::Taken(holder.clone())));
            }
        }
        let availability = lease::judge(datastore, &**machine, &listing).await?;
        if let Availability::Taken(holder) = &availability {
            self.holder = Some((holder.clone(), Instant::now()));
        }
        Ok((listing, availability))
    }

    /// Deletes our ticket and the abandoned ones, while the turn goes on.
    pub fn leave(self) {
        if self.ticket.is_some() || !self.abandoned.is_empty() {
            tokio::spawn(self.remove());
        }
    }

    /// The same for a writer that has failed, and is about to exit.
    pub async fn give_up(self, error: Error) -> Error {
        let _ = timeout(LEAVE_WAIT, self.remove()).await;
        error
    }

    fn remove(self) -> impl Future<Output = Result<()>> + use<> {
        let datastore = self.checkout.datastore.clone();
        let tickets: Vec<_> = self.ticket.into_iter().chain(self.abandoned).collect();
        async move { advice(queue::remove(&datastore, &tickets)).await }
    }
}

/// The queue is advice, so a request for it fails no turn.
async fn advice(request: impl Future<Output = Result<()>>) -> Result<()> {
    if let Err(error) = request.await {
        tracing::debug!(%error, "the queue was not updated");
    }
    Ok(())
}
