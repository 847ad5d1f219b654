//! The net effect of some commits on one partition.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::format::{Action, Commit, Content, Metadata, Op, Sha256, Version};

/// What a step takes in memory besides its text, with its entry in the [`Changes`].
const STEP_BYTES: usize = 80;

/// As much of a commit as compaction needs.
pub struct Parsed {
    cursor: i64,
    pub txn: Txn,
    pub chunks: BTreeSet<Sha256>,
    steps: Vec<Step>,
}

enum Step {
    Put(String, Stored),
    Tombstone(String),
    Remove(String, Action, Option<Version>),
    Add(Metadata),
}

/// A content with its `access`.
pub type Stored = (Content, Option<String>);

pub struct Txn {
    pub id: String,
    pub seq: i64,
    pub at_ms: i64,
}

/// It only borrows, because freeing what other threads have allocated would hold them all up.
pub struct Changes<'a> {
    /// In the order of their keys.
    pub records: Vec<(&'a str, Record<'a>)>,
    pub names: BTreeMap<&'a str, NameChanges<'a>>,
}

#[derive(Default)]
pub struct Record<'a> {
    /// `None` if the last op is a tombstone.
    pub content: Option<&'a Stored>,
    /// The cursors of the last two commits that put it, the newest first.
    pub put_at: [Option<i64>; 2],
}

#[derive(Default)]
pub struct NameChanges<'a> {
    /// The metadata of each version that was written, or `None` if it was deleted.
    pub versions: BTreeMap<Version, Option<&'a Metadata>>,
    /// A rename or an expiry has taken all earlier versions out of the catalog.
    pub was_hidden: bool,
    /// The versions to add to the catalog.
    pub listed: BTreeSet<Version>,
    /// `None` if the name's row in `base_forwards` stays as it is.
    pub renamed_to: Option<Option<&'a str>>,
}

impl Parsed {
    pub fn new(commit: Commit, cursor: u64) -> Self {
        let (chunks, mut steps) = (commit.chunks(), Vec::with_capacity(commit.ops.len()));
        for op in commit.ops {
            if let (Op::Tombstone { .. }, Some(intent)) = (&op, op.data_intent()) {
                steps.push(Step::Remove(intent.name.clone(), intent.kind, intent.version));
            }
            steps.extend(match op {
                Op::Put { key, content, access, .. } => Some(Step::Put(key, (content, access))),
                Op::Tombstone { key, .. } => Some(Step::Tombstone(key)),
                Op::DataVersion { metadata, .. } => Some(Step::Add(metadata)),
                Op::Lease { .. } => None,
            });
        }
        let txn =
            Txn { id: commit.txn_id, seq: commit.seq as i64, at_ms: commit.at.as_millisecond() };
        Self { cursor: cursor as i64, txn, chunks, steps }
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        let bytes = |step: &Step| match step {
            Step::Put(key, (Content::Inline(content), _)) => key.len() + content.len(),
            Step::Put(key, (Content::Blob(blob), _)) => key.len() + size_of_val(&*blob.pieces()),
            Step::Tombstone(text) | Step::Remove(text, ..) => text.len(),
            Step::Add(metadata) => metadata.json().len(),
        };
        self.steps.iter().map(|step| bytes(step) + STEP_BYTES).sum()
    }
}

impl<'a> Changes<'a> {
    /// `commits` are in order.
    pub fn of(commits: &'a [Parsed]) -> Self {
        let mut records = HashMap::<&str, Record>::with_capacity(2 * commits.len());
        let mut names = BTreeMap::<&str, NameChanges>::new();
        for &Parsed { cursor, ref steps, .. } in commits {
            for step in steps {
                match step {
                    Step::Put(key, content) => records.entry(key).or_default().put(content, cursor),
                    Step::Tombstone(key) => records.entry(key).or_default().remove(cursor),
                    Step::Remove(name, action, version) => {
                        names.entry(name).or_default().remove(*action, *version);
                    }
                    Step::Add(metadata) => names.entry(&metadata.name).or_default().add(metadata),
                }
            }
        }
        let mut records = Vec::from_iter(records);
        records.sort_unstable_by_key(|&(key, _)| key);
        Self { records, names }
    }
}

impl<'a> Record<'a> {
    fn put(&mut self, content: &'a Stored, cursor: i64) {
        self.content = Some(content);
        if self.put_at[0] != Some(cursor) {
            self.put_at = [Some(cursor), self.put_at[0]];
        }
    }

    fn remove(&mut self, cursor: i64) {
        self.content = None;
        // Only a commit's last op on a key counts.
        if self.put_at[0] == Some(cursor) {
            self.put_at[0] = self.put_at[1];
        }
    }
}

impl<'a> NameChanges<'a> {
    fn add(&mut self, metadata: &'a Metadata) {
        match metadata.renamed_to {
            Some(_) => self.hide(),
            None => self.listed.extend([metadata.version]),
        }
        self.renamed_to = Some(metadata.renamed_to.as_deref());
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
