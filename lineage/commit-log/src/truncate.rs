//! Cutting a restored log back to the head's mark, while the dropped version numbers stay spent.
//!
//! The mark is read before the sync, so even a restore to the head's TXID can hold later commits.

use base::{Code, Result};
use datastore::mark::Mark;
use jiff::Timestamp;
use rusqlite::Connection;

use crate::format::Partition;
use crate::log::{Detail, Log, NEWEST, SNAPSHOT_INTERVAL, partition_of, unsigned};
use crate::mark::{self, is_commit_log};
use crate::rules::State;
use crate::{chunk_refs, snapshot};

/// Checks that a restored database passes through `mark`, drops the commits past it, and counts them.
///
/// With none to drop it writes nothing, and neither the schema nor any commit's JSON matters.
pub fn truncate(db: &Connection, mark: &Mark, now: Timestamp) -> Result<u64> {
    if !is_commit_log(db)? {
        return if mark.cursor == 0 { Ok(0) } else { Err(mark.mismatch()) };
    }
    let point = db.query_row("SELECT point FROM compaction", [], |row| unsigned(row, 0))?;
    if point > mark.cursor {
        return Err(mark.compacted_past());
    }
    if !mark::is_held_by(mark, db)? {
        return Err(mark.mismatch());
    }
    if mark::read(db)?.cursor == mark.cursor {
        return Ok(0);
    }

    let log = Log::of(db)?;
    let dropped = log.write(|| {
        let sql = "SELECT namespace, partition, min(seq) FROM commits NOT INDEXED WHERE cursor > ?1
                   GROUP BY namespace, partition";
        let cuts =
            log.rows(sql, [mark.cursor as i64], |row| Ok((partition_of(row)?, unsigned(row, 2)?)))?;
        for (partition, first_dropped) in cuts {
            cut(&log, &partition, first_dropped.saturating_sub(1), mark, now)?;
        }
        log.execute("DELETE FROM commits WHERE cursor > ?1", [mark.cursor as i64])
    });
    dropped.map(|count| count as u64).map_err(|error| {
        match error.has_code(Code::CommitLogUnreadable) {
            true => error
                .during("cannot drop the commits past the head, so the copy was not changed")
                .with_code(Code::RestoreFailed)
                .with_hint(
                    "restore with the swamp that wrote these commits, or upgrade swamp-sidecar",
                ),
            false => error,
        }
    })
}

/// Takes one partition's head, snapshot and chunk counts back to seq `keep`.
fn cut(log: &Log, of: &Partition, keep: u64, mark: &Mark, now: Timestamp) -> Result<()> {
    let mut earlier = log.snapshot(of, Detail::Records)?;
    let later = earlier.take_if(|snapshot| snapshot.seq > keep);
    let is_compacted = log.seq_in("compacted_partitions", of)?.is_some();
    if is_compacted && later.is_some() {
        return Err(mark.compacted_past());
    }

    let mut state = log.replay(of, earlier.unwrap_or_else(|| State::empty(&of.key)), keep)?;
    let explained = state.names.clone();
    for stored in log.commits(of, keep, NEWEST) {
        let commit = stored?.parse()?;
        commit.versions().for_each(|dropped| state.retire(&dropped.name, dropped.version));
        chunk_refs::release(log, of, &commit.chunks(), now)?;
    }
    if let Some(later) = &later {
        state.inherit(later);
    }

    let delete_from = |table| {
        let sql = format!("DELETE FROM {table} WHERE namespace = ?1 AND partition = ?2");
        log.execute(&sql, (&of.namespace, &of.key))
    };
    if state.names != explained {
        log.set_snapshot(of, keep, &snapshot::encode(&state))?;
    } else if later.is_some() {
        delete_from("partition_snapshots")?;
        let regular = keep - keep % SNAPSHOT_INTERVAL;
        if regular > 0 {
            let state = log.rebuild(of, regular, Detail::Records)?;
            log.set_snapshot(of, regular, &snapshot::encode(&state))?;
        }
    }
    if keep == 0 && !is_compacted {
        return delete_from("partition_heads").map(drop);
    }
    log.set_head(of, &state)
}
