//! The faults that a SQLite replicator must survive, one test for each kind.
//!
//! Throughout: an acknowledgement means restorable, and a stall shows in the log and in status.
//! The application keeps its connection open and SQLite's automatic checkpoint on.

mod application;
mod capturing;
#[cfg(target_os = "linux")]
mod costs;
#[cfg(target_os = "linux")]
mod full_disk;
mod identity;
mod network;
mod replica;
mod scene;
