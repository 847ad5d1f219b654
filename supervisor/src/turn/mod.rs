//! A turn on a datastore: a write from lease to release, or a read.
//!
//! Everything that a turn touches is in its [`Checkout`], so a simulation can hand in its own
//! store, clock, machine and sidecars.
//!
//! On a bucket, a write's time is that of the requests which must wait for one another:
//!
//! - List the lease and the lineages, and read a new lineage's records. A copy that had the last
//!   turn does this together with the next step.
//! - Create the fence, list again, and fetch what the copy lacks.
//! - For a new lineage, create `started.json`, copy the parent's files, and let the new sidecar
//!   list them. The start comes this late so that a refused write starts no lineage.
//! - Upload the command's commits, and put the head, which must name a stored file.
//! - For a new lineage, create `confirmed.json`, which swamp requires to follow the head.
//! - Check the lease and release it, both of which must follow the head.
//!
//! That is 4 round trips where the lineage goes on, and 10 after another checkout's turn. The tests
//! in `lineages::round_trips` hold each kind of turn to its count.

mod acquire;
mod begin;
mod catch_up;
mod collection;
mod line;
mod next_fence;
mod observation;
mod queue;
mod read;
mod standby;
mod wait;
mod write;

use std::sync::Arc;
use std::time::Duration;

use base::{Code, Error, Result};
pub use begin::Ready;
pub use catch_up::CaughtUp;
use datastore::changes::LocalChanges;
use datastore::contents::ContentsOf;
use datastore::copy::{LocalCopy, TurnLock};
use datastore::holder::Machine;
use datastore::{Datastore, Events, Fence, lease};
pub use read::{ReadTurn, read};
pub use standby::Standby;
use tokio_util::sync::CancellationToken;
pub use write::WriteTurn;

use crate::sidecars::Sidecars;

/// One copy of one datastore, on one machine.
#[derive(Clone)]
pub struct Checkout {
    pub datastore: Datastore,
    pub copy: LocalCopy,
    pub contents_of: ContentsOf,
    pub machine: Arc<dyn Machine>,
    pub sidecars: Arc<dyn Sidecars>,
    pub events: Events,
}

impl Checkout {
    /// Whether the write turn that began at `fence` holds this copy for this datastore. A command
    /// that runs inside it takes no turn of its own: the outer one confirms what it commits.
    /// So it is refused here if its keys are not the turn's.
    pub fn is_inside_turn(&self, fence: Fence) -> Result<bool> {
        let is_ours = |root: &str| self.datastore.root().matches(root);
        let is_inside = self.copy.turn_in_progress() == Some(fence)
            && self.copy.writing().is_some_and(|writing| is_ours(&writing.replica_root));
        if is_inside && TurnLock::unfinished_turn(self.copy.shared_dir()) == Some(fence) {
            let message =
                format!("the `write` at fence {fence}, which this command runs in, has died");
            return Err(Error::of(Code::TurnOrphaned, message)
                .with_hint("end the command that it started, then run the `write` again"));
        }
        if is_inside {
            datastore::encryption::check_inside_turn(&self.datastore, &self.copy)?;
        }
        Ok(is_inside)
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    /// The address under which this writer has claimed the datastore.
    pub owner: Option<String>,
    /// `None` refuses a copy that has changes which no turn asked to publish.
    pub local_changes: Option<LocalChanges>,
    /// Start the datastore from a copy that has belonged to another.
    pub new_datastore: bool,
    /// How long to wait for the lease, or for another turn on this copy.
    pub lease_wait: Duration,
    pub lease_ttl: Duration,
    /// How often a long write publishes what has been committed so far. Zero is never.
    pub publish_interval: Duration,
    /// Ends a turn that has not yet begun, and releases what it took.
    pub cancel: CancellationToken,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            owner: None,
            local_changes: None,
            new_datastore: false,
            lease_wait: Duration::from_secs(60),
            lease_ttl: lease::TTL,
            publish_interval: Duration::from_secs(5),
            cancel: CancellationToken::new(),
        }
    }
}
