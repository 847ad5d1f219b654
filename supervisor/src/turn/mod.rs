//! A turn on a datastore: a write from lease to release, or a read.
//!
//! Everything that a turn touches is in its [`Checkout`], so a simulation can hand in its own
//! store, clock, machine and sidecars.

mod catch_up;
mod read;
mod wait;
mod write;

use std::sync::Arc;
use std::time::Duration;

use datastore::contents::ContentsOf;
use datastore::copy::LocalCopy;
use datastore::holder::Machine;
use datastore::{Datastore, Fence, lease};
use tokio_util::sync::CancellationToken;

pub use datastore::{Event, Events};
pub use read::{ReadTurn, read};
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
    pub fn is_inside_turn(&self, fence: Fence) -> bool {
        let is_ours = |root: &str| self.datastore.root().matches(root);
        self.copy.turn_in_progress() == Some(fence)
            && self.copy.writing().is_some_and(|writing| is_ours(&writing.replica_root))
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    /// The address under which this writer has claimed the datastore.
    pub owner: Option<String>,
    /// How long to wait for the lease, or for another turn on this copy.
    pub lease_wait: Duration,
    pub lease_ttl: Duration,
    /// Ends a turn that has not yet begun, and releases what it took.
    pub cancel: CancellationToken,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            owner: None,
            lease_wait: Duration::from_secs(60),
            lease_ttl: lease::TTL,
            cancel: CancellationToken::new(),
        }
    }
}
