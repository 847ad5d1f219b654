//! The datastore that checkouts share: its root, its lease and its lineages.
//!
//! A [`Datastore`] holds a [`lease`] and a [`state`] of lineages, each a replica with a few
//! [`record`]s. A checkout has a local [`copy`]. [`decide`] compares the two, and the steps of a
//! turn act on its answer: [`update`] the copy, refuse local [`changes`], [`start`] a lineage,
//! [`publish`] a head, and [`collect`] the old lineages that are not [`kept`]. Their heads live on
//! in the [`history`].

pub mod ancestry;
pub mod changes;
pub mod collect;
mod compare;
pub mod contents;
mod context;
pub mod copy;
mod datastore;
pub mod decide;
pub mod encryption;
mod event;
mod fence;
pub mod files;
pub mod history;
pub mod holder;
pub mod kept;
pub mod lease;
pub mod mark;
pub mod marker;
pub mod operate;
pub mod publish;
pub mod queue;
pub mod record;
mod root;
pub mod start;
pub mod state;
pub mod undo;
pub mod update;
pub mod uploads;

pub use context::TurnContext;
pub use datastore::Datastore;
pub use event::{Event, Events};
pub use fence::Fence;
pub use marker::Marker;
pub use root::Root;
pub use state::{DatastoreState, StateCache};
