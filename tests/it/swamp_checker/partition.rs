//! One partition's state, and the rules by which a commit changes it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde_json::Value;

use super::Verdict;
use super::commit::{Commit, Op};
use super::json::{self, fields, integer, list, optional, text};
use super::names;

#[derive(Default)]
pub struct State {
    pub seq: u64,
    pub highest_fence: Option<u64>,
    lease_fence: Option<u64>,
    /// Each key's digest.
    pub records: BTreeMap<String, String>,
    pub names: BTreeMap<String, Versions>,
}

#[derive(Default)]
pub struct Versions {
    pub live: BTreeSet<u64>,
    removed: Vec<RangeInclusive<u64>>,
    high_water: u64,
}

impl State {
    pub fn at(seq: u64) -> Self {
        Self { seq, ..Self::default() }
    }

    pub fn of_snapshot(body: &str, partition: &str, schema: u32) -> Verdict<Self> {
        let body = json::parse(body.as_bytes())?;
        fields(&body, "v partition seq highestFence? leaseFence? leaseHolder? records names")?;
        ensure!(body["v"] == 1 && body["partition"] == partition, "it is not this partition's");
        let mut state = Self::at(integer(&body["seq"], 0)?);
        state.highest_fence = optional(&body, "highestFence")?;
        state.lease_fence = optional(&body, "leaseFence")?;
        ensure!(schema >= 12 || state.lease_fence.is_none(), "schema {schema} has no leaseFence");
        let holders_fence = if schema >= 12 { state.lease_fence } else { state.highest_fence };
        ensure!(body["leaseHolder"].is_null() || holders_fence.is_some(), "a holder has no fence");

        let records: Vec<(String, String)> = serde_json::from_value(body["records"].clone())?;
        ensure!(ascends(records.iter().map(|(key, _)| &**key)), "its records are not in order");
        state.records.extend(records);
        let entries = list(&body, "names")?;
        let listed = entries.iter().map(|it| text(it, "name")).collect::<Verdict<Vec<_>>>()?;
        ensure!(ascends(listed.iter().copied()), "its names are not in order");
        for (name, entry) in listed.into_iter().zip(entries) {
            names::data_name(name)?;
            state.names.insert(name.into(), Versions::parse(entry)?);
        }
        Ok(state)
    }

    /// As swamp's writer does. Its replay would let a reused version pass.
    pub fn apply(&mut self, commit: &Commit, schema: u32) -> Verdict {
        ensure!(commit.seq == self.seq + 1, "seq-gap: {} follows {}", commit.seq, self.seq);
        ensure!(commit.fence >= self.highest_fence, "stale-fence in seq {}", commit.seq);
        (self.seq, self.highest_fence) = (commit.seq, commit.fence);

        let mut appended = BTreeSet::new();
        for op in &commit.ops {
            match op {
                Op::Record { key, content, intent, expect } => {
                    let before = match content {
                        Some(content) => self.records.insert(key.clone(), content.sha256.clone()),
                        None => self.records.remove(key),
                    };
                    let holds = match before {
                        Some(digest) => expect == "present" || expect["sha256"] == digest,
                        None => expect == "absent",
                    };
                    ensure!(holds || expect.is_null(), "expect-failed for {key}");
                    let about = intent["name"].as_str().zip(intent["version"].as_u64());
                    match (intent["kind"].as_str(), content, about) {
                        (Some("data.append"), Some(_), Some(about)) => _ = appended.insert(about),
                        (Some("data.delete" | "data.gc"), None, Some((name, version))) => {
                            self.names.get_mut(name).into_iter().for_each(|it| it.remove(version));
                        }
                        _ => {}
                    }
                }
                Op::DataVersion(metadata) => {
                    let about = (text(metadata, "name")?, integer(&metadata["version"], 1)?);
                    let versions = self.names.entry(about.0.into()).or_default();
                    let is_live = versions.live.contains(&about.1);
                    if is_live || versions.removed.iter().any(|it| it.contains(&about.1)) {
                        let refusal = if is_live { "version-live" } else { "version-reused" };
                        ensure!(appended.remove(&about), "{refusal}: {about:?}");
                    }
                    versions.live.insert(about.1);
                    versions.high_water = versions.high_water.max(about.1);
                }
                Op::Lease { fence } => {
                    let highest =
                        if schema >= 12 { &mut self.lease_fence } else { &mut self.highest_fence };
                    ensure!(Some(*fence) >= *highest, "stale-lease in seq {}", commit.seq);
                    *highest = Some(*fence);
                }
            }
        }
        Ok(())
    }

    /// Whether this has the records and live versions of `other`, and knows of all its numbers.
    pub fn check_covers(&self, other: &Self) -> Verdict {
        ensure!(self.records == other.records, "the snapshot and the base differ in their records");
        let none = Versions::default();
        for name in self.names.keys().chain(other.names.keys()) {
            let [ours, theirs] = [self, other].map(|it| it.names.get(name).unwrap_or(&none));
            ensure!(ours.live == theirs.live, "the snapshot and the base differ in {name:?}");
            ensure!(ours.high_water >= theirs.high_water, "the highWater of {name:?} has fallen");
        }
        Ok(())
    }
}

impl Versions {
    fn parse(entry: &Value) -> Verdict<Self> {
        fields(entry, "name live highWater removed?")?;
        let high_water = integer(&entry["highWater"], 1)?;
        let live: Vec<u64> = serde_json::from_value(entry["live"].clone())?;
        let removed: Option<Vec<(u64, u64)>> = serde_json::from_value(entry["removed"].clone())?;
        ensure!(removed != Some(Vec::new()), "an empty removed is left out");
        let removed: Vec<_> = removed.into_iter().flatten().map(|(from, to)| from..=to).collect();

        let is_spent = |version| (1..=high_water).contains(version);
        let is_valid = live.is_sorted_by(|a, b| a < b)
            && removed.is_sorted_by(|a, b| a.end() + 1 < *b.start())
            && removed
                .iter()
                .all(|it| !it.is_empty() && is_spent(it.start()) && is_spent(it.end()))
            && live.iter().all(|it| is_spent(it) && !removed.iter().any(|gone| gone.contains(it)));
        ensure!(is_valid, "the versions in {entry} contradict each other");
        Ok(Self { live: live.into_iter().collect(), removed, high_water })
    }

    fn remove(&mut self, version: u64) {
        if self.live.remove(&version) {
            self.removed.push(version..=version);
        }
    }
}

/// Strictly, and by UTF-16 code units as in JavaScript.
fn ascends<'a>(texts: impl Iterator<Item = &'a str>) -> bool {
    texts.is_sorted_by(|a, b| a.encode_utf16().lt(b.encode_utf16()))
}
