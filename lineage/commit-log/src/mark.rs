//! Reading the mark, the writer fence and the claim. Each takes a few indexed rows, at any schema.

use base::{Context, Error, Result};
use datastore::contents::{Claim, RowCount, Since};
use datastore::mark::{Mark, MarkedCommit};
use rusqlite::{Connection, OptionalExtension, Row};

use crate::log::unsigned;
use crate::schema::is_blank;
use datastore::Fence;

/// The newest commit of a log. A log whose mark cannot be read is an error, never cursor 0.
pub fn read(db: &Connection) -> Result<Mark> {
    if !is_commit_log(db)? {
        return Ok(Mark::default());
    }
    // One statement, so that a compaction cannot come between the row and the point.
    let sql = "SELECT coalesce(cursor, point), namespace, partition, seq, txn_id
               FROM compaction LEFT JOIN commits ON cursor = (SELECT max(cursor) FROM commits)";
    db.query_row(sql, [], from_row).during(|| "read the mark of the commit log")
}

/// The mark, which names its commit even if compaction has deleted that row.
pub fn newest_commit(db: &Connection) -> Result<Mark> {
    let mark = read(db)?;
    if mark.commit.is_some() || !is_log_with(db, "compaction_point_commit")? {
        return Ok(mark);
    }
    let sql = "SELECT point, namespace, partition, seq, txn_id FROM compaction,
               compaction_point_commit JOIN compacted_txns USING (namespace, partition, txn_id)";
    let folded = db.query_row(sql, [], from_row).optional();
    Ok(folded.during(|| "read the last compacted commit")?.unwrap_or(mark))
}

/// The mark of an earlier moment. It names no commit if that one is not stored.
pub fn at(db: &Connection, cursor: u64) -> Result<Mark> {
    let sql = "SELECT cursor, namespace, partition, seq, txn_id FROM commits WHERE cursor = ?1";
    let stored = db.query_row(sql, [cursor as i64], from_row).optional();
    Ok(stored
        .during(|| "look for a mark in the commit log")?
        .unwrap_or(Mark { cursor, commit: None }))
}

/// From the columns cursor, namespace, partition, seq and txnId; the last four may be null.
fn from_row(row: &rusqlite::Row) -> rusqlite::Result<Mark> {
    let commit = match row.get(1)? {
        None => None,
        Some(namespace) => Some(MarkedCommit {
            namespace,
            partition: row.get(2)?,
            seq: unsigned(row, 3)?,
            txn_id: row.get(4)?,
        }),
    };
    Ok(Mark { cursor: unsigned(row, 0)?, commit })
}

/// Whether the history of `db` passes through this mark. It may go further.
pub fn is_held_by(mark: &Mark, db: &Connection) -> Result<bool> {
    if mark.cursor == 0 {
        return Ok(true);
    }
    let Some(commit) = &mark.commit else { return is_folded_in(mark, db) };
    if !is_commit_log(db)? {
        return Ok(false);
    }
    let sql = "SELECT EXISTS (SELECT 1 FROM commits WHERE cursor = ?1
                   AND namespace = ?2 AND partition = ?3 AND seq = ?4 AND txn_id = ?5)
               OR EXISTS (SELECT 1 FROM compaction, compacted_txns WHERE point >= ?1
                   AND namespace = ?2 AND partition = ?3 AND seq = ?4 AND txn_id = ?5)";
    let MarkedCommit { namespace, partition, seq, txn_id } = commit;
    let values = (mark.cursor as i64, namespace, partition, *seq as i64, txn_id);
    db.query_row(sql, values, |row| row.get(0)).during(|| "look for a mark in the commit log")
}

/// Whether `db` is compacted as far as this mark, and so may no longer know its commit.
pub fn is_folded_in(mark: &Mark, db: &Connection) -> Result<bool> {
    let sql = "SELECT point >= ?1 FROM compaction";
    let folded = || db.query_row(sql, [mark.cursor as i64], |row| row.get(0));
    Ok(is_commit_log(db)? && folded().during(|| "look for a mark in the commit log")?)
}

/// What has happened to `db` since this mark was read from it.
pub fn since(mark: &Mark, db: &Connection) -> Result<Since> {
    if read(db)?.cursor == mark.cursor {
        return Ok(Since::Nothing);
    }
    // The two cases in which `truncate` finds the log compacted past a mark.
    let sql = "SELECT point > ?1 OR EXISTS (
                   SELECT 1 FROM commits CROSS JOIN partition_snapshots AS snapshot
                       USING (namespace, partition)
                   JOIN compacted_partitions USING (namespace, partition)
                   WHERE cursor > ?1 AND snapshot.seq >= commits.seq)
               FROM compaction";
    let folded = has_tables(db, &["partition_snapshots", "compacted_partitions"])?
        && db
            .query_row(sql, [mark.cursor as i64], |row| row.get(0))
            .during(|| "look past a mark in the commit log")?;
    Ok(if folded { Since::Compaction } else { Since::Commits })
}

pub fn row_count(db: &Connection, earlier: Option<RowCount>) -> Result<RowCount> {
    let point = db.query_row("SELECT point FROM compaction", [], |row| unsigned(row, 0))?;
    // One statement, so that the counts and the cursor are of one state.
    let count = |after: i64, others: &str| {
        let sql = format!(
            "SELECT (SELECT count(*) FROM commits {}), {others}, (SELECT max(cursor) FROM commits)",
            if after > point as i64 { format!("WHERE cursor > {after}") } else { String::new() }
        );
        let read = |row: &Row| {
            let (commits, newest) = (unsigned(row, 0)?, row.get::<_, Option<i64>>(2)?);
            // A row that is put back into a gap would go uncounted.
            let cursor = newest.filter(|&newest| newest.checked_sub(after) == Some(commits as i64));
            Ok(RowCount { point, rows: commits + unsigned(row, 1)?, cursor })
        };
        Result::<_>::Ok(db.query_row(&sql, [], read)?)
    };
    if let Some(RowCount { cursor: Some(last), rows, .. }) = earlier.filter(|it| it.point == point)
    {
        let now = count(last, &rows.to_string())?;
        if now.cursor.is_some() {
            return Ok(now);
        }
    }
    let has_base = has_tables(db, &["base_records"])?;
    count(point as i64, if has_base { "(SELECT count(*) FROM base_records)" } else { "0" })
}

/// Whether a log that goes on from `old` has lost some of its rows, other than by compaction.
pub fn lacks_rows_of(db: &Connection, old: &Connection) -> Result<bool> {
    Ok(is_held_by(&read(old)?, db)?
        && row_count(db, None)?.is_below(row_count(db, Some(row_count(old, None)?))?))
}

fn has_tables(db: &Connection, tables: &[&str]) -> Result<bool> {
    let sql = "SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?1";
    let mut find = db.prepare_cached(sql)?;
    for table in tables {
        if !find.exists([table])? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub fn is_commit_log(db: &Connection) -> Result<bool> {
    has_tables(db, &["commits", "partition_heads", "compaction"])
}

/// Whether it is an application's database: neither a commit log nor blank.
pub fn is_other_database(db: &Connection) -> Result<bool> {
    // In this order, a log that another process creates between the two queries counts as a log.
    Ok(!is_blank(db)? && !is_commit_log(db)?)
}

fn is_log_with(db: &Connection, table: &str) -> Result<bool> {
    Ok(has_tables(db, &[table])? && is_commit_log(db)?)
}

/// The highest fence that has written this log. Any other database has none.
pub fn writer_fence(db: &Connection) -> Result<Option<Fence>> {
    if !is_log_with(db, "writer_fence")? {
        return Ok(None);
    }
    let fence = db.query_row("SELECT fence FROM writer_fence", [], |row| unsigned(row, 0));
    let fence = fence.optional().during(|| "read the writer fence")?.filter(|&fence| fence > 0);
    fence
        .map(Fence::try_from)
        .transpose()
        .map_err(|error| Error::damaged(error).during("writer_fence"))
}

/// Makes the log refuse writers below `fence`. Any other database is left alone.
pub fn raise_writer_fence(db: &Connection, fence: Fence) -> Result<()> {
    if is_log_with(db, "writer_fence")? {
        let sql = "INSERT INTO writer_fence (id, fence) VALUES (1, ?1)
                   ON CONFLICT (id) DO UPDATE SET fence = ?1 WHERE fence < ?1";
        db.execute(sql, [fence.get() as i64]).during(|| "raise the writer fence")?;
    }
    Ok(())
}

pub fn claim(db: &Connection) -> Result<Option<Claim>> {
    if !is_log_with(db, "datastore_owner")? {
        return Ok(None);
    }
    db.query_row("SELECT address, claimed_at FROM datastore_owner", [], |row| {
        Ok(Claim { address: row.get(0)?, claimed_at: row.get(1)? })
    })
    .optional()
    .during(|| "read the datastore's claim")
}
