//! Giving each data name the versions that it had.
//!
//! A version that is still there keeps its number. One that was deleted or appended to comes back
//! under a new number, and those that were written since are deleted. Whatever the numbers, the
//! greatest then has the content of the one that was the latest.

use std::collections::{BTreeMap, BTreeSet};

use base::{Code, Error, Result};
use serde_json::Value;

use super::super::ops::Target;
use super::super::records_gone;
use super::holdings::Holdings;
use crate::format::{Action, Content, Metadata, Model, Op, Partition, Sha256, Version};
use crate::rules::VersionSet;

const DELETIONS_PER_STEP: usize = 400;

/// One step, which is never split between commits.
pub enum Change {
    /// A new version, with all of its metadata but the time.
    Write(Value, Content),
    Ops(Vec<Op>),
}

struct Live<'a> {
    metadata: &'a Metadata,
    content: &'a Content,
    /// Of all that a restated version has in common with its original.
    likeness: Sha256,
}

type Versions<'a> = BTreeMap<Version, Live<'a>>;

pub fn changes(
    old: &Holdings,
    now: &Holdings,
    of: &Partition,
    renumbered: &mut Vec<String>,
) -> Result<Vec<Change>> {
    let Some(model) = of.model() else { return Ok(Vec::new()) };
    let mut changes = Vec::new();
    for name in BTreeSet::from_iter(old.names.keys().chain(now.names.keys())) {
        let target = Target { model: &model, name };
        let [then, present] = [old, now].map(|it| live(it, &model, name, of));
        let (then, present) = (then?, present?);
        // A name that has expired keeps its versions, and has no `latest` record.
        let [was_listed, is_listed] =
            [old, now].map(|it| it.records.contains_key(&model.latest_key(name)));

        let likenesses =
            |versions: &Versions| versions.iter().map(|(&n, it)| (n, it.likeness)).collect();
        let (kept, mut missing) = choose(&likenesses(&then), &likenesses(&present));
        // Only a new version makes swamp list a name again, and stop following its rename.
        let is_renamed =
            |(n, it): (&Version, &Live)| !kept.contains(n) && it.metadata.renamed_to.is_some();
        if missing.is_empty() && was_listed && (!is_listed || present.iter().any(is_renamed)) {
            missing.extend(then.keys().next_back());
        }

        let mut high_water =
            [old, now].iter().filter_map(|it| Some(it.names.get(name)?.high_water)).max();
        let mut all: VersionSet = present.keys().copied().collect();
        for version in &missing {
            high_water = high_water.and_then(Version::next);
            let number = high_water.ok_or_else(|| {
                Error::of(Code::DataVersionsExhausted, "a name has used every version number")
            })?;
            let Live { metadata, content, .. } = then[version];
            let mut fields = metadata.fields();
            fields["version"] = number.get().into();
            changes.push(Change::Write(fields, content.clone()));
            all.insert(number);
            let now = if kept.contains(version) { "also" } else { "now" };
            renumbered.push(format!("\"{name}\" {version} is {now} {number}"));
        }
        let doomed: Vec<_> = present.keys().copied().filter(|n| !kept.contains(n)).collect();
        for step in doomed.chunks(DELETIONS_PER_STEP) {
            changes.push(Change::Ops(target.delete(
                Action::Delete,
                step.iter().copied(),
                &mut all,
            )));
        }
        let is_touched = !(missing.is_empty() && doomed.is_empty());
        if !was_listed && !then.is_empty() && (is_listed || is_touched) {
            changes.push(Change::Ops(vec![target.expire()]));
        }
    }
    Ok(changes)
}

fn live<'a>(all: &'a Holdings, model: &Model, name: &str, of: &Partition) -> Result<Versions<'a>> {
    let describe = |version| {
        let metadata = all.metadata.get(&(name.to_owned(), version));
        let record = all.records.get(&model.content_key(name, version));
        let (metadata, record) =
            metadata.zip(record).ok_or_else(|| records_gone(of, name, version))?;
        let mut fields = metadata.fields();
        for field in ["version", "createdAt", "size"] {
            fields[field] = Value::Null;
        }
        fields["checksum"] = record.content.sha256().to_string().into();
        fields.sort_all_objects();
        let likeness = Sha256::of(fields.to_string().as_bytes());
        Ok((version, Live { metadata, content: &record.content, likeness }))
    };
    all.names.get(name).into_iter().flat_map(|name| name.live.iter()).map(describe).collect()
}

/// Which of the `present` versions stay, and which of the old ones are written again, in order.
fn choose<T: Ord + Copy>(
    old: &BTreeMap<Version, T>,
    present: &BTreeMap<Version, T>,
) -> (BTreeSet<Version>, Vec<Version>) {
    let is_unchanged = |version: &Version| old.get(version) == present.get(version);
    let mut kept: BTreeSet<_> = old.keys().copied().filter(is_unchanged).collect();
    // An earlier rollback may have restated a version already.
    let mut spare: BTreeSet<_> =
        present.iter().filter(|(n, _)| !kept.contains(n)).map(|(&n, &like)| (like, n)).collect();
    let mut missing = Vec::new();
    for (&version, &like) in old.iter().filter(|(version, _)| !is_unchanged(version)) {
        match spare.range((like, Version::FIRST)..).next().copied().filter(|it| it.0 == like) {
            Some(twin) => drop((spare.remove(&twin), kept.insert(twin.1))),
            None => missing.push(version),
        }
    }
    let Some((&latest, &like)) = old.last_key_value() else { return (kept, missing) };
    if missing.is_empty() {
        let mut candidates = present.range(kept.last().copied().unwrap_or(Version::FIRST)..);
        if let Some((&top, _)) = candidates.find(|(_, other)| **other == like) {
            kept.insert(top);
            return (kept, missing);
        }
    }
    if missing.last().is_none_or(|last| old[last] != like) {
        missing.push(latest);
    }
    (kept, missing)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn versions() -> impl Strategy<Value = BTreeMap<Version, u8>> {
        let version = (1..8_u64).prop_map(|number| Version::try_from(number).unwrap());
        proptest::collection::btree_map(version, 0..4_u8, 0..7)
    }

    proptest! {
        #[test]
        fn the_old_contents_come_back_with_the_same_latest(old in versions(), now in versions()) {
            let (kept, missing) = choose(&old, &now);
            let numbers = (100..).map(|number| Version::try_from(number).unwrap());
            let mut after: BTreeMap<_, _> = kept.iter().map(|&n| (n, now[&n])).collect();
            after.extend(numbers.zip(missing.iter().map(|n| old[n])));

            prop_assert_eq!(after.values().last(), old.values().last());
            for content in 0..4 {
                let [then, since] = [&old, &after].map(|it| it.values().filter(|&&c| c == content).count());
                let may_repeat = usize::from(old.values().last() == Some(&content));
                prop_assert!((then..=then + may_repeat).contains(&since));
            }
            prop_assert!(old.iter().all(|(n, content)| now.get(n) != Some(content) || kept.contains(n)));
            // A second rollback has nothing to do.
            prop_assert_eq!(choose(&old, &after), (after.keys().copied().collect(), Vec::new()));
        }
    }
}
