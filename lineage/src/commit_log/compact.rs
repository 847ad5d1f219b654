//! Folding the oldest commits into the base tables, a short transaction at a time.
//!
//! A partition's snapshot moves past its folded commits before the first of them goes, and that is
//! what keeps its high waters. It moves once, not with each batch, or the work would be quadratic.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use sidecar::clock::Clock;
use sidecar::{Error, Result};

use super::format::{Action, Commit, Metadata, Op, Partition};
use super::log::{Log, Stored, partition_of, unsigned};
use super::writer::Author;

const CODE_LEFT_TO_SWAMP: &str = "commit_log_compaction_left_to_swamp";

const RELEASED_CHUNK_GRACE: SignedDuration = SignedDuration::from_hours(24);
/// A day longer than swamp retries a commit.
const TXN_ID_LIFE: SignedDuration = SignedDuration::from_hours(8 * 24);
const PRUNED_ROWS_MAX: i64 = 2000;

/// Folds all but the newest `keep` commits of the whole log, and counts them.
pub fn compact(log: &Log, author: &Author, keep: u64, clock: &dyn Clock) -> Result<u64> {
    if log.schema.tracks_base_changes() {
        return Err(Error::refused(
            "the commit log has schema 14, whose compaction is left to swamp; nothing was changed",
        )
        .with_code(CODE_LEFT_TO_SWAMP)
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

    let mut folded = 0;
    loop {
        let batch = log.page("WHERE cursor <= ?1 ORDER BY cursor", [target])?;
        if batch.is_empty() {
            break;
        }
        let commits = batch.iter().map(Stored::parse).collect::<Result<Vec<_>>>()?;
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
            for (stored, commit) in batch.iter().zip(&commits).filter(|(row, _)| row.cursor > point)
            {
                Fold { log, of: &stored.partition, cursor: stored.cursor as i64, now: clock.now() }
                    .commit(commit)?;
                folded += 1;
            }
            Ok(())
        })?;
    }
    while log.write(|| author.check(log).and_then(|()| prune(log, clock.now())))? > 0 {}
    Ok(folded)
}

/// Forgets some of what has been kept long enough, and counts the rows.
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

/// One commit on its way into the base.
struct Fold<'a> {
    log: &'a Log<'a>,
    of: &'a Partition,
    cursor: i64,
    now: Timestamp,
}

impl Fold<'_> {
    fn commit(&self, commit: &Commit) -> Result<()> {
        let mut last_ops = BTreeMap::new();
        for op in &commit.ops {
            match op {
                Op::Put { key, .. } => drop(last_ops.insert(key, op)),
                Op::Tombstone { key, .. } => {
                    last_ops.insert(key, op);
                    self.remove_versions(op)?;
                }
                Op::DataVersion { metadata, .. } => self.add_version(metadata)?,
                Op::Lease { .. } => {}
            }
        }
        // The commit's own references go last, so no chunk that it keeps passes through a count of 0.
        last_ops.into_iter().try_for_each(|(key, op)| self.set_record(key, op))?;
        self.log.release_chunks(self.of, &commit.chunks(), self.now)?;

        let (seq, txn_id) = (commit.seq as i64, &commit.txn_id);
        self.run("REPLACE INTO compacted_partitions VALUES (?1, ?2, ?3)", &[&seq])?;
        self.run("REPLACE INTO compacted_txns VALUES (?1, ?2, ?3, ?4)", &[txn_id, &seq])?;
        let at = commit.at.as_millisecond();
        self.run("REPLACE INTO compacted_txn_times VALUES (?1, ?2, ?3, ?4)", &[txn_id, &at])?;
        self.run("REPLACE INTO compaction_point_commit VALUES (1, ?1, ?2, ?3)", &[txn_id])?;
        self.log.execute("UPDATE compaction SET point = ?1", [self.cursor])?;
        self.log.execute("DELETE FROM commits WHERE cursor = ?1", [self.cursor]).map(drop)
    }

    fn set_record(&self, key: &str, op: &Op) -> Result<()> {
        let replaced = self.log.base_record(self.of, key)?;
        if let Op::Put { content, access, .. } = op {
            self.log.retain_chunks(self.of, &content.chunks())?;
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
        replaced.map_or(Ok(()), |old| self.log.release_chunks(self.of, &old.chunks(), self.now))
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
        // With no version it is the `latest` marker that goes: by expiry, or with the whole name.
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
