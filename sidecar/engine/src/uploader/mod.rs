//! Keeping one replica equal to the captured database.
//!
//! `schedule` decides when to upload and answers those who wait. `machine` is the uploader itself.
//! The other files are its steps, and what it remembers.

mod catalog_cache;
mod claim;
mod destination;
mod diff;
mod machine;
mod moved_records;
mod ownership;
mod reconcile;
mod records;
mod request;
mod schedule;
mod upload;

pub use destination::Destination;
pub use machine::Uploader;
pub use request::{SyncQueue, SyncRequest};
pub use schedule::{run, stopped};
