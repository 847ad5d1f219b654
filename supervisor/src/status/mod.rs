//! What an operator needs to know of a copy, a datastore or all of this user's sidecars.
//!
//! [`CopyFacts`] and [`DatastoreFacts`] are gathered without changing anything, and [`health`]
//! turns them into problems. Their serialised form is the output of `status --json`.

mod bucket;
mod copy;
pub mod health;

use base::{Code, Result};
use datastore::Datastore;
use engine::state_dir::StateDir;
use futures::future::join_all;
use serde::Serialize;
use store::Location;

pub use self::bucket::{DatastoreFacts, LeaseFacts, LineageFacts, Role};
pub use self::copy::{CopyFacts, LastError, ReplicateFacts, SidecarFacts};
pub use self::health::Problem;
use crate::sidecars::{LockHolder, PrivateDir, SidecarLocks, config};

#[derive(Debug, Serialize)]
pub struct Report {
    pub healthy: bool,
    pub problems: Vec<Problem>,
    pub copies: Vec<CopyFacts>,
    pub datastore: Option<DatastoreFacts>,
}

impl Report {
    /// A copy or a datastore that cannot be looked at is a problem, not an error. `state_dir` is
    /// where a `replicate` of the one copy leaves its status.
    pub async fn gather(
        copies: &[SidecarLocks],
        state_dir: Option<&StateDir>,
        datastore: Option<&Datastore>,
    ) -> Self {
        let survey = async { Some(DatastoreFacts::gather(datastore?, copies.first()).await) };
        let (copies, datastore) = tokio::join!(
            join_all(copies.iter().map(|locks| CopyFacts::gather(locks, state_dir))),
            survey
        );
        let mut problems: Vec<_> = copies.iter().flat_map(health::of_copy).collect();
        problems.extend(datastore.as_ref().and_then(health::of_datastore));
        Self { healthy: problems.is_empty(), problems, copies, datastore }
    }

    /// What is no datastore may be a replica of `replicate`.
    pub async fn look_for_a_plain_replica(&mut self, location: &Location) -> Result<()> {
        let problem = self.problems.iter().position(|it| it.code == Code::NotADatastore);
        let Some(problem) = problem else { return Ok(()) };
        let Some(facts) = DatastoreFacts::of_plain_replica(location).await? else { return Ok(()) };
        self.problems.remove(problem);
        self.problems.extend(health::of_datastore(&facts));
        self.datastore = Some(facts);
        self.healthy = self.problems.is_empty();
        Ok(())
    }
}

/// The copies that have a sidecar, ours or swamp's, found by the configs in the private root.
pub fn copies_with_a_sidecar() -> Result<Vec<SidecarLocks>> {
    let configs = PrivateDir::configs(&PrivateDir::default_root())?;
    let locks = |path| SidecarLocks::of(&config::load(path).ok()?.settings.db).ok();
    let mut copies: Vec<_> = configs.iter().filter_map(|path| locks(path.as_path())).collect();
    copies.retain(|locks| !matches!(locks.holder(), Ok(LockHolder::Nobody)));
    copies.sort_by(|a, b| a.copy.db().cmp(b.copy.db()));
    Ok(copies)
}
