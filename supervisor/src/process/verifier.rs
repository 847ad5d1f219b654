//! Verifying the replica, and what follows when it is broken.
//!
//! A broken replica gets a new snapshot from the live database at once, which makes its newest
//! state restorable again. The published head may be older than that snapshot, so the verdict stays
//! "broken", and the next writer starts a new lineage.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base::clock::SharedClock;
use base::{Error, Result, Txid};
use daemon::Supervised;
use datastore::Fence;
use datastore::copy::{LocalCopy, SnapshotTxid, Verdict};
use engine::replicator::{Lineage, Standing};
use tokio::time::Instant;
use tracing::{error, info, warn};

use super::schedule::{Checked, History, is_due};

/// swamp's limit.
const ERROR_CHARS_MAX: usize = 400;

#[derive(Clone)]
pub struct Verifier {
    pub copy: LocalCopy,
    pub scratch_dir: PathBuf,
    pub lineage: Fence,
    pub standing: Arc<dyn Lineage>,
    pub database: Supervised,
    pub clock: SharedClock,
    pub interval: Duration,
    /// The last check that reached no verdict.
    pub attempt: Option<(Txid, Instant)>,
}

impl Verifier {
    fn head(&self) -> Option<Txid> {
        let position = self.copy.position()?;
        (position.lineage_fence == self.lineage).then_some(position.txid)
    }

    /// Whoever wants a sync without holding the lease asks this first: a sync does not check it.
    pub async fn is_superseded(&self) -> bool {
        self.standing.standing().await == Ok(Standing::Superseded)
    }

    /// Breaks if the lineage turns out to be superseded.
    pub async fn run_if_due(&mut self, idle: bool) -> ControlFlow<()> {
        let Some(head) = self.head().filter(|&head| self.is_due(head, idle)) else {
            return ControlFlow::Continue(());
        };
        // Set first, so that the next check also waits if the verdict cannot be written.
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
        let snapshot = self.database.replicator.state().snapshot;
        let last = self.copy.verdict().filter(|last| last.lineage_fence == self.lineage);
        let verdict = last.map(|last| Checked {
            txid: last.txid,
            snapshot: last.snapshot_txid.map(|snapshot| snapshot.0),
            age: self.clock.now().duration_since(last.checked_at).unsigned_abs(),
        });
        let attempt = self.attempt.map(|(txid, at)| (txid, at.elapsed()));
        is_due(&History { head, verdict, snapshot, attempt, idle }, self.interval)
    }

    async fn conclude(&mut self, head: Txid, damage: Option<Error>) {
        // A snapshot above the head was not used to restore it, and so is still unverified.
        let snapshot = self.database.replicator.state().snapshot.filter(|&base| base <= head);
        if self.record(head, snapshot, damage.as_ref()) {
            self.attempt = None;
        }
        let Some(damage) = damage else { return info!(txid = %head, "replica verified") };
        error!(error = %damage, "the replica is broken; the next write starts a new lineage");
        match self.database.replicator.repair().await {
            Ok(txid) => info!(%txid, "replica repaired from the live database"),
            Err(error) => warn!(%error, "the replica could not be repaired"),
        }
    }

    async fn find_damage(&self, head: Txid) -> Result<Option<Error>> {
        if let Some(damage) = self.database.find_damage(self.scratch_dir.clone()).await? {
            return Ok(Some(damage));
        }
        // Readers restore the head, not the newest state. Once it has moved on, it may have expired.
        let unrestorable = self.database.why_unrestorable(head).await?;
        Ok(unrestorable.filter(|_| self.head() == Some(head)))
    }

    /// Has the next writer start a new lineage, as it must when another process writes to the replica.
    pub fn record_broken(&self, reason: &Error) {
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
        let written = self.copy.set_verdict(&verdict);
        written.inspect_err(|error| warn!(%error, "the verdict could not be recorded")).is_ok()
    }
}
