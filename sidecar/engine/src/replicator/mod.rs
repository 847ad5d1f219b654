//! Keeps one replica equal to one database.
//!
//! Three loops share one task and never wait for one another's network requests:
//!
//! - `follow` notices commits and checkpoints the WAL;
//! - `ship` turns them into level 0 files and answers those who wait, one `round` at a time;
//! - `chores` compacts, snapshots and expires.

mod books;
mod budget;
mod chores;
mod compare;
mod follow;
mod home;
mod listing;
mod ownership;
mod round;
mod send;
mod settings;
mod shared;
mod ship;
mod state;
#[cfg(test)]
mod tests;
mod tie;
mod upload;

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

pub use budget::Budget;
pub use settings::Settings;
pub use state::{State, Tally};

use base::clock::{SharedClock, blocking};
use base::{Code, Error, Kind, Result, Txid};
use chores::{Order, Scope};
use replica::{Replica, maintain};
use shared::Shared;
use ship::Want;

/// What the replicator must know of the datastore that its replica belongs to.
#[async_trait]
pub trait Lineage: Send + Sync {
    async fn standing(&self) -> Result<Standing>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// `head` is the highest TXID known to be published. It and all above stay exactly restorable.
    Current {
        head: Option<Txid>,
    },
    Superseded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Synced {
    /// The replica restores every commit made before the call at this TXID.
    pub txid: Txid,
    /// Whether that took a new TXID.
    pub changed: bool,
}

/// A handle on a replicator's task. Dropping the last one ends the task with no final sync.
#[derive(Clone)]
pub struct Replicator {
    shared: Arc<Shared>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl Replicator {
    /// Attaches at once, or as soon as the database exists.
    pub fn start(
        settings: Settings,
        replica: Replica,
        clock: SharedClock,
        lineage: Option<Arc<dyn Lineage>>,
    ) -> Self {
        let span = tracing::error_span!("replicator", db = %settings.db.display());
        let (shared, requests, orders) = Shared::new(settings, replica, clock, lineage);
        let task = {
            let shared = shared.clone();
            async move {
                let ended = EndOnDrop(&shared);
                let reason = tokio::select! {
                    biased;
                    reason = ship::run(&shared, requests) => reason,
                    reason = chores::run(&shared, orders) => reason,
                    reason = follow::run(&shared) => reason,
                };
                if reason.kind == Kind::Refused {
                    tracing::error!(error = %reason, hint = reason.hint, "replication has stopped");
                }
                if let Some(home) =
                    shared.home().filter(|_| reason.has_code(Code::ReplicaHasAnotherWriter))
                {
                    home.dir.mark_overtaken();
                }
                let closing = shared.clone();
                blocking(move || closing.close()).await;
                ended.0.end(reason);
            }
        };
        Self {
            shared,
            _task: Arc::new(AbortOnDropHandle::new(tokio::spawn(task.instrument(span)))),
        }
    }

    /// Never waits for the replicator.
    pub fn state(&self) -> State {
        self.shared.state()
    }

    /// Takes the read lock if it is not yet held. It needs no network.
    pub async fn attached(&self) -> Result<()> {
        self.shared.capture(|_| Ok(())).await
    }

    /// Makes every earlier commit restorable. It fails when one attempt has; the task keeps trying.
    pub async fn sync(&self) -> Result<Synced> {
        let before = self.shared.update(|state| state.txid);
        let txid = self.shared.ask(Want::SYNC).await?.txid;
        Ok(Synced { txid, changed: Some(txid) != before })
    }

    /// Syncs, then makes sure of a level 9 file at the newest TXID.
    pub async fn snapshot(&self) -> Result<Txid> {
        chores::snapshot(&self.shared).await
    }

    /// Writes a new base from the live database, above a replica that was found damaged.
    pub async fn repair(&self) -> Result<Txid> {
        Ok(self.shared.ask(Want::REPAIR).await?.txid)
    }

    /// Does the compaction, snapshot and retention that `policy` makes due now.
    pub async fn maintain(&self, policy: maintain::Policy) -> Result<()> {
        self.shared.order(Order { policy, scope: Scope::Due }).await
    }

    /// As [`Self::maintain`], and also compacts what would otherwise wait for the next sidecar.
    pub async fn maintain_before_exit(&self, policy: maintain::Policy) -> Result<()> {
        self.shared.order(Order { policy, scope: Scope::Leaving }).await
    }

    /// Compacts only as far as it takes to get past the holes that lost files have left.
    pub async fn bridge_holes(&self, policy: maintain::Policy) -> Result<()> {
        self.shared.order(Order { policy, scope: Scope::Holes }).await
    }

    /// Tries a final sync once, saves the local state and closes the database.
    /// `None` means that there was no database to sync.
    pub async fn stop(&self) -> Result<Option<Txid>> {
        let last = self.shared.ask(Want::LAST).await.map(|reached| reached.txid);
        self.shared.ended().await;
        match last {
            Err(error) if error.has_code(Code::DatabaseMissing) => Ok(None),
            last => last.map(Some),
        }
    }

    /// Resolves if the replicator gives up for good.
    pub async fn halted(&self) -> Error {
        match self.shared.ended().await {
            reason if reason.has_code(Code::ReplicatorStopped) => std::future::pending().await,
            reason => reason,
        }
    }
}

/// Even a panic must not leave callers waiting, the WAL pinned, or a state that looks healthy.
struct EndOnDrop<'a>(&'a Shared);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.close();
        }
        self.0.end(Error::failed("the replicator ended unexpectedly"));
    }
}
