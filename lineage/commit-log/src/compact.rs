//! Compaction: folding the oldest commits into the `base_*` tables, a batch in each transaction.
//!
//! A batch is first reduced in memory to its net effect, so that each row is written once. Every page
//! that a transaction touches is also replicated, so batches are as large as memory allows.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use base::clock::Clock;
use base::{Code, Error, Result};
use jiff::{SignedDuration, Timestamp};
use rusqlite::ToSql;

use crate::format::{Action, Commit, Content, Metadata, Op, Partition, Sha256, Version};
use crate::log::Log;
use crate::writer::Author;
use crate::{chunk_refs, lookup};

/// Of commits' JSON. The net effect of a batch takes up to about as much memory.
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

/// The net effect of the log's oldest commits.
struct Batch {
    partitions: BTreeMap<Partition, Changes>,
    commits: u64,
    /// The cursor of the last, which becomes the compaction point.
    point: i64,
}

/// The net effect of some commits on one partition.
#[derive(Default)]
struct Changes {
    records: HashMap<String, Record>,
    names: BTreeMap<String, NameChanges>,
    /// The txnId, the seq and the time in milliseconds of each commit.
    txns: Vec<(String, i64, i64)>,
    /// The chunks of each commit that has any.
    chunks: Vec<BTreeSet<Sha256>>,
    /// The partition's state after them, unless its stored snapshot is that far already.
    snapshot: Option<String>,
}

#[derive(Default)]
struct Record {
    /// With its `access`. `None` if the last op is a tombstone.
    content: Option<(Content, Option<String>)>,
    /// The cursors of the last two commits that put it, the newest first.
    put_at: [Option<i64>; 2],
}

#[derive(Default)]
struct NameChanges {
    /// The metadata of each version that was written, or `None` if it was deleted.
    versions: BTreeMap<Version, Option<Metadata>>,
    /// A rename or an expiry has taken all earlier versions out of the catalog.
    was_hidden: bool,
    /// The versions to add to the catalog.
    listed: BTreeSet<Version>,
    /// `None` if the name's row in `base_forwards` stays as it is.
    renamed_to: Option<Option<String>>,
}

impl Batch {
    /// `None` if no commit up to the cursor `target` is left.
    fn read(log: &Log, target: i64, enough_bytes: usize) -> Result<Option<Self>> {
        let (mut batch, mut bytes) =
            (Self { partitions: BTreeMap::new(), commits: 0, point: 0 }, 0);
        while bytes < enough_bytes {
            let page = log.page(
                "WHERE cursor > ?1 AND cursor <= ?2 ORDER BY cursor",
                [batch.point, target],
            )?;
            if page.is_empty() {
                break;
            }
            for row in page {
                (batch.point, batch.commits) = (row.cursor as i64, batch.commits + 1);
                bytes += row.body.len();
                let commit = row.parse()?;
                batch.partitions.entry(row.partition).or_default().add(commit, batch.point);
            }
        }
        // Once the commits are deleted, only the snapshot has the high waters.
        for (of, changes) in &mut batch.partitions {
            changes.snapshot = log.newer_snapshot(of, changes.seq() as u64)?;
        }
        Ok((batch.commits > 0).then_some(batch))
    }

    fn write(self, log: &Log, now: Timestamp) -> Result<()> {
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
        for (of, changes) in self.partitions {
            let is_empty = log.seq_in("compacted_partitions", &of)?.is_none();
            Base { log, of: &of, is_empty, now }.write(changes)?;
        }
        Ok(())
    }
}

impl Changes {
    fn seq(&self) -> i64 {
        self.txns.last().map_or(0, |&(_, seq, _)| seq)
    }

    fn add(&mut self, commit: Commit, cursor: i64) {
        self.chunks.extend(Some(commit.chunks()).filter(|chunks| !chunks.is_empty()));
        self.txns.push((commit.txn_id, commit.seq as i64, commit.at.as_millisecond()));
        for op in commit.ops {
            if let (Op::Tombstone { .. }, Some(intent)) = (&op, op.data_intent()) {
                self.names
                    .entry(intent.name.clone())
                    .or_default()
                    .remove(intent.kind, intent.version);
            }
            match op {
                Op::Put { key, content, access, .. } => {
                    let record = self.records.entry(key).or_default();
                    record.content = Some((content, access));
                    if record.put_at[0] != Some(cursor) {
                        record.put_at = [Some(cursor), record.put_at[0]];
                    }
                }
                Op::Tombstone { key, .. } => {
                    let record = self.records.entry(key).or_default();
                    record.content = None;
                    // Only a commit's last op on a key counts.
                    if record.put_at[0] == Some(cursor) {
                        record.put_at[0] = record.put_at[1];
                    }
                }
                Op::DataVersion { metadata, .. } => {
                    self.names.entry(metadata.name.clone()).or_default().add(metadata);
                }
                Op::Lease { .. } => {}
            }
        }
    }
}

impl NameChanges {
    fn add(&mut self, metadata: Metadata) {
        match metadata.renamed_to {
            Some(_) => self.hide(),
            None => self.listed.extend([metadata.version]),
        }
        self.renamed_to = Some(metadata.renamed_to.clone());
        self.versions.insert(metadata.version, Some(metadata));
    }

    /// A tombstone with no version removes the `latest` record: the name expired or was deleted.
    fn remove(&mut self, action: Action, version: Option<Version>) {
        match (action, version) {
            (Action::Gc | Action::Delete, Some(version)) => {
                self.versions.insert(version, None);
                self.listed.remove(&version);
            }
            (Action::Gc, None) => self.hide(),
            (Action::Delete, None) => self.renamed_to = Some(None),
            _ => {}
        }
    }

    fn hide(&mut self) {
        self.was_hidden = true;
        self.listed.clear();
    }
}

/// One partition's rows in the `base_*` and `compacted_*` tables.
struct Base<'a> {
    log: &'a Log<'a>,
    of: &'a Partition,
    /// It was never compacted, so there is no row to look up or to delete.
    is_empty: bool,
    now: Timestamp,
}

impl Base<'_> {
    fn write(&self, mut changes: Changes) -> Result<()> {
        let seq = changes.seq();
        if let Some(body) = &changes.snapshot {
            self.log.advance_snapshot(self.of, seq as u64, body)?;
        }
        self.run("REPLACE INTO compacted_partitions VALUES (?1, ?2, ?3)", &[&seq])?;
        let mut records = Vec::from_iter(&changes.records);
        records.sort_unstable_by_key(|&(key, _)| key);
        for (key, record) in records {
            changes.chunks.extend(self.write_record(key, record)?);
        }
        for (name, of_name) in changes.names {
            self.write_name(&name, of_name)?;
        }
        // After the records, so that no chunk which they keep passes through a count of 0.
        for chunks in &changes.chunks {
            chunk_refs::release(self.log, self.of, chunks, self.now)?;
        }
        changes.txns.sort_unstable();
        for (txn_id, seq, at) in &changes.txns {
            self.run("REPLACE INTO compacted_txns VALUES (?1, ?2, ?3, ?4)", &[txn_id, seq])?;
            self.run("REPLACE INTO compacted_txn_times VALUES (?1, ?2, ?3, ?4)", &[txn_id, at])?;
        }
        Ok(())
    }

    /// Returns the chunks of the content that it replaces, for the caller to release.
    fn write_record(&self, key: &str, record: &Record) -> Result<Option<BTreeSet<Sha256>>> {
        let replaced =
            if self.is_empty { None } else { lookup::base_record(self.log, self.of, key)? };
        match &record.content {
            Some((content, access)) => {
                chunk_refs::retain(self.log, self.of, &content.chunks())?;
                let (digest, (inline, blob)) = (content.sha256().to_string(), content.to_columns());
                if self.log.schema.has_record_access() {
                    let sql = "REPLACE INTO base_records VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)";
                    self.run(sql, &[&key, &digest, &inline, &blob, access])?;
                } else {
                    let sql = "REPLACE INTO base_records VALUES (?1, ?2, ?3, ?4, ?5, ?6)";
                    self.run(sql, &[&key, &digest, &inline, &blob])?;
                }
            }
            None => self.delete("base_records", "record_key = ?3", &[&key])?,
        }
        // A file belongs to the partition that put it last, which may be another in this batch.
        match record.put_at[0] {
            Some(cursor) => self.run(
                "INSERT INTO base_files VALUES (?1, ?3, ?2, ?4, ?5)
                 ON CONFLICT DO UPDATE SET owner = ?2, mark = ?4, present = ?5 WHERE mark < ?4",
                &[&key, &cursor, &record.content.is_some()],
            )?,
            None => self.run(
                "UPDATE base_files SET present = 0 WHERE namespace = ?1 AND owner = ?2 AND record_key = ?3",
                &[&key],
            )?,
        }
        Ok(replaced.map(|old| old.chunks()))
    }

    fn write_name(&self, name: &str, changes: NameChanges) -> Result<()> {
        if changes.was_hidden {
            self.delete("base_catalog", "name = ?3", &[&name])?;
        }
        for (version, metadata) in &changes.versions {
            let number = version.get() as i64;
            match metadata {
                Some(metadata) => self.run(
                    "REPLACE INTO base_versions VALUES (?1, ?2, ?3, ?4, ?5)",
                    &[&name, &number, &metadata.json()],
                )?,
                None => {
                    self.delete("base_versions", "name = ?3 AND version = ?4", &[&name, &number])?;
                    self.delete("base_catalog", "name = ?3 AND version = ?4", &[&name, &number])?;
                }
            }
            if changes.listed.contains(version) {
                self.run("REPLACE INTO base_catalog VALUES (?1, ?2, ?3, ?4)", &[&name, &number])?;
            }
        }
        match changes.renamed_to {
            Some(Some(to)) => {
                self.run("REPLACE INTO base_forwards VALUES (?1, ?2, ?3, ?4)", &[&name, &to])
            }
            Some(None) => self.delete("base_forwards", "name = ?3", &[&name]),
            None => Ok(()),
        }
    }

    fn delete(&self, table: &str, filter: &str, values: &[&dyn ToSql]) -> Result<()> {
        if self.is_empty {
            return Ok(());
        }
        self.run(
            &format!("DELETE FROM {table} WHERE namespace = ?1 AND partition = ?2 AND {filter}"),
            values,
        )
    }

    /// `?1` and `?2` are the namespace and the partition; `values` start at `?3`.
    fn run(&self, sql: &str, values: &[&dyn ToSql]) -> Result<()> {
        let partition: [&dyn ToSql; 2] = [&self.of.namespace, &self.of.key];
        // An empty namespace is bound as a dangling pointer, on which glibc's AVX-512 `memcmp` is very
        // slow even for no bytes. SQLite compares it at every step of a seek, so it gets a real copy.
        let sql = sql.replace("?1", "(?1 || '')");
        self.log.execute(&sql, rusqlite::params_from_iter(partition.iter().chain(values))).map(drop)
    }
}
