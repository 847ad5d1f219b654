//! swamp's commit log, `commits.db`, at schemas 6 to 14.

mod high_water;
mod mark;
mod truncate;

pub use high_water::HighWaters;
pub use mark::{Claim, Mark, MarkedCommit, claim, is_commit_log, raise_writer_fence, writer_fence};
pub use truncate::truncate;
