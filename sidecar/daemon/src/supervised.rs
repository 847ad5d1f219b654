//! The one database of a sidecar that `write` or swamp has started.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use base::clock::SharedClock;
use base::{Error, Result, Txid};
use engine::replicator::{Lineage, Replicator, Settings};
use engine::verify::{Check, Verdict};
use replica::Replica;

use crate::control;
use crate::daemon::Daemon;

#[derive(Clone)]
pub struct Supervised {
    pub replicator: Replicator,
    settings: Settings,
    replica: Replica,
    clock: SharedClock,
}

impl Supervised {
    pub fn start(
        settings: Settings,
        replica: Replica,
        clock: SharedClock,
        lineage: Arc<dyn Lineage>,
    ) -> Self {
        let replicator =
            Replicator::start(settings.clone(), replica.clone(), clock.clone(), Some(lineage));
        Self { replicator, settings, replica, clock }
    }

    /// The routes of the control socket. They cannot stop or remove this database.
    pub fn routes(&self) -> Router {
        let (replicator, clock) = (self.replicator.clone(), self.clock.clone());
        control::routes(Daemon::around(&self.settings.db, replicator, clock))
    }

    pub async fn maintain_before_exit(&self) -> Result<()> {
        let Some(policy) = self.settings.maintenance.clone() else { return Ok(()) };
        self.replicator.maintain_before_exit(policy).await
    }

    /// Restores the newest state and compares it with the database. An error means no verdict.
    pub async fn find_damage(&self, scratch_dir: PathBuf) -> Result<Option<Error>> {
        let check = Check {
            live: Some(self.settings.db.clone()),
            replicator: Some(self.replicator.clone()),
            ..Check::new(scratch_dir)
        };
        match engine::verify::verify(&self.replica, check, &self.clock).await {
            Verdict::Unchecked(error) => Err(error),
            Verdict::Broken(error) | Verdict::Differs(error) => Ok(Some(error)),
            Verdict::Sound(_) | Verdict::Flawed(..) => Ok(None),
        }
    }

    /// Why the files in the replica do not add up to exactly this TXID, if they do not.
    pub async fn why_unrestorable(&self, txid: Txid) -> Result<Option<Error>> {
        Ok(self.replica.list().await?.plan(txid).err())
    }
}
