//! Read-only SQL on a state of a replica, without restoring it.
//!
//! [`vfs`] lets SQLite read any source of pages. [`remote`] makes a replica one, [`sql`] runs a
//! user's statements, and [`diff`] compares two states.

pub mod diff;
pub mod remote;
pub mod sql;
pub mod vfs;
