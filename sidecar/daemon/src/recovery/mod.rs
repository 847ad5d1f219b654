//! Bringing back every database of a config.
//!
//! [`plan`] finds the databases, and [`restore`] restores those that are missing, many at a time.
//! [`restore_missing`] does both for `replicate`. `deletions.rs` records which are not to come back.

mod at_start;
mod deletions;
mod departures;
mod discovery;
mod incomplete;
mod outcome;
mod plan;
mod run;

pub use at_start::restore_missing;
pub(crate) use deletions::{DELETIONS_RECORDED, Deletions};
pub use discovery::{Discovery, Found, discover, refuse_links};
pub use outcome::{Options, Outcome, Report, Wanted};
pub use plan::{Plan, plan};
pub use run::restore;
