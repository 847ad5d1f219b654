//! The datastore that checkouts share: its root, its lease, its lineages and swamp's commit log.
//!
//! A [`Datastore`] holds a [`lease`] and a [`view`] of lineages, each a replica with a few
//! [`record`]s. A checkout has a local [`copy`]. [`decide`] compares the two, and the steps of a
//! turn act on its answer: [`update`] the copy, [`start`] a lineage, [`publish`] a head.

mod collect;
pub mod commit_log;
pub mod copy;
mod datastore;
pub mod decide;
mod event;
mod fence;
pub mod files;
pub mod holder;
pub mod lease;
mod marker;
mod operate;
pub mod publish;
pub mod record;
mod root;
mod spent;
pub mod start;
mod survey;
pub mod update;
pub mod view;

pub use datastore::Datastore;
pub use event::{Event, Events};
pub use fence::Fence;
pub use marker::Marker;
pub use operate::Chosen;
pub use root::Root;
pub use survey::{Sight, Survey};
