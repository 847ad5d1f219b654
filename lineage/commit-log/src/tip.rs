//! Telling from a few rows that a log has only gained commits since it was last seen.
//!
//! Besides a commit, only a truncation or a raised high water changes a partition's versions, and
//! each leaves a gap in the cursors. So the newest commit, if no gap follows it, identifies the
//! whole state of the log, in any copy that has it.

use base::Result;
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};

use crate::format::Sha256;
use crate::log::unsigned;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tip {
    pub cursor: u64,
    /// The digest of the commit's JSON. A txnId would not do: a retry can use it in another
    /// history.
    sha256: Sha256,
}

impl Tip {
    /// The log's newest commit, if it is stored and nothing has happened since.
    pub fn of(db: &Connection) -> Result<Option<Self>> {
        Self::at(db, last_cursor_issued(db)?)
    }

    fn at(db: &Connection, cursor: u64) -> Result<Option<Self>> {
        let mut find = db.prepare_cached("SELECT body FROM commits WHERE cursor = ?1")?;
        let body: Option<String> = find.query_row([cursor as i64], |row| row.get(0)).optional()?;
        Ok(body.map(|body| Self { cursor, sha256: Sha256::of(body.as_bytes()) }))
    }

    /// Whether `db` descends from the state that this tip identifies.
    pub fn is_in(&self, db: &Connection) -> Result<bool> {
        Ok(Self::at(db, self.cursor)? == Some(*self))
    }

    /// How many commits follow this one in `db`. `None` if anything else has changed the log.
    pub fn commits_since(&self, db: &Connection) -> Result<Option<u64>> {
        if !self.is_in(db)? {
            return Ok(None);
        }
        let mut count = db.prepare_cached("SELECT count(*) FROM commits WHERE cursor > ?1")?;
        let stored = count.query_row([self.cursor as i64], |row| unsigned(row, 0))?;
        Ok((self.cursor + stored == last_cursor_issued(db)?).then_some(stored))
    }
}

fn last_cursor_issued(db: &Connection) -> Result<u64> {
    let sql = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'commits'";
    Ok(db.prepare_cached(sql)?.query_row([], |row| unsigned(row, 0))?)
}

/// Skips a cursor, which invalidates every earlier [`Tip`].
pub fn leave_gap(db: &Connection) -> Result<()> {
    db.execute("UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'commits'", [])?;
    Ok(())
}
