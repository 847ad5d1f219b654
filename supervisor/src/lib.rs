//! This machine's side of a datastore: who is alive, which sidecar serves a copy, and a turn from
//! lease to release.

pub mod identity;
pub mod process;
pub mod sidecars;
pub mod status;
pub mod turn;
