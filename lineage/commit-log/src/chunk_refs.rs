//! The reference counts by which swamp knows which chunks in `_blobs/` are still needed.

use std::collections::BTreeSet;

use base::Result;
use jiff::Timestamp;
use rusqlite::Connection;
use serde::Deserialize;

use crate::format::{Blob, Part, Partition, Sha256};
use crate::log::{Log, unreadable};
use crate::mark::is_commit_log;

pub fn retain(log: &Log, of: &Partition, chunks: &BTreeSet<Sha256>) -> Result<()> {
    for chunk in chunks.iter().map(Sha256::to_string) {
        log.execute(
            "INSERT INTO chunk_refs (namespace, sha256, refs) VALUES (?1, ?2, 1)
             ON CONFLICT DO UPDATE SET refs = refs + 1",
            (&of.namespace, &chunk),
        )?;
        if log.schema.has_chunk_partitions() {
            log.execute(
                "INSERT INTO chunk_partitions (namespace, sha256, partition, refs)
                 VALUES (?1, ?2, ?3, 1) ON CONFLICT DO UPDATE SET refs = refs + 1",
                (&of.namespace, &chunk, &of.key),
            )?;
        }
    }
    Ok(())
}

pub fn release(log: &Log, of: &Partition, chunks: &BTreeSet<Sha256>, now: Timestamp) -> Result<()> {
    for chunk in chunks.iter().map(Sha256::to_string) {
        if log.schema.has_chunk_partitions() {
            let (row, key) = (
                "WHERE namespace = ?1 AND sha256 = ?2 AND partition = ?3",
                (&of.namespace, &chunk, &of.key),
            );
            log.execute(&format!("DELETE FROM chunk_partitions {row} AND refs <= 1"), key)?;
            log.execute(&format!("UPDATE chunk_partitions SET refs = refs - 1 {row}"), key)?;
        }
        let (row, key) = ("WHERE namespace = ?1 AND sha256 = ?2", (&of.namespace, &chunk));
        if log.execute(&format!("DELETE FROM chunk_refs {row} AND refs <= 1"), key)? > 0 {
            log.execute(
                "REPLACE INTO released_chunks (namespace, sha256, released_at) VALUES (?1, ?2, ?3)",
                (&of.namespace, &chunk, now.as_millisecond()),
            )?;
        } else if log.execute(&format!("UPDATE chunk_refs SET refs = refs - 1 {row}"), key)? == 0 {
            return Err(unreadable(format!("chunk {chunk} of {of}"), "it is not in chunk_refs"));
        }
    }
    Ok(())
}

/// Every chunk, with its namespace, that a database needs. Only a commit log needs any.
///
/// It takes the blobs from rows of any schema, and passes over JSON that it cannot read.
pub fn needed_chunks(db: &Connection) -> Result<BTreeSet<(String, Part)>> {
    #[derive(Deserialize)]
    struct Body {
        ops: Vec<Op>,
    }
    #[derive(Deserialize)]
    struct Op {
        blob: Option<Blob>,
    }

    let mut needed = BTreeSet::new();
    if !is_commit_log(db)? || !db.table_exists(None, "base_records")? {
        return Ok(needed);
    }
    let sql = r#"SELECT namespace, body FROM commits WHERE instr(body, '"blob"') UNION ALL
        SELECT namespace, '{"ops":[{"blob":' || blob || '}]}' FROM base_records WHERE blob NOT NULL"#;
    for row in db.prepare(sql)?.query_map([], |row| <(String, String)>::try_from(row))? {
        let (namespace, json) = row?;
        let ops = serde_json::from_str(&json).map_or(Vec::new(), |body: Body| body.ops);
        // Content with a legacy key may be stored under that key instead.
        let blobs = ops.into_iter().filter_map(|op| op.blob).filter(|it| it.legacy_key.is_none());
        needed.extend(blobs.flat_map(|blob| blob.pieces()).map(|part| (namespace.clone(), part)));
    }
    Ok(needed)
}
