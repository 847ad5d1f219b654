//! All that one partition holds.

use std::collections::BTreeMap;

use base::Result;
use serde_json::Value;

use crate::format::{Content, Intent, Metadata, Op, Partition, Version};
use crate::log::{Detail, Log, NEWEST};
use crate::lookup;
use crate::rules::Name;

#[derive(Clone)]
pub struct Record {
    pub content: Content,
    pub access: Option<String>,
}

#[derive(Default)]
pub struct Holdings {
    pub names: BTreeMap<String, Name>,
    /// The newest of each version, live or not.
    pub metadata: BTreeMap<(String, Version), Metadata>,
    pub records: BTreeMap<String, Record>,
    /// Of the newest stored op on each key, unless that is about data.
    pub intents: BTreeMap<String, Value>,
}

impl Holdings {
    pub fn of(log: &Log, of: &Partition) -> Result<Self> {
        let mut all = Self { names: log.current(of, Detail::Versions)?.names, ..Self::default() };
        lookup::each_base_record(log, of, |key, content| {
            all.records.insert(key, Record { content, access: None });
        })?;
        if log.schema.has_record_access() {
            let sql = "SELECT record_key, access FROM base_records
                       WHERE namespace = ?1 AND partition = ?2 AND access NOT NULL";
            let read = |row: &rusqlite::Row| <(String, Option<String>)>::try_from(row);
            for (key, access) in log.rows(sql, (&of.namespace, &of.key), read)? {
                all.records.entry(key).and_modify(|record| record.access = access);
            }
        }
        lookup::each_base_version(log, of, |metadata| all.add_version(metadata))?;
        for stored in log.commits(of, 0, NEWEST) {
            stored?.parse()?.ops.into_iter().for_each(|op| all.apply(op));
        }
        Ok(all)
    }

    fn add_version(&mut self, metadata: Metadata) {
        self.metadata.insert((metadata.name.clone(), metadata.version), metadata);
    }

    fn apply(&mut self, op: Op) {
        let (key, intent) = match op {
            Op::Put { key, intent, content, access, .. } => {
                self.records.insert(key.clone(), Record { content, access });
                (key, intent)
            }
            Op::Tombstone { key, intent, .. } => {
                self.records.remove(&key);
                (key, intent)
            }
            Op::DataVersion { metadata, .. } => return self.add_version(metadata),
            Op::Lease { .. } => return,
        };
        if let Intent::Other(json) = intent {
            self.intents.extend(serde_json::from_str(json.get()).map(|intent| (key, intent)));
        }
    }
}

/// The seq and the txnId of a partition's newest commit, if the log still knows them.
pub fn newest_commit(log: &Log, of: &Partition) -> Result<Option<(i64, String)>> {
    let Some(seq) = log.seq_in("partition_heads", of)? else { return Ok(None) };
    let sql = "SELECT seq, txn_id FROM commits WHERE namespace = ?1 AND partition = ?2 AND seq = ?3
        UNION ALL SELECT seq, txn_id FROM compacted_txns
        WHERE namespace = ?1 AND partition = ?2 AND seq = ?3";
    Ok(log.rows(sql, (&of.namespace, &of.key, seq as i64), |row| row.try_into())?.pop())
}
