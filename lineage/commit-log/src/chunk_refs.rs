//! The reference counts by which swamp knows which chunks in `_blobs/` are still needed.

use std::collections::BTreeSet;

use base::Result;
use jiff::Timestamp;

use crate::format::{Partition, Sha256};
use crate::log::{Log, unreadable};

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
