//! swamp's commit log, `commits.db`, at schemas 6 to 14. It keeps one promise: an acknowledged
//! version number never names two contents.
//!
//! Commits are grouped in partitions, one for each model. Compaction folds old commits into the
//! `base_*` tables. A name's *high water* is the greatest version number that it has ever had.
//!
//! [`format`] is what the log stores and [`rules`] what a commit does to a partition; both are pure.
//! [`contents_of`] is what a turn asks of a log, and [`Data`] reads and writes versions.

mod audit;
mod checkout_view;
mod chunk_refs;
mod chunks;
mod compact;
mod contents;
mod data;
pub mod format;
mod high_water;
mod log;
mod lookup;
pub mod mark;
pub mod rules;
mod schema;
mod side_file;
pub mod snapshot;
mod tip;
mod truncate;
mod version_cache;
mod writer;

pub use audit::{Audit, Finding};
pub use chunk_refs::needed_chunks;
pub use chunks::{Chunks, Progress};
pub use contents::contents_of;
pub use data::{Data, Input, Listed, Moved, PutOptions, Removed, RepairStep, roll_back};
pub use format::{Model, Version};
pub use high_water::HighWaters;
pub use mark::{is_commit_log, raise_writer_fence, writer_fence};
pub use schema::Schema;
pub use truncate::truncate;
pub use writer::{Appended, Author};
