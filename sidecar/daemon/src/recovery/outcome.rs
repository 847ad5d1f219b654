//! What is asked of a recovery, and what it reports.

use std::path::PathBuf;
use std::sync::Arc;

use base::{Error, Txid};
use engine::restore::{Integrity, Restored};
use jiff::Timestamp;
use store::Location;

use crate::config::Database;
use crate::newest::Choice;

#[derive(Clone, Default)]
pub struct Options {
    /// Use only the replica with this name.
    pub replica: Option<String>,
    /// Replace the databases that exist, too.
    pub force: bool,
    pub include_deleted: bool,
    pub integrity: Option<Integrity>,
    pub dry_run: bool,
    /// The most requests under way at once to one service.
    pub requests: Option<usize>,
    /// Is told of each further number of bytes that have been fetched.
    pub fetched: Option<Arc<dyn Fn(u64) + Send + Sync>>,
}

/// A database that the machine should have.
pub struct Wanted {
    pub database: Database,
    /// The directory in whose replica it was found, unless the config lists it.
    pub dir: Option<PathBuf>,
    pub deleted: Option<Timestamp>,
    /// The newest TXID, if it was found by a listing of its directory.
    pub newest: Option<Txid>,
}

pub struct Report {
    /// A database, or a directory as a whole.
    pub path: PathBuf,
    /// `None` for a database that the config lists.
    pub dir: Option<PathBuf>,
    pub outcome: Outcome,
}

pub enum Outcome {
    Restored(Restored, Choice),
    /// A dry run would have restored it.
    Missing,
    Exists,
    /// It appeared during its restore, and was left alone.
    Appeared,
    Deleted(Timestamp),
    /// A name in the directory's replica that is none of its databases.
    Ignored {
        name: String,
        reason: &'static str,
    },
    /// Nothing is there, nor in any other replica.
    Empty(Location),
    /// A replica of the directory could not be listed.
    Unlisted(Error),
    Failed(Error),
}
