//! Compaction: folding the oldest commits into the `base_*` tables, a batch in each transaction.
//!
//! Only a partition's snapshot keeps its high waters, so it is moved past all the commits to be
//! folded before the first of them is deleted. Moving it with each batch would be quadratic.

use std::collections::{BTreeMap, BTreeSet};

use base::clock::Clock;
use base::{Code, Error, Result};
use jiff::{SignedDuration, Timestamp};

use crate::format::{Action, Commit, Metadata, Op, Partition};
use crate::log::{CommitRow, Log, partition_of, unsigned};
use crate::writer::Author;
use crate::{chunk_refs, lookup};

const RELEASED_CHUNK_GRACE: SignedDuration = SignedDuration::from_hours(24);
/// A day longer than swamp retries a commit.
const TXN_ID_LIFE: SignedDuration = SignedDuration::from_hours(8 * 24);
const PRUNED_ROWS_MAX: i64 = 2000;
/// A commit's rows go to some ten scattered pages, by name and by txnId, and each transaction
/// writes and replicates its pages anew. So the larger the tables, the more commits must share one:
/// a batch is this fraction of the database.
const BATCHES_IN_A_DATABASE: u64 = 50;
const BATCH_BYTES_MAX: u64 = 16 << 20;
/// Holds the pages of a batch, which would otherwise spill into the WAL again and again.
const CACHE_KIB: i64 = 96 << 10;

/// Folds all but the newest `keep` commits of the whole log, and counts them.
pub fn compact(log: &Log, author: &Author, keep: u64, clock: &dyn Clock) -> Result<u64> {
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
    let mut unsaved: BTreeMap<Partition, u64> = BTreeMap::from_iter(log.rows(
        "SELECT namespace, partition, max(seq) FROM commits WHERE +cursor <= ?1
         GROUP BY namespace, partition",
        [target],
        |row| Ok((partition_of(row)?, unsigned(row, 2)?)),
    )?);

    log.db.pragma_update(None, "cache_size", -CACHE_KIB)?;
    let size =
        log.number("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size", [])?;
    let batch_bytes = (size.unwrap_or(0) / BATCHES_IN_A_DATABASE).min(BATCH_BYTES_MAX);
    let mut folded = 0;
    loop {
        let batch = oldest(log, target, batch_bytes)?;
        if batch.is_empty() {
            break;
        }
        let commits = batch.iter().map(CommitRow::parse).collect::<Result<Vec<_>>>()?;
        let mut snapshots = Vec::new();
        for (of, seq) in batch.iter().filter_map(|stored| unsaved.remove_entry(&stored.partition)) {
            snapshots.extend(log.newer_snapshot(&of, seq)?.map(|body| (of, seq, body)));
        }
        log.write(|| {
            author.check(log)?;
            snapshots
                .iter()
                .try_for_each(|(of, seq, body)| log.advance_snapshot(of, *seq, body))?;
            // Another command inside the same turn may have folded some of them meanwhile.
            let point = log.point()?;
            let done = batch.partition_point(|stored| stored.cursor <= point);
            folded += (batch.len() - done) as u64;
            fold(log, &batch[done..], &commits[done..], clock.now())
        })?;
    }
    while log.write(|| author.check(log).and_then(|()| prune(log, clock.now())))? > 0 {}
    Ok(folded)
}

/// The next batch of the commits up to cursor `target`.
fn oldest(log: &Log, target: i64, enough_bytes: u64) -> Result<Vec<CommitRow>> {
    let (mut batch, mut bytes) = (Vec::<CommitRow>::new(), 0);
    while bytes <= enough_bytes {
        let after = batch.last().map_or(0, |last| last.cursor as i64);
        let page =
            log.page("WHERE cursor > ?1 AND cursor <= ?2 ORDER BY cursor", [after, target])?;
        if page.is_empty() {
            break;
        }
        bytes += page.iter().map(|stored| stored.body.len() as u64).sum::<u64>();
        batch.extend(page);
    }
    Ok(batch)
}

/// Folds the log's oldest commits, and moves the point to the last of them.
///
/// Each table is visited in the order of its keys. The sorts are stable, so the ops on one record
/// or one name keep their order.
fn fold(log: &Log, batch: &[CommitRow], commits: &[Commit], now: Timestamp) -> Result<()> {
    let folds = batch.iter().zip(commits).map(|(stored, commit)| Fold {
        log,
        of: &stored.partition,
        cursor: stored.cursor as i64,
        commit,
        now,
    });
    let folds: Vec<_> = folds.collect();
    let Some(last) = folds.last() else { return Ok(()) };

    let mut records: Vec<_> = folds.iter().flat_map(Fold::records).collect();
    records.sort_by_key(|&(_, key, _)| key);
    records.into_iter().try_for_each(|(fold, key, op)| fold.set_record(key, op))?;

    let mut versions: Vec<_> = folds.iter().flat_map(Fold::versions).collect();
    versions.sort_by_key(|&(_, name, _)| name);
    versions.into_iter().try_for_each(|(fold, _, op)| match op {
        Op::DataVersion { metadata, .. } => fold.add_version(metadata),
        tombstone => fold.remove_versions(tombstone),
    })?;

    // After the records, so that no chunk which they keep passes through a count of 0.
    let mut by_txn_id: Vec<_> = folds.iter().collect();
    by_txn_id.sort_by_key(|fold| &fold.commit.txn_id);
    by_txn_id.into_iter().try_for_each(Fold::retire)?;

    let mut seen = BTreeSet::new();
    for fold in folds.iter().rev().filter(|fold| seen.insert(fold.of)) {
        fold.run("REPLACE INTO compacted_partitions VALUES (?1, ?2, ?3)", &[&fold.seq()])?;
    }
    last.run(
        "REPLACE INTO compaction_point_commit VALUES (1, ?1, ?2, ?3)",
        &[&last.commit.txn_id],
    )?;
    log.execute("UPDATE compaction SET point = ?1", [last.cursor]).map(drop)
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

/// One commit being folded.
struct Fold<'a> {
    log: &'a Log<'a>,
    of: &'a Partition,
    cursor: i64,
    commit: &'a Commit,
    now: Timestamp,
}

impl Fold<'_> {
    fn seq(&self) -> i64 {
        self.commit.seq as i64
    }

    /// The last op on each record, with its key.
    fn records(&self) -> impl Iterator<Item = (&Self, &str, &Op)> {
        let mut seen = BTreeSet::new();
        self.commit.ops.iter().rev().filter_map(move |op| match op {
            Op::Put { key, .. } | Op::Tombstone { key, .. } => {
                seen.insert(key).then_some((self, key.as_str(), op))
            }
            Op::DataVersion { .. } | Op::Lease { .. } => None,
        })
    }

    /// The ops that may add or remove a version, with its name.
    fn versions(&self) -> impl Iterator<Item = (&Self, &str, &Op)> {
        self.commit.ops.iter().filter_map(move |op| match op {
            Op::DataVersion { metadata, .. } => Some((self, metadata.name.as_str(), op)),
            Op::Tombstone { .. } => Some((self, op.data_intent()?.name.as_str(), op)),
            Op::Put { .. } | Op::Lease { .. } => None,
        })
    }

    /// Deletes the commit, releases its chunks, and records its txnId so that a retry is
    /// recognised.
    fn retire(&self) -> Result<()> {
        chunk_refs::release(self.log, self.of, &self.commit.chunks(), self.now)?;
        let (txn_id, at) = (&self.commit.txn_id, self.commit.at.as_millisecond());
        self.run("REPLACE INTO compacted_txns VALUES (?1, ?2, ?3, ?4)", &[txn_id, &self.seq()])?;
        self.run("REPLACE INTO compacted_txn_times VALUES (?1, ?2, ?3, ?4)", &[txn_id, &at])?;
        self.log.execute("DELETE FROM commits WHERE cursor = ?1", [self.cursor]).map(drop)
    }

    fn set_record(&self, key: &str, op: &Op) -> Result<()> {
        let replaced = lookup::base_record(self.log, self.of, key)?;
        if let Op::Put { content, access, .. } = op {
            chunk_refs::retain(self.log, self.of, &content.chunks())?;
            let (digest, (inline, blob)) = (content.sha256().to_string(), content.to_columns());
            if self.log.schema.has_record_access() {
                let sql = "REPLACE INTO base_records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)";
                self.run(sql, &[&key, &digest, &inline, &blob, access])?;
            } else {
                let sql = "REPLACE INTO base_records VALUES (?1, ?2, ?3, ?4, ?5, ?6)";
                self.run(sql, &[&key, &digest, &inline, &blob])?;
            }
            self.run("REPLACE INTO base_files VALUES (?1, ?3, ?2, ?4, 1)", &[&key, &self.cursor])?;
        } else {
            self.delete("base_records", "record_key = ?3", &[&key])?;
            let sql = "UPDATE base_files SET present = 0
                       WHERE namespace = ?1 AND owner = ?2 AND record_key = ?3";
            self.run(sql, &[&key])?;
        }
        replaced
            .map_or(Ok(()), |old| chunk_refs::release(self.log, self.of, &old.chunks(), self.now))
    }

    fn add_version(&self, metadata: &Metadata) -> Result<()> {
        let (name, version) = (&metadata.name, metadata.version.get() as i64);
        let sql = "REPLACE INTO base_versions VALUES (?1, ?2, ?3, ?4, ?5)";
        self.run(sql, &[name, &version, &metadata.json()])?;
        if let Some(new_name) = &metadata.renamed_to {
            self.delete("base_catalog", "name = ?3", &[name])?;
            return self
                .run("REPLACE INTO base_forwards VALUES (?1, ?2, ?3, ?4)", &[name, new_name]);
        }
        self.delete("base_forwards", "name = ?3", &[name])?;
        self.run("REPLACE INTO base_catalog VALUES (?1, ?2, ?3, ?4)", &[name, &version])
    }

    fn remove_versions(&self, tombstone: &Op) -> Result<()> {
        if let Some((name, version)) = tombstone.deletes() {
            let version = version.get() as i64;
            self.delete("base_versions", "name = ?3 AND version = ?4", &[&name, &version])?;
            return self.delete("base_catalog", "name = ?3 AND version = ?4", &[&name, &version]);
        }
        // A tombstone with no version removes the `latest` record: the name expired or was deleted.
        match tombstone.data_intent() {
            Some(intent) if intent.kind == Action::Gc => {
                self.delete("base_catalog", "name = ?3", &[&intent.name])
            }
            Some(intent) if intent.kind == Action::Delete => {
                self.delete("base_forwards", "name = ?3", &[&intent.name])
            }
            _ => Ok(()),
        }
    }

    fn delete(&self, table: &str, filter: &str, values: &[&dyn rusqlite::ToSql]) -> Result<()> {
        self.run(
            &format!("DELETE FROM {table} WHERE namespace = ?1 AND partition = ?2 AND {filter}"),
            values,
        )
    }

    /// `?1` and `?2` are the namespace and the partition; `values` start at `?3`.
    fn run(&self, sql: &str, values: &[&dyn rusqlite::ToSql]) -> Result<()> {
        let partition: [&dyn rusqlite::ToSql; 2] = [&self.of.namespace, &self.of.key];
        self.log.execute(sql, rusqlite::params_from_iter(partition.iter().chain(values))).map(drop)
    }
}
