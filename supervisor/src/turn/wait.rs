//! Waiting for others within `--lease-wait`, and giving up when the turn is cancelled.

use std::time::Duration;

use base::{Code, Error, Result};
use datastore::Event;
use datastore::files::LOCK_POLL;
use tokio::time::{Instant, sleep};

use super::{Checkout, Options};

const WRITER_POLL: Duration = Duration::from_millis(250);

/// All waits of one turn come out of one allowance.
pub(super) struct Waiter<'a> {
    pub checkout: &'a Checkout,
    pub options: &'a Options,
    left: Duration,
}

impl<'a> Waiter<'a> {
    pub fn new(checkout: &'a Checkout, options: &'a Options) -> Self {
        Self { checkout, options, left: options.lease_wait }
    }

    pub fn left(&self) -> Duration {
        self.left
    }

    pub fn spend(&mut self, waited: Duration) {
        self.left = self.left.saturating_sub(waited);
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
    pub async fn pause(&mut self, holder: &str, pause: Duration) -> Result<bool> {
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
        self.spend(began.elapsed());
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

    /// The same for swamp, which takes no lock on the copy.
    pub async fn pause_for_writer(&mut self) -> Result<()> {
        self.pause_while_used("the writer that took the last lease", WRITER_POLL).await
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
