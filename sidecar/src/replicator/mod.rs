//! Keeps one replica equal to one database.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;

use crate::clock::SharedClock;
use crate::page_table::PageTable;
use crate::replica::Replica;
use crate::{Error, Result, Txid, maintain};

/// Another writer has taken the replica. The replicator has stopped for good.
pub const CODE_OTHER_WRITER: &str = "replica_has_another_writer";
/// The lineage is superseded. The replicator has stopped for good.
pub const CODE_SUPERSEDED: &str = "lineage_superseded";
/// The database's page size is not the replica's; it needs a new replica path.
pub const CODE_PAGE_SIZE: &str = "replica_page_size_differs";
/// An empty or much smaller database would bury the replica's history.
pub const CODE_WOULD_BURY: &str = "replica_would_be_buried";

#[derive(Clone, Debug)]
pub struct Settings {
    pub db: PathBuf,
    pub state_dir: PathBuf,
    /// How often to look for changes that no file event reported. Zero never looks.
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
    /// Continue an unrelated replica even with an empty or much smaller database.
    pub allow_bury: bool,
    /// Wake on file events. A simulation turns it off.
    pub watch: bool,
}

impl Settings {
    /// Litestream's defaults.
    pub fn new(db: PathBuf) -> Self {
        Self {
            state_dir: default_state_dir(&db),
            db,
            monitor_interval: Duration::from_secs(1),
            sync_interval: Duration::from_secs(1),
            checkpoint_interval: Duration::from_secs(60),
            busy_timeout: Duration::from_secs(1),
            min_checkpoint_pages: 1000,
            truncate_pages: 121_359,
            maintenance: Some(maintain::Policy::default()),
            allow_bury: false,
            watch: true,
        }
    }
}

/// `.<name>-litestream` beside the database.
pub fn default_state_dir(db: &Path) -> PathBuf {
    let mut name = std::ffi::OsString::from(".");
    name.push(db.file_name().unwrap_or_default());
    name.push("-litestream");
    db.with_file_name(name)
}

/// The cache in a state directory: which state the replica had at which TXID.
pub struct Saved {
    pub txid: Txid,
    pub table: PageTable,
}

impl Saved {
    /// `None` if there is no cache, or it is torn.
    pub fn load(_state_dir: &Path) -> Option<Self> {
        todo!()
    }

    /// A restore leaves this behind, so that the next replicator ships only what differs.
    pub fn store(&self, _state_dir: &Path) -> Result<()> {
        todo!()
    }
}

/// What the replicator must know of the datastore that its replica belongs to.
#[async_trait]
pub trait Lineage: Send + Sync {
    async fn standing(&self) -> Result<Standing>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// `head` is the highest TXID known to be published. It and all above stay exactly restorable.
    Current {
        head: Option<Txid>,
    },
    Superseded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Synced {
    /// The replica restores every commit made before the call at this TXID.
    pub txid: Txid,
    /// Whether that took a new TXID.
    pub changed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: u64,
    pub errors: u64,
    pub time: Duration,
}

/// What a replicator says of itself. Reading it never waits for the replicator.
#[derive(Clone, Debug, Default)]
pub struct State {
    /// False while the database is missing or cannot be opened.
    pub attached: bool,
    /// The newest TXID in the replica.
    pub txid: Option<Txid>,
    /// When the oldest commit that the replica lacks was first seen.
    pub behind_since: Option<Timestamp>,
    /// When the replica was last known to hold every commit. It advances while idle.
    pub last_sync: Option<Timestamp>,
    /// When an upload or a forced sync last succeeded.
    pub last_ack: Option<Timestamp>,
    /// Why replication is stalled; cleared when it works again.
    pub error: Option<(Timestamp, Error)>,
    /// Why compaction or retention last failed; cleared when they work again.
    pub maintenance_error: Option<(Timestamp, Error)>,
    /// The upload in flight: bytes of pages read so far, and in all.
    pub uploading: Option<(u64, u64)>,
    /// The newest level 9 file.
    pub snapshot: Option<Txid>,
    pub db_bytes: u64,
    /// The used part of the WAL.
    pub wal_bytes: u64,
    pub wal_bytes_total: u64,
    pub syncs: Tally,
    pub passive_checkpoints: Tally,
    pub truncate_checkpoints: Tally,
    /// Level 0 files by what retention makes of them.
    pub level0: maintain::Level0Counts,
}

/// A handle on a replicator's task. Dropping the last one ends the task with no final sync.
#[derive(Clone)]
pub struct Replicator {}

impl Replicator {
    /// Attaches at once, or as soon as the database exists.
    pub fn start(
        _settings: Settings,
        _replica: Replica,
        _clock: SharedClock,
        _lineage: Option<Arc<dyn Lineage>>,
    ) -> Self {
        todo!()
    }

    pub fn state(&self) -> State {
        todo!()
    }

    /// Returns when the first attempt to take the read lock has ended. It needs no network.
    pub async fn attached(&self) -> Result<()> {
        todo!()
    }

    /// Makes every earlier commit restorable. It fails when one attempt has; the task keeps trying.
    pub async fn sync(&self) -> Result<Synced> {
        todo!()
    }

    /// Syncs, then makes sure of a level 9 file at the newest TXID.
    pub async fn snapshot(&self) -> Result<Txid> {
        todo!()
    }

    /// Writes a new base from the live database, above a replica that was found damaged.
    pub async fn repair(&self) -> Result<Txid> {
        todo!()
    }

    /// Does the compaction, snapshot and retention that `policy` makes due now.
    pub async fn maintain(&self, _policy: maintain::Policy) -> Result<()> {
        todo!()
    }

    /// Tries a final sync once, saves the local state and closes the database.
    /// `None` means that there was no database to sync.
    pub async fn stop(&self) -> Result<Option<Txid>> {
        todo!()
    }

    /// Resolves if the replicator gives up for good.
    pub async fn halted(&self) -> Error {
        todo!()
    }
}
