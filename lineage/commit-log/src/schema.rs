//! The schema versions that we can change, and where they differ.

use base::{Code, Error, Result};
use rusqlite::Connection;

/// `PRAGMA user_version`, from 6 to 14.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schema(i64);

impl Schema {
    pub const OLDEST: Self = Self(6);
    pub const NEWEST: Self = Self(14);

    pub fn of(db: &Connection) -> Result<Self> {
        let found: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let (code, hint) = if found > Self::NEWEST.0 {
            (
                Code::SchemaNewer,
                "upgrade swamp-sidecar, or let the swamp that wrote the log do this",
            )
        } else if found < Self::OLDEST.0 {
            (Code::CommitLogSchemaOlder, "write once with a current swamp, which migrates the log")
        } else {
            return Ok(Self(found));
        };
        let known = format!("{} to {}", Self::OLDEST.0, Self::NEWEST.0);
        let cause = format!("the commit log has schema {found}, and only {known} are understood");
        Err(Error::refused(format!("{cause}; its commits were not changed"))
            .with_code(code)
            .with_hint(hint))
    }

    pub fn has_record_access(self) -> bool {
        self.0 >= 7
    }

    pub fn has_chunk_partitions(self) -> bool {
        self.0 >= 8
    }

    pub fn has_lease_fence(self) -> bool {
        self.0 >= 12
    }

    /// Whether compaction must also record each change of the base for swamp's followers.
    pub fn tracks_base_changes(self) -> bool {
        self.0 >= 14
    }
}

/// Whether the database holds nothing of an application's, so that a log can be created in it.
pub fn is_blank(db: &Connection) -> Result<bool> {
    let sql = "SELECT user_version = 0 AND NOT EXISTS (SELECT 1 FROM sqlite_schema
                   WHERE tbl_name NOT GLOB '_litestream_*' AND tbl_name NOT GLOB 'sqlite_*')
               FROM pragma_user_version";
    Ok(db.query_row(sql, [], |row| row.get(0))?)
}

/// The tables of schema 14, which include those of every older one.
const TABLES: &str = "commits partition_heads partition_snapshots chunk_refs chunk_partitions \
    released_chunks writer_fence log_identity datastore_owner compaction compaction_point_commit \
    compacted_partitions compacted_txns compacted_txn_times base_records base_versions base_catalog \
    base_forwards base_files base_removed base_sources difference_horizons follow_state \
    staging_page_limits staged_partition staged_records staged_versions staged_catalog \
    staged_forwards staged_files";

/// Whether a log is one that we understand, with no table of an application's added to it.
pub fn has_only_known_tables(db: &Connection) -> Result<bool> {
    let sql =
        "SELECT NOT EXISTS (SELECT 1 FROM sqlite_schema WHERE tbl_name NOT GLOB '_litestream_*'
                   AND tbl_name NOT GLOB 'sqlite_*' AND NOT instr(?1, ' ' || tbl_name || ' '))
                   AND user_version <= ?2 FROM pragma_user_version";
    Ok(db.query_row(sql, (format!(" {TABLES} "), Schema::NEWEST.0), |row| row.get(0))?)
}

pub fn create(db: &Connection) -> Result<()> {
    Ok(db.execute_batch(include_str!("schema.sql"))?)
}
