//! swamp's commit log, `commits.db`, at schemas 6 to 14, and the promise that it carries: an
//! acknowledged version number never names two contents.
//!
//! [`format`] is what the log stores and [`rules`] what a commit does to a partition; both are pure.
//! A turn asks for the [`mark`], a restore calls [`truncate`] and keeps [`HighWaters`], and [`Data`]
//! reads and writes versions.

mod anchor;
mod audit;
mod checkout_view;
mod chunks;
mod compact;
mod contents;
mod data;
pub mod format;
mod high_water;
mod local;
mod log;
mod lookup;
pub mod mark;
pub mod rules;
mod schema;
mod tracker;
mod truncate;
mod writer;

pub use audit::{Audit, Finding};
pub use contents::contents_of;
pub use data::{Data, Listed, PutOptions, Removed, check_namespace};
pub use format::{Model, Version};
pub use high_water::HighWaters;
pub use mark::{is_commit_log, raise_writer_fence, writer_fence};
pub use schema::Schema;
pub use truncate::truncate;
pub use writer::{Appended, Author};
