//! Verifying the replica, and what follows when it is broken.
//!
//! A broken replica gets a new base from the live database at once, which makes its newest state
//! restorable again. The published head may lie below that base, so the verdict still says
//! "broken", and that has the next writer start a new lineage.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use base::clock::SharedClock;
use base::{Error, Result, Txid};
use datastore::Fence;
use datastore::copy::{SnapshotTxid, Verdict};
use engine::replicator::{Lineage, Replicator, Standing};
use engine::restore::{self, Check};
use replica::Replica;
use tokio::time::Instant;
use tracing::{error, info, warn};

use super::schedule::{Checked, Seen, is_due};
use crate::sidecars::Site;

/// swamp's limit.
const ERROR_CHARS_MAX: usize = 400;

#[derive(Clone)]
pub struct Checks {
    pub site: Site,
    pub lineage: Fence,
    pub standing: Arc<dyn Lineage>,
    pub replica: Replica,
    pub replicator: Replicator,
    pub clock: SharedClock,
    pub interval: Duration,
    /// The last check that reached no verdict.
    pub attempt: Option<(Txid, Instant)>,
}

impl Checks {
    fn head(&self) -> Option<Txid> {
        let position = self.site.copy.position()?;
        (position.lineage_fence == self.lineage).then_some(position.txid)
    }

    /// A sync that was asked for assumes its caller's lease, so whoever has none asks this first.
    pub async fn is_superseded(&self) -> bool {
        self.standing.standing().await == Ok(Standing::Superseded)
    }

    /// Breaks if the lineage turns out to be superseded.
    pub async fn run_if_due(&mut self, idle: bool) -> ControlFlow<()> {
        let Some(head) = self.head().filter(|&head| self.is_due(head, idle)) else {
            return ControlFlow::Continue(());
        };
        // It also holds the next check back if the verdict cannot be written.
        self.attempt = Some((head, Instant::now()));
        if self.is_superseded().await {
            return ControlFlow::Break(());
        }
        match self.find_damage(head).await {
            // The next lineage's writer has collected this one in the meantime.
            Ok(Some(_)) if self.is_superseded().await => return ControlFlow::Break(()),
            Ok(damage) => self.conclude(head, damage).await,
            Err(error) => warn!(%error, "the replica could not be checked"),
        }
        ControlFlow::Continue(())
    }

    fn is_due(&self, head: Txid, idle: bool) -> bool {
        let snapshot = self.replicator.state().snapshot;
        let last = self.site.copy.verdict().filter(|last| last.lineage_fence == self.lineage);
        let verdict = last.map(|last| Checked {
            txid: last.txid,
            snapshot: last.snapshot_txid.map(|snapshot| snapshot.0),
            age: self.clock.now().duration_since(last.checked_at).unsigned_abs(),
        });
        let attempt = self.attempt.map(|(txid, at)| (txid, at.elapsed()));
        is_due(&Seen { head, verdict, snapshot, attempt, idle }, self.interval)
    }

    async fn conclude(&mut self, head: Txid, damage: Option<Error>) {
        // A base above the head has yet to be checked with a head that rests on it.
        let snapshot = self.replicator.state().snapshot.filter(|&base| base <= head);
        if self.record(head, snapshot, damage.as_ref()) {
            self.attempt = None;
        }
        let Some(damage) = damage else { return info!(txid = %head, "replica verified") };
        error!(error = %damage, "the replica is broken; the next write starts a new lineage");
        match self.replicator.repair().await {
            Ok(txid) => info!(%txid, "replica repaired from the live database"),
            Err(error) => warn!(%error, "the replica could not be repaired"),
        }
    }

    async fn find_damage(&self, head: Txid) -> Result<Option<Error>> {
        let check = Check {
            live: Some(self.site.copy.db().into()),
            replicator: Some(self.replicator.clone()),
            ..Check::new(self.site.scratch_dir())
        };
        match restore::verify(&self.replica, check, &self.clock).await {
            restore::Verdict::Unchecked(error) => Err(error),
            restore::Verdict::Broken(error) | restore::Verdict::Differs(error) => Ok(Some(error)),
            restore::Verdict::Sound(report) if report.txid == head => Ok(None),
            // Readers restore the head, not the newest state. A head that has moved may have expired.
            restore::Verdict::Sound(_) | restore::Verdict::Flawed(..) => {
                let plan = self.replica.list().await?.plan(head);
                Ok(plan.err().filter(|_| self.head() == Some(head)))
            }
        }
    }

    /// For a replica that somebody else writes to, where only a new lineage lets this copy go on.
    pub fn condemn(&self, reason: &Error) {
        self.record(self.head().unwrap_or(Txid::FIRST), None, Some(reason));
    }

    fn record(&self, txid: Txid, snapshot: Option<Txid>, damage: Option<&Error>) -> bool {
        let verdict = Verdict {
            lineage_fence: self.lineage,
            txid,
            checked_at: self.clock.now(),
            ok: damage.is_none(),
            snapshot_txid: snapshot.map(SnapshotTxid),
            error: damage.map(|error| error.message.chars().take(ERROR_CHARS_MAX).collect()),
        };
        let written = self.site.copy.set_verdict(&verdict);
        written.inspect_err(|error| warn!(%error, "the verdict could not be recorded")).is_ok()
    }
}
