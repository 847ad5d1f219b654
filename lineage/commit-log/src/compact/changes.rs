//! The net effect of some commits on one partition.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::format::{Action, Commit, Content, Metadata, Op, Sha256, Version};

/// As much of a commit as compaction needs.
pub struct Parsed {
    cursor: i64,
    txn: Txn,
    chunks: BTreeSet<Sha256>,
    steps: Vec<Step>,
}

enum Step {
    Put(String, Content, Option<String>),
    Tombstone(String),
    Remove(String, Action, Option<Version>),
    Add(Metadata),
}

pub struct Txn {
    pub id: String,
    pub seq: i64,
    pub at_ms: i64,
}

#[derive(Default)]
pub struct Changes {
    pub records: HashMap<String, Record>,
    pub names: BTreeMap<String, NameChanges>,
    /// Of each commit, in order.
    pub txns: Vec<Txn>,
    /// The chunks of each commit that has any.
    pub chunks: Vec<BTreeSet<Sha256>>,
}

#[derive(Default)]
pub struct Record {
    /// With its `access`. `None` if the last op is a tombstone.
    pub content: Option<(Content, Option<String>)>,
    /// The cursors of the last two commits that put it, the newest first.
    pub put_at: [Option<i64>; 2],
}

#[derive(Default)]
pub struct NameChanges {
    /// The metadata of each version that was written, or `None` if it was deleted.
    pub versions: BTreeMap<Version, Option<Metadata>>,
    /// A rename or an expiry has taken all earlier versions out of the catalog.
    pub was_hidden: bool,
    /// The versions to add to the catalog.
    pub listed: BTreeSet<Version>,
    /// `None` if the name's row in `base_forwards` stays as it is.
    pub renamed_to: Option<Option<String>>,
}

impl Parsed {
    pub fn new(commit: Commit, cursor: u64) -> Self {
        let (chunks, mut steps) = (commit.chunks(), Vec::with_capacity(commit.ops.len()));
        for op in commit.ops {
            if let (Op::Tombstone { .. }, Some(intent)) = (&op, op.data_intent()) {
                steps.push(Step::Remove(intent.name.clone(), intent.kind, intent.version));
            }
            steps.extend(match op {
                Op::Put { key, content, access, .. } => Some(Step::Put(key, content, access)),
                Op::Tombstone { key, .. } => Some(Step::Tombstone(key)),
                Op::DataVersion { metadata, .. } => Some(Step::Add(metadata)),
                Op::Lease { .. } => None,
            });
        }
        let txn =
            Txn { id: commit.txn_id, seq: commit.seq as i64, at_ms: commit.at.as_millisecond() };
        Self { cursor: cursor as i64, txn, chunks, steps }
    }
}

impl Changes {
    pub fn seq(&self) -> u64 {
        self.txns.last().map_or(0, |txn| txn.seq as u64)
    }

    pub fn add(&mut self, Parsed { cursor, txn, chunks, steps }: Parsed) {
        self.chunks.extend(Some(chunks).filter(|chunks| !chunks.is_empty()));
        self.txns.push(txn);
        for step in steps {
            match step {
                Step::Put(key, content, access) => {
                    let record = self.records.entry(key).or_default();
                    record.content = Some((content, access));
                    if record.put_at[0] != Some(cursor) {
                        record.put_at = [Some(cursor), record.put_at[0]];
                    }
                }
                Step::Tombstone(key) => {
                    let record = self.records.entry(key).or_default();
                    record.content = None;
                    // Only a commit's last op on a key counts.
                    if record.put_at[0] == Some(cursor) {
                        record.put_at[0] = record.put_at[1];
                    }
                }
                Step::Remove(name, action, version) => {
                    self.names.entry(name).or_default().remove(action, version);
                }
                Step::Add(metadata) => {
                    self.names.entry(metadata.name.clone()).or_default().add(metadata);
                }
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
