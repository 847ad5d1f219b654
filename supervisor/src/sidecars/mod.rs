//! Getting a sidecar for a copy: start, reuse, wait, replace or refuse.
//!
//! [`SidecarLocks`] looks at a copy's locks and at its [`presence`] record, [`plan`] decides, and
//! [`Detached`] acts. The sidecar's own side is in [`crate::process`].

pub(crate) mod about;
mod arguments;
pub(crate) mod carry;
pub mod config;
mod detached;
pub(crate) mod environment;
mod launch;
mod locks;
mod log;
pub mod plan;
pub mod presence;
mod private;
mod running;
mod serve;
mod stop;

use std::time::Duration;

use async_trait::async_trait;
use base::{Result, Txid};
use datastore::Fence;
use tokio::time::{Instant, sleep};

pub use self::arguments::{Arguments, HandOver};
pub use self::detached::Detached;
pub use self::locks::{LockHolder, SidecarLocks};
pub use self::log::CappedLog;
pub use self::private::PrivateDir;
pub use self::running::RunningSidecar;
pub use self::serve::Serve;
pub use self::stop::{Shutdown, shutdown};

/// Sleeps between two polls for a tenth of the time waited so far: a short wait then ends promptly,
/// and a long one is cheap.
pub(crate) async fn pause(since: Instant) {
    sleep((since.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50))).await;
}

/// The sidecar of one copy, as a turn needs it. A simulation runs replicators in its own process.
#[async_trait]
pub trait Sidecars: Send + Sync {
    /// Sends the turn's requests over the connections of a sidecar that is running, if it can.
    /// False if there are none to borrow.
    async fn borrow_connections(&self) -> bool {
        false
    }

    /// Has a process get ready now, if [`Self::acquire`] would have to start one.
    fn stand_by(&self, _lineage: Fence) {}

    /// Differs for two environments in which the datastore's URL may name different services.
    fn route(&self) -> String {
        String::new()
    }

    /// Reuses or starts a sidecar that replicates the copy into `lineage`.
    async fn acquire(&self, lineage: Fence) -> Result<Box<dyn InUse>>;

    /// Stops any sidecar, and keeps one from starting until the result is dropped.
    async fn stop_for_restore(&self) -> Result<Box<dyn Send + Sync>>;
}

/// A sidecar that will not exit for idleness until this is dropped.
#[async_trait]
pub trait InUse: Send + Sync {
    fn pid(&self) -> u32;

    /// Makes every earlier commit restorable, with a new sidecar if this one has died.
    async fn sync(&self) -> Result<Txid>;

    /// Leaves it to the sidecar to delete the lineages below its own. False if it will not.
    async fn take_over_collection(&self) -> bool;
}
