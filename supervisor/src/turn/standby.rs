//! Waiting for a turn however long, with the copy kept current.

use std::time::Duration;

use base::{Code, Kind, Result};
use datastore::Event;
use datastore::lease::{LeaseStatus, Watch};
use tokio::time::Instant;

use super::{CaughtUp, Checkout, Options, Ready, read};

/// How long a standby stays in the queue before it brings its copy up to date again.
const QUEUE_TIME: Duration = Duration::from_secs(5);
/// A holder's heartbeat does not tell when it has published, and a read costs several requests.
const READ_INTERVAL: Duration = Duration::from_secs(10);

pub struct Standby {
    watch: Watch,
    read_at: Option<Instant>,
    caught_up: CaughtUp,
    is_failing: bool,
}

impl Standby {
    pub fn new(checkout: &Checkout) -> Self {
        let watch = Watch::new(checkout.datastore.clone());
        Self { watch, read_at: None, caught_up: CaughtUp::default(), is_failing: false }
    }

    /// Gives how long a turn that begins now should wait, or `None` if it is not worth beginning.
    /// Credentials that expire, or a full disk, do not end a standby that has been working.
    pub async fn look(
        &mut self,
        checkout: &Checkout,
        options: &Options,
    ) -> Result<Option<Duration>> {
        let looked = self.look_once(checkout, options).await;
        let was_failing = std::mem::replace(&mut self.is_failing, looked.is_err());
        match looked {
            Err(error) if error.has_code(Code::TurnCancelled) => Err(error),
            Err(error)
                if error.kind == Kind::Unavailable
                    || (error.kind == Kind::Failed && self.read_at.is_some()) =>
            {
                if !was_failing {
                    (checkout.events)(Event::Warning(format!("the standby keeps trying: {error}")));
                }
                Ok(None)
            }
            looked => looked,
        }
    }

    async fn look_once(
        &mut self,
        checkout: &Checkout,
        options: &Options,
    ) -> Result<Option<Duration>> {
        let before = self.watch.lease().map(|lease| lease.fence);
        self.watch.look().await?;
        let (machine, now) = (&*checkout.machine, checkout.datastore.clock().now());
        let held = self.watch.lease().filter(|it| it.status(machine, now) == LeaseStatus::Held);
        let Some(fence) = held.map(|lease| lease.fence) else { return Ok(Some(QUEUE_TIME)) };
        let interval = READ_INTERVAL.min(options.lease_ttl / 3);
        if self.read_at.is_none_or(|at| at.elapsed() >= interval) {
            let CaughtUp { restored, dropped } = read(checkout, options).await?.caught_up;
            self.caught_up.restored |= restored;
            self.caught_up.dropped |= dropped;
            self.read_at = Some(Instant::now());
        }
        // Behind short turns the lease is hardly ever seen free, and only the queue leads to it.
        Ok(before.is_some_and(|before| before != fence).then_some(QUEUE_TIME))
    }

    /// The caller must hear of the restores during its wait as of one at the start of its turn.
    pub fn add_to(&self, ready: &mut Ready) {
        ready.restored |= self.caught_up.restored;
        ready.dropped |= self.caught_up.dropped;
    }
}
