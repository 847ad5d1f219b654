//! Waiting for a turn however long, with the copy kept current.

use std::time::Duration;

use base::Result;
use datastore::lease::{self, Availability};

use super::{CaughtUp, Checkout, Options, Ready, read};

/// How long a standby stays in the queue before it brings its copy up to date again.
const QUEUE_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Standby {
    /// Who had the lease at the last look.
    holder: Option<String>,
    caught_up: CaughtUp,
}

impl Standby {
    /// Gives how long a turn that begins now should wait, or `None` if it is not worth beginning.
    pub async fn look(
        &mut self,
        checkout: &Checkout,
        options: &Options,
    ) -> Result<Option<Duration>> {
        let holder = match lease::availability(&checkout.datastore, &*checkout.machine).await? {
            Availability::Free(_) => return Ok(Some(QUEUE_TIME)),
            Availability::Taken(holder) => holder,
        };
        let CaughtUp { restored, dropped } = read(checkout, options).await?.caught_up;
        self.caught_up.restored |= restored;
        self.caught_up.dropped |= dropped;
        // Behind short turns the lease is hardly ever seen free, and only the queue leads to it.
        let has_moved = self.holder.replace(holder.clone()).is_some_and(|last| last != holder);
        Ok(has_moved.then_some(QUEUE_TIME))
    }

    /// The caller must hear of the restores during its wait as of one at the start of its turn.
    pub fn add_to(&self, ready: &mut Ready) {
        ready.restored |= self.caught_up.restored;
        ready.dropped |= self.caught_up.dropped;
    }
}
