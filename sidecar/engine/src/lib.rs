//! The live SQLite database.
//!
//! [`capture`] follows it through its WAL, [`replicator`] uploads what changed to a replica, and
//! [`restore`] brings it back.

pub mod capture;
pub mod follow;
pub mod replicator;
pub mod restore;
pub mod state_dir;
pub mod verify;
