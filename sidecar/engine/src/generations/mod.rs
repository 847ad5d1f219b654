//! Restoring what Litestream 0.3 wrote. [`replica::generations`] knows the files.
//!
//! `choice.rs` decides whether a state comes from a generation or from LTX files, and `build.rs`
//! builds and checks it. For all that reads only LTX, `translation.rs` makes a temporary replica.

pub(crate) mod build;
mod choice;
mod evidence;
mod timeline;
pub(crate) mod translation;

pub(crate) use self::choice::newest_plan;
pub use self::choice::{Pick, Source, are_newest, choose};
pub use self::evidence::compare;
pub use self::timeline::GenerationTimeline;
