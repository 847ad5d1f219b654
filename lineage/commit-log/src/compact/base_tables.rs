//! One partition's rows in the `base_*` and `compacted_*` tables.
//!
//! In each statement `?1` and `?2` are the namespace and the partition. An empty namespace is bound as
//! a dangling pointer, on which glibc's AVX-512 `memcmp` is very slow even for no bytes. SQLite
//! compares it at every step of a seek, so `?1 || ''` gives it a real copy.

use std::collections::BTreeSet;

use base::Result;
use jiff::Timestamp;
use rusqlite::ToSql;

use super::changes::{Changes, NameChanges, Record, Txn};
use super::parallel::map_in_order;
use crate::format::{Content, Partition, Sha256};
use crate::log::Log;
use crate::{chunk_refs, lookup};

const RECORDS_AT_A_TIME: usize = 1000;

/// A record's `sha256`, `inline` and `blob`.
type Columns = (String, (Option<String>, Option<String>));

pub struct Base<'a> {
    log: &'a Log<'a>,
    of: &'a Partition,
    /// It was never compacted, so there is no row to look up or to delete.
    is_empty: bool,
    now: Timestamp,
}

impl<'a> Base<'a> {
    pub fn of(log: &'a Log<'a>, of: &'a Partition, now: Timestamp) -> Result<Self> {
        Ok(Self { log, of, is_empty: log.seq_in("compacted_partitions", of)?.is_none(), now })
    }

    pub fn write(&self, changes: &Changes) -> Result<()> {
        self.run(
            "REPLACE INTO compacted_partitions VALUES (?1 || '', ?2, ?3)",
            &[&(changes.seq() as i64)],
        )?;
        let replaced = self.write_records(changes)?;
        for (name, of_name) in &changes.names {
            self.write_name(name, of_name)?;
        }
        // After the records, so that no chunk which they keep passes through a count of 0.
        for chunks in changes.chunks.iter().chain(&replaced) {
            chunk_refs::release(self.log, self.of, chunks, self.now)?;
        }
        // A table at a time, so that its pages stay in the processor's cache.
        for Txn { id, seq, .. } in &changes.txns {
            self.run("REPLACE INTO compacted_txns VALUES (?1 || '', ?2, ?3, ?4)", &[id, seq])?;
        }
        for Txn { id, at_ms, .. } in &changes.txns {
            self.run(
                "REPLACE INTO compacted_txn_times VALUES (?1 || '', ?2, ?3, ?4)",
                &[id, at_ms],
            )?;
        }
        Ok(())
    }

    /// Returns the chunks of each content that is replaced, for the caller to release.
    fn write_records(&self, changes: &Changes) -> Result<Vec<BTreeSet<Sha256>>> {
        let mut records = Vec::from_iter(&changes.records);
        records.sort_unstable_by_key(|&(key, _)| key);
        let (mut parts, mut replaced) = (records.chunks(RECORDS_AT_A_TIME), Vec::new());
        let columns = |(it, _): &(Content, _)| (it.sha256().to_string(), it.to_columns());
        map_in_order(
            || Ok(parts.next()),
            |part| Vec::from_iter(part.iter().map(|it| (it, it.1.content.as_ref().map(columns)))),
            |part| {
                for ((key, record), columns) in part {
                    replaced.extend(self.write_record(key, record, columns)?);
                }
                Ok(())
            },
        )?;
        Ok(replaced)
    }

    fn write_record(
        &self,
        key: &str,
        record: &Record,
        columns: Option<Columns>,
    ) -> Result<Option<BTreeSet<Sha256>>> {
        let replaced =
            if self.is_empty { None } else { lookup::base_record(self.log, self.of, key)? };
        match record.content.as_ref().zip(columns) {
            Some(((content, access), (digest, (inline, blob)))) => {
                chunk_refs::retain(self.log, self.of, &content.chunks())?;
                if self.log.schema.has_record_access() {
                    let sql = "REPLACE INTO base_records VALUES (?1 || '', ?2, ?3, ?4, ?5, ?6, ?7)";
                    self.run(sql, &[&key, &digest, &inline, &blob, access])?;
                } else {
                    let sql = "REPLACE INTO base_records VALUES (?1 || '', ?2, ?3, ?4, ?5, ?6)";
                    self.run(sql, &[&key, &digest, &inline, &blob])?;
                }
            }
            None => self.delete("base_records", "record_key = ?3", &[&key])?,
        }
        // A file belongs to the partition that put it last, which may be another in this batch.
        match record.put_at[0] {
            Some(cursor) => self.run(
                "INSERT INTO base_files VALUES (?1 || '', ?3, ?2, ?4, ?5)
                 ON CONFLICT DO UPDATE SET owner = ?2, mark = ?4, present = ?5 WHERE mark < ?4",
                &[&key, &cursor, &record.content.is_some()],
            )?,
            None => self.run(
                "UPDATE base_files SET present = 0 WHERE namespace = ?1 || '' AND owner = ?2 AND record_key = ?3",
                &[&key],
            )?,
        }
        Ok(replaced.map(|old| old.chunks()))
    }

    fn write_name(&self, name: &str, changes: &NameChanges) -> Result<()> {
        if changes.was_hidden {
            self.delete("base_catalog", "name = ?3", &[&name])?;
        }
        for (version, metadata) in &changes.versions {
            let number = version.get() as i64;
            match metadata {
                Some(metadata) => self.run(
                    "REPLACE INTO base_versions VALUES (?1 || '', ?2, ?3, ?4, ?5)",
                    &[&name, &number, &metadata.json()],
                )?,
                None => {
                    self.delete("base_versions", "name = ?3 AND version = ?4", &[&name, &number])?;
                    self.delete("base_catalog", "name = ?3 AND version = ?4", &[&name, &number])?;
                }
            }
            if changes.listed.contains(version) {
                self.run(
                    "REPLACE INTO base_catalog VALUES (?1 || '', ?2, ?3, ?4)",
                    &[&name, &number],
                )?;
            }
        }
        match &changes.renamed_to {
            Some(Some(to)) => {
                self.run("REPLACE INTO base_forwards VALUES (?1 || '', ?2, ?3, ?4)", &[&name, &to])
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
            &format!(
                "DELETE FROM {table} WHERE namespace = ?1 || '' AND partition = ?2 AND {filter}"
            ),
            values,
        )
    }

    /// `values` start at `?3`.
    fn run(&self, sql: &str, values: &[&dyn ToSql]) -> Result<()> {
        let partition: [&dyn ToSql; 2] = [&self.of.namespace, &self.of.key];
        self.log.execute(sql, rusqlite::params_from_iter(partition.iter().chain(values))).map(drop)
    }
}
