//! Compaction: folding the oldest commits into the `base_*` tables, a batch in each transaction.
//!
//! A batch is first reduced in memory to its net effect, so that each row is written once. Every page
//! that a transaction touches is also replicated, so batches are as large as memory allows. SQLite
//! writes on one thread, so whatever else there is to do is done on others.

mod base_tables;
mod changes;
mod parallel;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use base::clock::Clock;
use base::{Code, Error, Result};
use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OpenFlags};

use self::base_tables::{Base, write_txns};
use self::changes::{Changes, Parsed};
use self::parallel::map_in_order;
use crate::format::Partition;
use crate::log::{CommitRow, Log};
use crate::writer::Author;

/// About how much memory the commits of a batch may take, once parsed.
pub const BATCH_BYTES: usize = 256 << 20;
const RELEASED_CHUNK_GRACE: SignedDuration = SignedDuration::from_hours(24);
/// A day longer than swamp retries a commit.
const TXN_ID_LIFE: SignedDuration = SignedDuration::from_hours(8 * 24);
const PRUNED_ROWS_MAX: i64 = 2000;
/// Holds the indexes that are filled out of order, which would otherwise spill into the WAL.
const CACHE_KIB: i64 = 48 << 10;

/// Folds all but the newest `keep` commits of the whole log, and counts them.
pub fn compact(
    log: &Log,
    author: &Author,
    keep: u64,
    batch_bytes: usize,
    clock: &dyn Clock,
) -> Result<u64> {
    if log.schema.tracks_base_changes() {
        return Err(Error::of(
            Code::CommitLogCompactionLeftToSwamp,
            "the commit log has schema 14, whose compaction is left to swamp",
        )
        .with_hint("swamp compacts it as it writes, and records the changes for its followers"));
    }
    let newest_folded = "SELECT cursor FROM commits ORDER BY cursor DESC LIMIT 1 OFFSET ?1";
    let target =
        log.number(newest_folded, [i64::try_from(keep).unwrap_or(i64::MAX)])?.unwrap_or(0) as i64;
    log.db.pragma_update(None, "cache_size", -CACHE_KIB)?;
    log.db.pragma_update(None, "temp_store", "MEMORY")?;
    let mut folded = 0;
    loop {
        let point = log.point()?;
        let batch = Batch::read(log, target, batch_bytes);
        // Another command of the same turn may be compacting too. Then this batch is out of date.
        if log.point()? != point {
            continue;
        }
        let Some(batch) = batch? else { break };
        log.write(|| {
            author.check(log)?;
            if log.point()? == point {
                folded += batch.commits;
                batch.write(log, clock.now())?;
            }
            Ok(())
        })?;
        // Freeing a million small allocations need not hold up the upload.
        match batch.point < target {
            true => drop(batch),
            false => drop(thread::spawn(move || drop(batch))),
        }
    }
    while log.write(|| author.check(log).and_then(|()| prune(log, clock.now())))? > 0 {}
    Ok(folded)
}

/// Deletes some expired txnIds and released chunks, and counts the rows.
fn prune(log: &Log, now: Timestamp) -> Result<usize> {
    let before = |age: SignedDuration| now.as_millisecond() - age.as_millis() as i64;
    let chunks = log.execute(
        "DELETE FROM released_chunks WHERE (namespace, sha256) IN
         (SELECT namespace, sha256 FROM released_chunks WHERE released_at < ?1 LIMIT ?2)",
        (before(RELEASED_CHUNK_GRACE), PRUNED_ROWS_MAX),
    )?;
    let expired: Vec<(String, String, String)> = log.rows(
        "SELECT namespace, partition, txn_id FROM compacted_txn_times WHERE committed_at < ?1
         AND (namespace, partition, txn_id) NOT IN
             (SELECT namespace, partition, txn_id FROM compaction_point_commit) LIMIT ?2",
        (before(TXN_ID_LIFE), PRUNED_ROWS_MAX),
        |row| row.try_into(),
    )?;
    for (namespace, partition, txn_id) in &expired {
        for table in ["compacted_txns", "compacted_txn_times"] {
            let sql = format!(
                "DELETE FROM {table} WHERE namespace = ?1 AND partition = ?2 AND txn_id = ?3"
            );
            log.execute(&sql, (namespace, partition, txn_id))?;
        }
    }
    Ok(chunks + expired.len())
}

/// The log's oldest commits.
struct Batch {
    partitions: BTreeMap<Partition, Vec<Parsed>>,
    commits: u64,
    /// The cursor of the last, which becomes the compaction point.
    point: i64,
}

impl Batch {
    /// `None` if no commit up to the cursor `target` is left.
    fn read(log: &Log, target: i64, enough_bytes: usize) -> Result<Option<Self>> {
        let (mut partitions, mut commits, mut point) = (BTreeMap::new(), 0, 0);
        // A page counts by its JSON until it is parsed.
        let bytes = Cell::new(0);
        let json_bytes = |page: &[CommitRow]| page.iter().map(|row| row.body.len()).sum::<usize>();
        let next_page = || {
            if bytes.get() >= enough_bytes {
                return Ok(None);
            }
            let filter = "WHERE cursor > ?1 AND cursor <= ?2 ORDER BY cursor";
            let page = log.page(filter, [point, target])?;
            let Some(last) = page.last() else { return Ok(None) };
            (point, commits) = (last.cursor as i64, commits + page.len() as u64);
            bytes.update(|bytes| bytes + json_bytes(&page));
            Ok(Some(page))
        };
        let parse = |page: Vec<CommitRow>| -> Result<(usize, Vec<_>)> {
            let parse = |row: CommitRow| Ok((Parsed::new(row.parse()?, row.cursor), row.partition));
            Ok((json_bytes(&page), page.into_iter().map(parse).collect::<Result<_>>()?))
        };
        map_in_order(next_page, parse, |page| {
            let (json_bytes, page) = page?;
            bytes.update(|bytes| bytes - json_bytes);
            for (commit, of) in page {
                bytes.update(|bytes| bytes + commit.bytes());
                partitions.entry(of).or_insert_with(Vec::new).push(commit);
            }
            Ok(())
        })?;
        Ok((commits > 0).then_some(Self { partitions, commits, point }))
    }

    /// Once the commits are deleted, only the snapshots have the high waters. They are made on a
    /// second connection, which sees the log as it was when this transaction began.
    fn write(&self, log: &Log, now: Timestamp) -> Result<()> {
        let snapshots_in = |log: &Log| -> Result<Vec<_>> {
            self.partitions.iter().map(|(of, it)| log.newer_snapshot(of, last_seq(it))).collect()
        };
        let mode: String = log.db.pragma_query_value(None, "journal_mode", |row| row.get(0))?;
        let path = log.db.path().filter(|path| mode == "wal" && !path.is_empty());
        let made_first = path.is_none().then(|| snapshots_in(log));
        let (sender, reduced) = mpsc::channel();
        let snapshots = thread::scope(|scope| {
            // One after the other, so that SQLite has a core to itself.
            let made = scope.spawn(move || {
                sender.send(self.partitions.values().map(|it| Changes::of(it)).collect()).ok();
                made_first.unwrap_or_else(|| {
                    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
                    let db = Connection::open_with_flags(path.expect("it is in WAL mode"), flags)?;
                    snapshots_in(&Log::of(&db)?)
                })
            });
            self.write_rows(log, now, reduced)?;
            made.join().unwrap_or_else(|panic| resume_unwind(panic))
        })?;
        for ((of, commits), body) in self.partitions.iter().zip(snapshots) {
            body.map_or(Ok(()), |body| log.advance_snapshot(of, last_seq(commits), &body))?;
        }
        Ok(())
    }

    /// `reduced` brings the changes of each partition.
    fn write_rows(&self, log: &Log, now: Timestamp, reduced: Receiver<Vec<Changes>>) -> Result<()> {
        let bases = self.partitions.keys().map(|of| Base::of(log, of, now));
        let bases: Vec<_> = bases.collect::<Result<_>>()?;
        let folded = || bases.iter().zip(self.partitions.values().map(Vec::as_slice));
        self.delete_commits(log)?;
        write_txns(folded(), log)?;
        let changes = reduced.recv().expect("reducing does not panic");
        folded().zip(&changes).try_for_each(|((base, commits), it)| base.write(commits, it))
    }

    fn delete_commits(&self, log: &Log) -> Result<()> {
        log.execute(
            "REPLACE INTO compaction_point_commit SELECT 1, namespace, partition, txn_id FROM commits WHERE cursor = ?1",
            [self.point],
        )?;
        log.execute("UPDATE compaction SET point = ?1", [self.point])?;
        // Deleting rows writes each page that it frees to the WAL. Emptying the table writes none.
        if log.number("SELECT count(*) FROM commits WHERE cursor > ?1", [self.point])?
            < Some(self.commits)
        {
            log.db.execute_batch(&format!(
                "CREATE TEMP TABLE kept AS SELECT * FROM commits WHERE cursor > {};
                 DELETE FROM commits; INSERT INTO commits SELECT * FROM kept; DROP TABLE kept",
                self.point
            ))?;
        } else {
            log.execute("DELETE FROM commits WHERE cursor <= ?1", [self.point])?;
        }
        Ok(())
    }
}

fn last_seq(commits: &[Parsed]) -> u64 {
    commits.last().map_or(0, |it| it.txn.seq as u64)
}
