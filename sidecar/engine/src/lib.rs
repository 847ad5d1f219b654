//! The live SQLite database.
//!
//! ```text
//! application ─▶ Capture ─▶ Uploader ─▶ Replica
//!                   │           └─ Maintenance
//!                StateDir
//! ```
//!
//! A [`replicator::Replicator`] runs all of these for one database. [`restore`] brings it back,
//! [`follow`] does that again and again, and [`verify`] checks that it would work.

mod admission;
mod budget;
pub mod capture;
mod db_header;
pub mod follow;
pub mod generations;
mod lineage;
mod maintenance;
pub mod order;
pub mod replicator;
mod request_queue;
pub mod restore;
pub mod rollback;
mod settings;
pub mod spare;
pub mod state_dir;
mod status;
mod succession;
mod uploader;
pub mod verify;
pub mod wal;
