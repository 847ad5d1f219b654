//! How one database is replicated.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use replica::maintain;
use store::Warden;

use crate::budget::Budget;
use crate::state_dir::StateDir;

#[derive(Clone, Debug)]
pub struct Settings {
    pub db: PathBuf,
    pub state_dir: StateDir,
    /// Where the replica is. It tells one that has been emptied from a new one.
    pub place: Option<String>,
    /// How often to look for changes that no file event reported. Zero uploads only on request.
    pub monitor_interval: Duration,
    /// The least time between uploads that nobody asked for.
    pub sync_interval: Duration,
    /// Checkpoint a WAL that has waited this long, however short it is. Zero turns that off.
    pub checkpoint_interval: Duration,
    pub busy_timeout: Duration,
    /// Checkpoint when this many frames are not yet in the database file.
    pub min_checkpoint_pages: u32,
    /// Shrink a WAL file that has held this many frames.
    pub truncate_pages: u32,
    /// `None` leaves compaction, snapshots and retention to explicit calls.
    pub maintenance: Option<maintain::Policy>,
    /// Consent, for one start, to make the database the newest state although it lacks commits.
    pub allow_bury: bool,
    /// Wake on file events. A simulation turns it off.
    pub watch: bool,
    /// A daemon gives the same one to all its databases on one service.
    pub budget: Budget,
    /// Is asked before each write to the replica, and before each acknowledgement.
    pub warden: Option<Arc<dyn Warden>>,
    /// Believe the stamp that a restore has left, in place of hashing an untouched database.
    pub stamps: bool,
}

impl Settings {
    /// Litestream's defaults.
    pub fn new(db: PathBuf) -> Self {
        Self {
            state_dir: StateDir::beside(&db),
            db,
            place: None,
            monitor_interval: Duration::from_secs(1),
            sync_interval: Duration::from_secs(1),
            checkpoint_interval: Duration::from_secs(60),
            busy_timeout: Duration::from_secs(1),
            min_checkpoint_pages: 1000,
            truncate_pages: 121_359,
            maintenance: Some(maintain::Policy::default()),
            allow_bury: false,
            watch: true,
            budget: Budget::default(),
            warden: None,
            stamps: false,
        }
    }

    /// Whether this is the replica that the database was last admitted to.
    pub(crate) fn has_used_replica(&self) -> bool {
        self.place.as_ref().is_some_and(|place| self.state_dir.is_about(place))
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.watch && !self.monitor_interval.is_zero()
    }
}
