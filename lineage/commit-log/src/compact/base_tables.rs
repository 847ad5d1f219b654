//! One partition's rows in the `base_*` and `compacted_*` tables.
//!
//! In each statement `?1` and `?2` are the namespace and the partition. An empty namespace is bound as
//! a dangling pointer, on which glibc's AVX-512 `memcmp` is very slow even for no bytes. SQLite
//! compares it at every step of a seek, so `?1 || ''` gives it a real copy.

use std::collections::BTreeSet;

use base::Result;
use jiff::Timestamp;
use rusqlite::ToSql;

use super::changes::{Changes, NameChanges, Parsed, Record, Stored};
use super::parallel::map_in_order;
use crate::format::{Partition, Sha256};
use crate::log::Log;
use crate::{chunk_refs, lookup};

const RECORDS_AT_A_TIME: usize = 1024;
/// Within one statement, SQLite appends a row without searching for its place from the root.
const ROWS_IN_A_STATEMENT: usize = 64;

/// A record's `sha256`, `inline` and `blob`.
type Columns = (String, (Option<String>, Option<String>));
type Row<'a, const N: usize> = [&'a dyn ToSql; N];
/// A record with its key, and its columns unless it is deleted.
type Encoded<'a> = (&'a (&'a str, Record<'a>), Option<Columns>);

/// Stores the txnIds of all the folded commits. They go through a temporary table, because a statement
/// copies each old page that it touches into its journal, and these rows land on pages all over.
pub fn write_txns<'a>(
    folded: impl Iterator<Item = (&'a Base<'a>, &'a [Parsed])>,
    log: &Log,
) -> Result<()> {
    log.db
        .execute_batch("CREATE TEMP TABLE folded_txns (namespace, partition, txn_id, seq, at)")?;
    folded.into_iter().try_for_each(|(base, commits)| base.list_txns(commits))?;
    Ok(log.db.execute_batch(
        "INSERT OR IGNORE INTO compacted_txns SELECT namespace, partition, txn_id, seq FROM folded_txns;
         INSERT OR IGNORE INTO compacted_txn_times SELECT namespace, partition, txn_id, at FROM folded_txns;
         DROP TABLE folded_txns",
    )?)
}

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

    fn list_txns(&self, commits: &[Parsed]) -> Result<()> {
        let rows =
            commits.iter().map(|Parsed { txn, .. }| -> Row<3> { [&txn.id, &txn.seq, &txn.at_ms] });
        self.insert("INSERT INTO folded_txns SELECT ?1 || '', ?2, * FROM ROWS", rows)
    }

    /// `changes` are those of the commits.
    pub fn write(&self, commits: &[Parsed], changes: &Changes) -> Result<()> {
        let seq = commits.last().map(|it| it.txn.seq);
        self.run("REPLACE INTO compacted_partitions VALUES (?1 || '', ?2, ?3)", &[&seq])?;
        let replaced = self.write_records(&changes.records)?;
        for (name, of_name) in &changes.names {
            self.write_name(name, of_name)?;
        }
        // After the records, so that no chunk which they keep passes through a count of 0.
        for chunks in commits.iter().map(|it| &it.chunks).chain(&replaced) {
            chunk_refs::release(self.log, self.of, chunks, self.now)?;
        }
        Ok(())
    }

    /// Returns the chunks of each content that is replaced, for the caller to release.
    fn write_records<'r>(&self, sorted: &'r [(&str, Record)]) -> Result<Vec<BTreeSet<Sha256>>> {
        let (mut parts, mut replaced) = (sorted.chunks(RECORDS_AT_A_TIME), Vec::new());
        let columns = |(it, _): &Stored| (it.sha256().to_string(), it.to_columns());
        let encode = |part: &'r [(&str, Record)]| -> Vec<Encoded<'r>> {
            part.iter().map(|it| (it, it.1.content.map(columns))).collect()
        };
        let mut write = |part: Vec<Encoded>| {
            for ((key, record), _) in &part {
                replaced.extend(self.prepare_record(key, record)?);
            }
            self.store_records(&part)?;
            self.store_files(&part)
        };
        match parts.len() {
            // Most partitions are too small to be worth any thread.
            ..=1 => write(encode(sorted))?,
            _ => map_in_order(|| Ok(parts.next()), encode, write)?,
        }
        Ok(replaced)
    }

    /// Does all but store the record's rows. Returns the chunks of the content that it had.
    fn prepare_record(&self, key: &str, record: &Record) -> Result<Option<BTreeSet<Sha256>>> {
        let replaced =
            if self.is_empty { None } else { lookup::base_record(self.log, self.of, key)? };
        match record.content {
            Some((content, _)) => chunk_refs::retain(self.log, self.of, &content.chunks())?,
            None if replaced.is_some() => {
                self.delete("base_records", "record_key = ?3", &[&key])?
            }
            None => {}
        }
        if record.put_at[0].is_none() {
            self.run(
                "UPDATE base_files SET present = 0 WHERE namespace = ?1 || '' AND owner = ?2 AND record_key = ?3",
                &[&key],
            )?;
        }
        Ok(replaced.map(|old| old.chunks()))
    }

    fn store_records(&self, records: &[Encoded]) -> Result<()> {
        let sql = match self.log.schema.has_record_access() {
            true => "REPLACE INTO base_records SELECT ?1 || '', ?2, * FROM ROWS",
            false => {
                "REPLACE INTO base_records SELECT ?1 || '', ?2, column1, column2, column3, column4 FROM ROWS"
            }
        };
        let rows = records.iter().filter_map(|((key, record), columns)| -> Option<Row<5>> {
            let ((_, access), (digest, (inline, blob))) = record.content.zip(columns.as_ref())?;
            Some([key, digest, inline, blob, access])
        });
        self.insert(sql, rows)
    }

    /// A file belongs to the partition that put it last, which may be another in this batch.
    fn store_files(&self, records: &[Encoded]) -> Result<()> {
        let rows = records.iter().filter_map(|((key, record), _)| -> Option<Row<3>> {
            Some([key, record.put_at[0].as_ref()?, if record.content.is_some() { &1 } else { &0 }])
        });
        self.insert(
            "INSERT INTO base_files SELECT ?1 || '', column1, ?2, column2, column3 FROM ROWS WHERE true
             ON CONFLICT DO UPDATE SET owner = ?2, mark = excluded.mark, present = excluded.present
             WHERE mark < excluded.mark",
            rows,
        )
    }

    fn write_name(&self, name: &str, changes: &NameChanges) -> Result<()> {
        if changes.was_hidden {
            self.delete("base_catalog", "name = ?3", &[&name])?;
        }
        let (mut written, mut listed) = (Vec::new(), Vec::new());
        for (version, metadata) in &changes.versions {
            let number = version.get() as i64;
            match metadata {
                Some(metadata) => written.push((number, metadata.json())),
                None => {
                    self.delete("base_versions", "name = ?3 AND version = ?4", &[&name, &number])?;
                    self.delete("base_catalog", "name = ?3 AND version = ?4", &[&name, &number])?;
                }
            }
            listed.extend(changes.listed.contains(version).then_some(number));
        }
        self.insert(
            "REPLACE INTO base_versions SELECT ?1 || '', ?2, * FROM ROWS",
            written.iter().map(|(number, json)| -> Row<3> { [&name, number, json] }),
        )?;
        self.insert(
            "REPLACE INTO base_catalog SELECT ?1 || '', ?2, * FROM ROWS",
            listed.iter().map(|number| -> Row<2> { [&name, number] }),
        )?;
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

    /// Runs a statement that selects from `ROWS`, until it has had all of these.
    fn insert<'v, const N: usize>(
        &self,
        sql: &str,
        rows: impl Iterator<Item = Row<'v, N>>,
    ) -> Result<()> {
        let rows = Vec::from_iter(rows);
        let mut rest = &rows[..];
        // Only two lengths, since each is another statement to prepare.
        for length in [ROWS_IN_A_STATEMENT, 1] {
            let groups = rest.chunks_exact(length);
            rest = groups.remainder();
            if groups.len() > 0 {
                let row = format!("({})", ["?"; N].join(","));
                let sql = sql.replace("ROWS", &format!("(VALUES {})", vec![row; length].join(",")));
                groups.into_iter().try_for_each(|group| self.run(&sql, group.as_flattened()))?;
            }
        }
        Ok(())
    }

    /// `values` start at `?3`.
    fn run(&self, sql: &str, values: &[&dyn ToSql]) -> Result<()> {
        let partition: [&dyn ToSql; 2] = [&self.of.namespace, &self.of.key];
        self.log.execute(sql, rusqlite::params_from_iter(partition.iter().chain(values))).map(drop)
    }
}
