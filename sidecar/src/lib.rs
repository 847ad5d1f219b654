//! One SQLite database to one replica, in Litestream's format.
//!
//! [`capture`] follows the live database, [`replicator`] ships what it finds as [`ltx`] files into
//! a [`replica`] on some [`storage`], [`maintain`] compacts and expires them, and [`restore`] brings
//! the database back. [`daemon`] runs many replicators from a [`config`] behind a [`control`] socket.

pub mod capture;
pub mod clock;
pub mod config;
pub mod control;
pub mod daemon;
pub mod digest;
mod error;
pub mod ltx;
pub mod maintain;
mod mutex;
pub mod page_table;
pub mod replica;
pub mod replicator;
pub mod restore;
pub mod storage;
mod units;

pub use error::{Context, Error, Kind, Result, printable};
pub use units::{PageCount, PageSize, Pgno, Txid};
