//! The writers that wait for the lease, in the order they came.
//!
//! Each has a ticket, which is a key beside the lease's own, so one listing shows both. swamp
//! ignores these keys. They are advice: a ticket gives no right, and anybody may delete one.

use std::fmt::{self, Display};
use std::time::Duration;

use base::Result;
use jiff::Timestamp;

use crate::holder::Holder;
use crate::{Datastore, Fence};

const NAME: &str = "queue.";
/// Numbers rise with the fence, so a ticket that is put back stays ahead of later ones.
const NUMBERS_FOR_A_FENCE: u64 = 1000;
/// How far two machines' clocks may differ before one ignores the other's ticket early.
const CLOCKS_DIFFER: Duration = Duration::from_secs(10);

/// All of it is in the key's name. Tickets sort in the order in which they are served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// Above all that its writer saw, so the order needs no clock.
    number: u64,
    /// When its writer gives up, in milliseconds since 1970.
    until: u64,
    id: u32,
}

impl Ticket {
    fn parse(name: &str) -> Option<Self> {
        let mut fields = name.strip_prefix(NAME)?.split('.');
        let (number, until) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let ticket = Self { number, until, id: u32::from_str_radix(fields.next()?, 16).ok()? };
        // Under any other spelling, it could not be deleted.
        (ticket.to_string() == name).then_some(ticket)
    }

    fn key(&self, datastore: &Datastore) -> String {
        format!("{}{self}", datastore.leases())
    }

    /// Whether its writer came while this fence, or a later one, was the highest.
    pub fn came_under(&self, fence: Fence) -> bool {
        self.number >= fence.get() * NUMBERS_FOR_A_FENCE
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.until < milliseconds(now, Duration::ZERO).saturating_sub(millis(CLOCKS_DIFFER))
    }

    /// Stores it, or puts it back. The content only tells an operator who is waiting.
    pub async fn store(self, datastore: &Datastore, holder: &Holder) -> Result<()> {
        datastore.overwrite(&self.key(datastore), holder).await
    }
}

impl Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{NAME}{:06}.{}.{:08x}", self.number, self.until, self.id)
    }
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

fn milliseconds(time: Timestamp, later: Duration) -> u64 {
    u64::try_from(time.as_millisecond()).unwrap_or(0).saturating_add(millis(later))
}

/// The tickets in one listing, first to be served first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Queue(Vec<Ticket>);

impl Queue {
    /// From the names under `_control/writer/`.
    pub fn parse(names: &[String]) -> Self {
        let mut tickets: Vec<_> = names.iter().filter_map(|name| Ticket::parse(name)).collect();
        tickets.sort();
        Self(tickets)
    }

    pub fn tickets(&self) -> &[Ticket] {
        &self.0
    }

    /// A ticket behind all of these, for a writer that will wait for `wait` at most.
    pub fn next(&self, datastore: &Datastore, fence: Option<Fence>, wait: Duration) -> Ticket {
        let after_last = self.0.last().map_or(1, |last| last.number.saturating_add(1));
        Ticket {
            number: after_last.max(fence.map_or(0, Fence::get) * NUMBERS_FOR_A_FENCE),
            until: milliseconds(datastore.clock().now(), wait),
            id: datastore.clock().random() as u32,
        }
    }
}

pub async fn remove(datastore: &Datastore, tickets: &[Ticket]) -> Result<()> {
    datastore.delete(&tickets.iter().map(|it| it.key(datastore)).collect::<Vec<_>>()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tickets_sort_by_number_and_other_names_are_none() {
        let names = [
            "queue.1000000.5.00000001",
            "queue.000002.70000.0000000a",
            "queue.000002.60000.000000ff",
            "queue.2.60000.000000ff",
            "queue.000002.60000.000000ff.tmp",
            "fence-000000000002",
        ];
        let queue = Queue::parse(&names.map(String::from));
        let sorted: Vec<_> = queue.tickets().iter().map(Ticket::to_string).collect();
        assert_eq!(sorted, [names[2], names[1], names[0]]);

        let at = |second| Timestamp::from_second(second).unwrap();
        let first = queue.tickets()[0];
        assert_eq!([70, 71].map(|second| first.has_expired(at(second))), [false, true]);
    }
}
