//! Bringing a database back from a replica.
//!
//! [`prepare`] builds and verifies the state in a temporary folder, fetching only what an existing
//! database lacks. [`Prepared`] then puts it in place. Until then nothing has changed.
//!
//! `install.rs` says what that does to a file that is open, and `guard.rs` when it is saved first.

pub(crate) mod draft;
pub(crate) mod guard;
mod install;
mod installed;
mod integrity;
mod journal;
mod kept;
pub(crate) mod local;
mod older;
mod open_database;
pub(crate) mod prepared;
pub(crate) mod scratch;
mod seed;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use jiff::Timestamp;

pub use guard::Keep;
pub(crate) use install::Mode;
pub use integrity::{Finding, Integrity, examine};
pub use kept::{is_kept_copy, kept_copies, store as store_kept_copy};
pub use local::{Existing, Hashes, existing, is_absent, local_hashes};
pub use ltx::digest::Digest;
pub use open_database::back_up;
pub use prepared::{Prepared, prepare};
pub use replica::assemble::Progress;
pub use replica::point::Target;
pub use replica::seed::Seeding;
pub use scratch::{Scratch, is_scratch};
pub use seed::seed;

use base::clock::SharedClock;
use base::{Result, Txid};
use replica::Replica;
use replica::generations::Place;

use crate::generations::Pick;
use crate::state_dir::StateDir;

#[derive(Clone)]
pub struct Request {
    /// Where the database goes. A copy that is already there is caught up.
    pub db: PathBuf,
    pub state_dir: StateDir,
    /// Create `state_dir`, with what the next restore and the next replicator start from. One that
    /// exists is always brought up to date.
    pub remember: bool,
    pub target: Target,
    /// Asks for a state that Litestream 0.3 wrote.
    pub pick: Pick,
    /// Such a state has no digest, so SQLite checks it unless this is false.
    pub checks_generation: bool,
    /// The history has later states, even if this replica has none, as that of a tag has not.
    pub is_earlier: bool,
    /// The TXID that the copy is believed to be at. A wrong one costs only time.
    pub hint: Option<Txid>,
    /// The digest of that state. With it, the pages that the copy has changed since are fetched singly.
    pub hint_digest: Option<Digest>,
    /// The copy's replicator goes on where it was, so what `state_dir` says of its uploads stays.
    pub resumes_uploads: bool,
    /// The most reads under way at once, in place of a default that suits the back end.
    pub parallelism: Option<usize>,
    pub progress: Option<Progress>,
    /// Believe the stamp in `state_dir` in place of reading an untouched copy, and leave a new one.
    pub stamps: bool,
    /// See [`replica::assemble::Assembler::successors`].
    pub successors: Option<String>,
}

impl Request {
    pub fn new(db: impl Into<PathBuf>) -> Self {
        let db = db.into();
        Self {
            state_dir: StateDir::beside(&db),
            db,
            remember: true,
            target: Target::Latest,
            pick: Pick::default(),
            checks_generation: true,
            is_earlier: false,
            hint: None,
            hint_digest: None,
            resumes_uploads: false,
            parallelism: None,
            progress: None,
            stamps: false,
            successors: None,
        }
    }
}

/// The state that a restore arrived at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restored {
    /// The last file, if Litestream 0.3 wrote the state. It then has no TXID, and the first stands in.
    pub place: Option<Place>,
    pub txid: Txid,
    /// When that state was captured.
    pub time: Timestamp,
    pub digest: Digest,
    /// The highest TXID that the replica listed.
    pub newest: Txid,
    /// What was downloaded.
    pub bytes: u64,
    /// Where the old database now is, if it was saved as a kept copy.
    pub kept: Option<PathBuf>,
}

/// Restores to a path that has no file, or an empty one. If a database appears there meanwhile, it
/// is left alone and the error is `OutputExists`.
pub async fn create(replica: &Replica, request: Request, clock: &SharedClock) -> Result<Restored> {
    prepare(replica, request, clock).await?.create().await
}

/// Brings a database to the target while an application may have it open. A commit that is made
/// meanwhile ends up in the kept copy or on top of the new state. No replicator may be attached.
pub async fn catch_up(
    replica: &Replica,
    request: Request,
    keep: Keep,
    clock: &SharedClock,
) -> Result<Restored> {
    prepare(replica, request, clock).await?.install(keep).await
}
