//! Bringing a database back from a replica.
//!
//! [`prepare`] builds and verifies the state in a temporary folder, fetching only what an existing
//! copy lacks. [`Prepared::install`] then puts it in place. Until then nothing has changed.
//! [`follow`] does both again and again, [`verify`] does only the first, and [`seed`] starts one
//! replica from another. `docs/restore.md` says what each promises.

mod assemble;
mod compare;
mod draft;
mod follow;
mod install;
mod integrity;
mod journal;
mod local;
mod point;
mod prepared;
mod rounds;
mod scratch;
mod seed;
mod tail;
#[cfg(test)]
mod tests;
mod verify;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;

pub use follow::{follow, position_file};
pub use integrity::Integrity;
pub use local::{Existing, existing, local_digest};
pub use point::Target;
pub use prepared::{Installed, Keep, Prepared, prepare};
pub use scratch::is_scratch;
pub use seed::{Seeding, seed};
pub use verify::{Check, Report, Verdict, verify};

use base::clock::{SharedClock, blocking};
use base::{Code, Kind, Result, Txid};
use ltx::digest::Digest;
use replica::{FileInfo, Replica};

use crate::state_dir::StateDir;

const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// Hears how many bytes have been fetched, and of how many.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

#[derive(Clone)]
pub struct Request {
    /// Where the database goes. A copy that is already there is caught up.
    pub db: PathBuf,
    pub state_dir: StateDir,
    /// Leave in `state_dir` what the next restore and the next replicator start from.
    pub remember: bool,
    pub target: Target,
    /// The TXID that the copy is believed to be at. A wrong one costs only time.
    pub hint: Option<Txid>,
    /// The most reads under way at once, in place of a default that suits the back end.
    pub parallelism: Option<usize>,
    pub progress: Option<Progress>,
}

impl Request {
    pub fn new(db: impl Into<PathBuf>) -> Self {
        let db = db.into();
        Self {
            state_dir: StateDir::beside(&db),
            db,
            remember: true,
            target: Target::Latest,
            hint: None,
            parallelism: None,
            progress: None,
        }
    }
}

/// The state that a restore arrived at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reached {
    pub txid: Txid,
    /// When that state was captured.
    pub time: Timestamp,
    pub digest: Digest,
    /// The highest TXID that the replica listed.
    pub newest: Txid,
    /// What was downloaded.
    pub bytes: u64,
}

/// Restores to `request.db`, over whatever is there.
pub async fn to_file(replica: &Replica, request: Request, clock: &SharedClock) -> Result<Reached> {
    let prepared = prepare(replica, request, clock).await?;
    let reached = prepared.reached();
    prepared.overwrite().await?;
    Ok(reached)
}

/// The files that a full restore would fetch.
pub async fn plan(replica: &Replica, target: Target) -> Result<Vec<FileInfo>> {
    let mut catalog = replica.list().await?;
    let goal = point::resolve(replica, &mut catalog, target).await?;
    catalog.plan(goal)
}

/// Runs file work off the runtime, again and again while SQLite reports a lock in its way.
async fn patiently<T: Send + 'static>(
    db: &Path,
    work: impl FnMut() -> Result<T> + Send + 'static,
) -> Result<T> {
    let work = Arc::new(Mutex::new(work));
    let deadline = tokio::time::Instant::now() + LOCK_PATIENCE;
    loop {
        let work = work.clone();
        match blocking(move || work.lock().expect("a panic ends the restore")()).await {
            Err(error) if error.kind == Kind::Unavailable => {
                if tokio::time::Instant::now() >= deadline {
                    return Err(error
                        .during(format!("{} is in use, and was not changed", db.display()))
                        .with_code(Code::CopyBusy)
                        .with_hint("end the other transaction on it, and try again"));
                }
                tokio::time::sleep(LOCK_RETRY).await;
            }
            outcome => return outcome,
        }
    }
}
