//! A partition's state, and what a commit does to it. No function here lowers a `high_water`.

mod refusal;
#[cfg(test)]
mod tests;
mod version_set;

use std::collections::{BTreeMap, BTreeSet};

pub use refusal::Refusal;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use version_set::VersionSet;

use crate::format::{Action, Commit, Expect, Op, Sha256, Version};
use crate::schema::Schema;

pub type Records = BTreeMap<String, Sha256>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub partition: String,
    pub seq: u64,
    pub highest_fence: Option<u64>,
    pub lease_fence: Option<u64>,
    pub lease_holder: Option<Value>,
    pub names: BTreeMap<String, Name>,
    /// Versions do not depend on the records, so most work leaves them out. No `expect` is then checked.
    #[serde(skip)]
    pub records: Option<Records>,
}

/// A data name that has had a version. It keeps its entry when the last one goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    pub live: VersionSet,
    pub removed: VersionSet,
    pub high_water: Version,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A commit of ours: every new version must be above the high water.
    Write,
    /// A stored commit. swamp's parallel writers use numbers out of order, and its old builds reuse
    /// them.
    Replay,
}

/// A deleted version number that a replayed commit uses again, other than by an append.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reuse {
    pub name: String,
    pub version: Version,
    pub metadata_key: String,
}

impl State {
    /// Before the first commit.
    pub fn empty(partition: &str) -> Self {
        Self { partition: partition.into(), records: Some(Records::new()), ..Self::default() }
    }

    /// The number for a name's next version; `None` when there are no more.
    pub fn allocate(&self, name: &str) -> Option<Version> {
        self.names.get(name).map_or(Some(Version::FIRST), |name| name.high_water.next())
    }

    /// Consumes the state, so that nobody can see half of a refused commit.
    pub fn apply(
        mut self,
        commit: &Commit,
        mode: Mode,
        schema: Schema,
    ) -> Result<(Self, Vec<Reuse>), Refusal> {
        if commit.partition != self.partition {
            return Err(Refusal::PartitionMismatch);
        }
        if commit.seq - 1 != self.seq {
            return Err(Refusal::SeqGap { expected: self.seq + 1, found: commit.seq });
        }
        self.seq = commit.seq;
        self.pass_fence(commit.fence)?;

        let mut appends = BTreeSet::new();
        let mut reuses = Vec::new();
        for op in &commit.ops {
            self.change_record(op)?;
            match op {
                Op::Put { .. } => appends.extend(
                    op.data_intent()
                        .filter(|intent| intent.kind == Action::Append)
                        .and_then(|intent| Some((&intent.name, intent.version?))),
                ),
                Op::Tombstone { .. } => {
                    if let Some((name, version)) = op.deletes()
                        && let Some(name) = self.names.get_mut(name)
                        && name.live.remove(version)
                    {
                        name.removed.insert(version);
                    }
                }
                Op::DataVersion { key, metadata } => {
                    let (name, version) = (&metadata.name, metadata.version);
                    if self.admit(name, version, mode, || appends.remove(&(name, version)))? {
                        reuses.push(Reuse {
                            name: name.clone(),
                            version,
                            metadata_key: key.clone(),
                        });
                    }
                    let name = self.raise(name, version);
                    name.live.insert(version);
                    name.removed.remove(version);
                }
                Op::Lease { holder, fence } => {
                    if !schema.has_lease_fence() {
                        self.pass_fence(Some(*fence))?;
                    } else if let Some(highest) = self.lease_fence.replace(*fence)
                        && *fence < highest
                    {
                        return Err(Refusal::StaleLease { highest });
                    }
                    self.lease_holder = Some(holder.clone());
                }
            }
        }
        Ok((self, reuses))
    }

    fn pass_fence(&mut self, fence: Option<u64>) -> Result<(), Refusal> {
        match (std::mem::replace(&mut self.highest_fence, fence), fence) {
            (Some(_), None) => Err(Refusal::Unfenced),
            (Some(highest), Some(fence)) if fence < highest => Err(Refusal::StaleFence { highest }),
            _ => Ok(()),
        }
    }

    fn change_record(&mut self, op: &Op) -> Result<(), Refusal> {
        let Some(records) = &mut self.records else { return Ok(()) };
        let (key, before) = match op {
            Op::Put { key, content, .. } => (key, records.insert(key.clone(), content.sha256())),
            Op::Tombstone { key, .. } => (key, records.remove(key)),
            _ => return Ok(()),
        };
        let holds = op.expect().is_none_or(|expect| match expect {
            Expect::Absent => before.is_none(),
            Expect::Present => before.is_some(),
            Expect::Sha256(digest) => before == Some(digest),
        });
        holds.then_some(()).ok_or_else(|| Refusal::ExpectFailed { key: key.clone() })
    }

    /// Refuses a version that may not be written, or tells whether it is a reuse. `appends` tells
    /// whether the commit appends to this version, and answers true only once.
    fn admit(
        &self,
        name: &str,
        version: Version,
        mode: Mode,
        appends: impl FnOnce() -> bool,
    ) -> Result<bool, Refusal> {
        let Some(&Name { ref live, ref removed, high_water }) = self.names.get(name) else {
            return Ok(false);
        };
        if live.contains(version) {
            return appends()
                .then_some(false)
                .ok_or_else(|| Refusal::VersionLive { name: name.into(), version });
        }
        if mode == Mode::Write && version <= high_water {
            return Err(Refusal::VersionReused { name: name.into(), version, high_water });
        }
        Ok(removed.contains(version) && !appends())
    }

    /// Raises the high water of a name to `version`, which becomes neither live nor removed.
    pub fn raise(&mut self, name: &str, version: Version) -> &mut Name {
        let name = self.names.entry(name.into()).or_insert_with(|| Name {
            live: VersionSet::default(),
            removed: VersionSet::default(),
            high_water: version,
        });
        name.high_water = name.high_water.max(version);
        name
    }

    /// Keeps the number of a version spent when its commit is dropped.
    pub fn retire(&mut self, name: &str, version: Version) {
        let name = self.raise(name, version);
        if !name.live.contains(version) {
            name.removed.insert(version);
        }
    }

    /// Takes over the spent numbers of another state of this partition. What is live here stays so.
    pub fn inherit(&mut self, other: &Self) {
        for (name, theirs) in &other.names {
            let Name { live, removed, .. } = self.raise(name, theirs.high_water);
            theirs.removed.ranges().for_each(|(first, last)| removed.insert_range(first, last));
            for version in live.iter() {
                removed.remove(version);
            }
        }
    }
}
