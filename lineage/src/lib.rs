//! The datastore that checkouts share: its root, its lease, its lineages and swamp's commit log.

pub mod commit_log;
mod fence;
pub mod holder;

pub use fence::Fence;
