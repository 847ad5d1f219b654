//! What every other crate builds on: errors, units, the clock, paths, locks and system calls.

pub mod clock;
mod error;
pub mod mutex;
mod units;

pub use error::{Context, Error, Kind, Result, printable};
pub use units::{PageCount, PageSize, Pgno, Txid};
