//! The reference counts by which swamp knows which chunks in `_blobs/` are still needed.

use std::collections::BTreeSet;

use base::Result;
use jiff::Timestamp;

use super::format::{Partition, Sha256};
use super::log::{Log, unreadable};

impl Log<'_> {
    pub fn retain_chunks(&self, of: &Partition, chunks: &BTreeSet<Sha256>) -> Result<()> {
        for chunk in chunks.iter().map(Sha256::to_string) {
            self.execute(
                "INSERT INTO chunk_refs (namespace, sha256, refs) VALUES (?1, ?2, 1)
                 ON CONFLICT DO UPDATE SET refs = refs + 1",
                (&of.namespace, &chunk),
            )?;
            if self.schema.has_chunk_partitions() {
                self.execute(
                    "INSERT INTO chunk_partitions (namespace, sha256, partition, refs)
                     VALUES (?1, ?2, ?3, 1) ON CONFLICT DO UPDATE SET refs = refs + 1",
                    (&of.namespace, &chunk, &of.key),
                )?;
            }
        }
        Ok(())
    }

    pub fn release_chunks(
        &self,
        of: &Partition,
        chunks: &BTreeSet<Sha256>,
        now: Timestamp,
    ) -> Result<()> {
        for chunk in chunks.iter().map(Sha256::to_string) {
            if self.schema.has_chunk_partitions() {
                let (row, key) = (
                    "WHERE namespace = ?1 AND sha256 = ?2 AND partition = ?3",
                    (&of.namespace, &chunk, &of.key),
                );
                self.execute(&format!("DELETE FROM chunk_partitions {row} AND refs <= 1"), key)?;
                self.execute(&format!("UPDATE chunk_partitions SET refs = refs - 1 {row}"), key)?;
            }
            let (row, key) = ("WHERE namespace = ?1 AND sha256 = ?2", (&of.namespace, &chunk));
            if self.execute(&format!("DELETE FROM chunk_refs {row} AND refs <= 1"), key)? > 0 {
                self.execute(
                    "REPLACE INTO released_chunks (namespace, sha256, released_at) VALUES (?1, ?2, ?3)",
                    (&of.namespace, &chunk, now.as_millisecond()),
                )?;
            } else if self.execute(&format!("UPDATE chunk_refs SET refs = refs - 1 {row}"), key)?
                == 0
            {
                return Err(unreadable(
                    format!("chunk {chunk} of {of}"),
                    "it is not in chunk_refs",
                ));
            }
        }
        Ok(())
    }
}
