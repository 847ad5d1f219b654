//! swamp's commit log, `commits.db`, at schemas 6 to 14, and the promise that it carries: an
//! acknowledged version number never names two contents.
//!
//! [`format`] is what the log stores and [`rules`] what a commit does to a partition; both are pure.
//! A turn asks for the [`Mark`], a restore calls [`truncate`] and keeps [`HighWaters`], and [`Data`]
//! reads and writes versions.

mod anchor;
mod audit;
mod chunks;
mod compact;
mod data;
pub mod format;
mod high_water;
mod local;
mod log;
mod lookup;
mod mark;
pub mod rules;
mod schema;
mod tracker;
mod truncate;
mod writer;

pub use audit::{Audit, Finding};
pub use data::{Data, Listed, PutOptions, Removed, check_namespace};
pub use format::{Model, Version};
pub use high_water::HighWaters;
pub use mark::{
    Claim, Mark, MarkedCommit, Reached, Since, claim, is_commit_log, is_other_database,
    raise_writer_fence, writer_fence,
};
pub use schema::Schema;
pub use truncate::truncate;
pub use writer::{Appended, Author};
