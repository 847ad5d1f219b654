//! Following a live SQLite database through its WAL.
//!
//! A [`Source`] holds a read transaction without a break, so no committed frame is overwritten
//! before it has been seen. It keeps only the numbers of the pages that changed. Their content is
//! read later through a [`View`], which pins one committed state while writers go on.
//!
//! Closing any descriptor of a database or its `-shm` drops every SQLite lock that this process
//! holds on it. Code outside this module therefore reads a live database only through SQLite,
//! [`is_database`] or [`View`].

mod checkpoint;
mod descriptors;
mod dirty;
mod read_lock;
mod source;
mod view;
pub mod wal;
mod watch;

pub use descriptors::is_database;
pub use view::View;

pub(crate) use checkpoint::{Access, Checkpointer, Outcome, Thresholds};
pub(crate) use dirty::Dirty;
pub(crate) use source::{Source, WalStatus};
pub(crate) use watch::Watch;
