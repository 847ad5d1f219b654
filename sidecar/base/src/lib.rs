//! What every other crate builds on: errors, units, the clock, paths, locks and system calls.

mod backoff;
pub mod clock;
mod code;
mod error;
pub mod files;
pub mod lock;
pub mod mutex;
pub mod paths;
mod secret;
pub mod sys;
mod units;

pub use backoff::Backoff;
pub use code::{Code, Kind, Section};
pub use error::{Commits, Context, Error, Result, printable};
pub use secret::{Secret, redact};
pub use units::{PageCount, PageSize, Pgno, Txid};
