//! Getting a sidecar for a copy: start, reuse, wait, replace or refuse.
//!
//! A [`Site`] looks at a copy's locks and at its [`presence`] record, [`plan`] decides, and
//! [`Detached`] acts.

pub(crate) mod config;
mod detached;
pub(crate) mod environment;
mod launch;
pub mod plan;
pub mod presence;
mod private;
mod shutdown;
mod site;
mod verified;

use async_trait::async_trait;
use base::{Result, Txid};
use datastore::Fence;

pub use self::detached::Detached;
pub use self::private::PrivateDir;
pub use self::shutdown::{Shutdown, shutdown};
pub(crate) use self::site::pause;
pub use self::site::{Access, Occupant, Site};
pub use self::verified::Verified;

/// The sidecar of one copy, as a turn needs it. A simulation runs replicators in its own process.
#[async_trait]
pub trait Sidecars: Send + Sync {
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
}
