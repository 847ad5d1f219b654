//! Finding records and metadata: in the stored commits, or else in the `base_*` tables.

use std::fmt::Display;

use base::Result;
use rusqlite::Row;
use serde_json::value::RawValue;

use crate::format::{Content, Metadata, Op, Partition};
use crate::log::{Log, unreadable, unsigned};

const BASE_PAGE_ROWS: i64 = 2000;

/// The newest stored op on `key` for which `pick` returns a value.
fn newest_op<T>(
    log: &Log,
    of: &Partition,
    key: &str,
    pick: impl Fn(Op) -> Option<T>,
) -> Result<Option<T>> {
    // Let SQLite skip commits that lack the key. Search only for its tail, which JSON never
    // escapes.
    let is_escapable = |c: char| !c.is_ascii() || c.is_ascii_control() || c == '"';
    let needle = key.rsplit(is_escapable).next().unwrap_or_default();
    let filter = "WHERE namespace = ?1 AND partition = ?2 AND seq < ?3 AND instr(body, ?4)
                  ORDER BY seq DESC LIMIT 1";
    let mut before = i64::MAX;
    while let Some(stored) = log.page(filter, (&of.namespace, &of.key, before, needle))?.pop() {
        let ops = stored.parse()?.ops.into_iter().rev();
        if let Some(found) = ops.filter(|op| op.key() == Some(key)).find_map(&pick) {
            return Ok(Some(found));
        }
        before = stored.seq as i64;
    }
    Ok(None)
}

pub fn record(log: &Log, of: &Partition, key: &str) -> Result<Option<Content>> {
    let stored = newest_op(log, of, key, |op| match op {
        Op::Put { content, .. } => Some(Some(content)),
        Op::Tombstone { .. } => Some(None),
        _ => None,
    })?;
    stored.map_or_else(|| base_record(log, of, key), Ok)
}

pub fn base_record(log: &Log, of: &Partition, key: &str) -> Result<Option<Content>> {
    let sql = "SELECT record_key, sha256, inline, blob FROM base_records
               WHERE namespace = ?1 AND partition = ?2 AND record_key = ?3";
    let row = log.rows(sql, (&of.namespace, &of.key, key), base_columns)?.pop();
    row.map(|row| base_content(of, row)).transpose()
}

/// The metadata of a live version, whose `metadata.yaml` is at `key`.
pub fn metadata(
    log: &Log,
    of: &Partition,
    key: &str,
    (name, version): (&str, u64),
) -> Result<Option<Metadata>> {
    let stored = newest_op(log, of, key, |op| match op {
        Op::DataVersion { metadata, .. } => Some(metadata),
        _ => None,
    })?;
    if stored.is_some() {
        return Ok(stored);
    }
    let sql = "SELECT metadata FROM base_versions
               WHERE namespace = ?1 AND partition = ?2 AND name = ?3 AND version = ?4";
    let json = log.rows(sql, (&of.namespace, &of.key, name, version as i64), |row| row.get(0));
    json?.pop().map(|json| base_metadata(of, (name, version), json)).transpose()
}

pub fn each_base_record(
    log: &Log,
    of: &Partition,
    mut visit: impl FnMut(String, Content),
) -> Result<()> {
    let sql = "SELECT record_key, sha256, inline, blob FROM base_records
               WHERE namespace = ?1 AND partition = ?2 AND record_key > ?3
               ORDER BY record_key LIMIT ?4";
    let mut after = String::new();
    loop {
        let page = log.rows(sql, (&of.namespace, &of.key, &after, BASE_PAGE_ROWS), base_columns)?;
        let Some((last, ..)) = page.last() else { return Ok(()) };
        after = last.clone();
        for row in page {
            visit(row.0.clone(), base_content(of, row)?);
        }
    }
}

pub fn each_base_version(log: &Log, of: &Partition, mut visit: impl FnMut(Metadata)) -> Result<()> {
    let sql = "SELECT name, version, metadata FROM base_versions
               WHERE namespace = ?1 AND partition = ?2 AND (name, version) > (?3, ?4)
               ORDER BY name, version LIMIT ?5";
    let mut after = (String::new(), 0);
    loop {
        let values = (&of.namespace, &of.key, &after.0, after.1 as i64, BASE_PAGE_ROWS);
        let page: Vec<(String, _, _)> =
            log.rows(sql, values, |row| Ok((row.get(0)?, unsigned(row, 1)?, row.get(2)?)))?;
        if page.is_empty() {
            return Ok(());
        }
        for (name, version, json) in page {
            visit(base_metadata(of, (&name, version), json)?);
            after = (name, version);
        }
    }
}

type BaseColumns = (String, String, Option<String>, Option<String>);

fn base_columns(row: &Row) -> rusqlite::Result<BaseColumns> {
    row.try_into()
}

fn base_content(of: &Partition, (key, sha256, inline, blob): BaseColumns) -> Result<Content> {
    let blob = blob.map(|json| serde_json::from_str(&json)).transpose();
    blob.map_err(|error| error.to_string())
        .and_then(|blob| Ok(Content::from_fields(inline.as_deref(), blob)?))
        .and_then(|content| match content.sha256().to_string() == sha256 {
            true => Ok(content),
            false => Err("it does not match its digest".into()),
        })
        .map_err(|cause| unreadable(format!("a base record of {of}"), format!("{key}: {cause}")))
}

fn base_metadata(of: &Partition, row: (&str, u64), json: String) -> Result<Metadata> {
    let damage = |cause: &dyn Display| unreadable(format!("a base version of {of}"), cause);
    let metadata =
        RawValue::from_string(json).and_then(Metadata::try_from).map_err(|cause| damage(&cause))?;
    if (metadata.name.as_str(), metadata.version.get()) != row {
        return Err(damage(&"its metadata and its row name different versions"));
    }
    Ok(metadata)
}
