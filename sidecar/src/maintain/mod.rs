//! Compaction, snapshots and retention.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// The interval of each level from 1 upwards.
    pub levels: Vec<Duration>,
    pub snapshot_interval: Duration,
    pub snapshot_retention: Duration,
    /// Zero keeps level 0 for ever.
    pub l0_retention: Duration,
    pub l0_check_interval: Duration,
    /// False leaves deletion to the storage provider.
    pub delete: bool,
}

/// Litestream's defaults.
impl Default for Policy {
    fn default() -> Self {
        Self {
            levels: [30, 300, 3600].map(Duration::from_secs).into(),
            snapshot_interval: Duration::from_hours(24),
            snapshot_retention: Duration::from_hours(24),
            l0_retention: Duration::from_mins(5),
            l0_check_interval: Duration::from_secs(15),
            delete: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level0Counts {
    pub eligible: u64,
    pub not_compacted: u64,
    pub too_recent: u64,
}

pub use interim::*;
mod interim {
    use super::{Level0Counts, Policy};
    use crate::replica::{Catalog, FileId, FileInfo, Replica};
    use crate::{Result, Txid};
    use jiff::Timestamp;
    pub struct Compaction;
    pub enum Chore {
        Compact(Compaction),
        Snapshot,
        Delete(Vec<FileId>),
    }
    pub fn next_chore(_: &Catalog, _: &Policy, _: Timestamp, _: Option<Txid>) -> Option<Chore> {
        None
    }
    pub fn last_chore(_: &Catalog, _: &Policy, _: Timestamp, _: Option<Txid>) -> Option<Chore> {
        None
    }
    pub fn next_due(_: &Catalog, _: &Policy, _: Timestamp, _: Option<Txid>) -> Option<Timestamp> {
        None
    }
    pub fn level0_counts(_: &Catalog, _: &Policy, _: Timestamp, _: Option<Txid>) -> Level0Counts {
        Level0Counts::default()
    }
    pub async fn compact(_: &Replica, _: &Compaction) -> Result<FileInfo> {
        todo!()
    }
}
