//! This machine's side of a datastore: who is alive, which sidecar serves a copy, and a turn from
//! lease to release. [`failover`] puts a plain replica under the same lease.

pub mod failover;
pub mod identity;
pub mod process;
pub mod sidecars;
pub mod status;
pub mod turn;
