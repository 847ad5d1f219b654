//! Waiting for a turn however long, with the copy kept current.

use std::time::Duration;

use base::Result;
use datastore::lease::{self, Availability};

use super::{Checkout, Options, read};

/// How long a standby stays in the queue before it brings its copy up to date again.
const QUEUE_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Standby {
    /// Who had the lease at the last look.
    holder: Option<String>,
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
        read(checkout, options).await?;
        // Behind short turns the lease is hardly ever seen free, and only the queue leads to it.
        let has_moved = self.holder.replace(holder.clone()).is_some_and(|last| last != holder);
        Ok(has_moved.then_some(QUEUE_TIME))
    }
}
