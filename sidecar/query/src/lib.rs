//! Read-only SQL on a state of a replica, without restoring it.
//!
//! [`vfs`] lets SQLite read any source of pages. [`remote`] makes a replica one, [`sql`] runs a
//! user's statements, [`confined`] those of a stranger, and [`diff`] compares two states.

pub mod confined;
pub mod diff;
pub mod remote;
pub mod sql;
pub mod vfs;
