//! A set of versions, held as ranges: a snapshot can list billions of removed ones in a few bytes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::format::Version;

type Ranges = Vec<(Version, Version)>;

/// Inclusive ranges by their first version. No two overlap or touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Ranges", into = "Ranges")]
pub struct VersionSet(BTreeMap<Version, Version>);

impl VersionSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> u64 {
        self.ranges().map(|(first, last)| last.get() - first.get() + 1).sum()
    }

    pub fn last(&self) -> Option<Version> {
        self.0.values().next_back().copied()
    }

    pub fn contains(&self, version: Version) -> bool {
        self.range_from_or_before(version).is_some_and(|(_, last)| version <= last)
    }

    pub fn ranges(&self) -> impl Iterator<Item = (Version, Version)> {
        self.0.iter().map(|(&first, &last)| (first, last))
    }

    pub fn iter(&self) -> impl Iterator<Item = Version> {
        self.ranges().flat_map(|(first, last)| {
            std::iter::successors(Some(first), move |at| at.next().filter(|&next| next <= last))
        })
    }

    pub fn insert(&mut self, version: Version) {
        self.insert_range(version, version);
    }

    pub fn insert_range(&mut self, mut first: Version, mut last: Version) {
        while let Some((start, end)) = self.range_from_or_before(last.next().unwrap_or(last))
            && end.get() + 1 >= first.get()
        {
            self.0.remove(&start);
            (first, last) = (first.min(start), last.max(end));
        }
        self.0.insert(first, last);
    }

    /// Tells whether the version was there.
    pub fn remove(&mut self, version: Version) -> bool {
        let holding = self.range_from_or_before(version).filter(|&(_, last)| version <= last);
        let Some((first, last)) = holding else { return false };
        self.0.remove(&first);
        self.0.extend(version.previous().filter(|&end| first <= end).map(|end| (first, end)));
        self.0.extend(version.next().filter(|&start| start <= last).map(|start| (start, last)));
        true
    }

    fn range_from_or_before(&self, version: Version) -> Option<(Version, Version)> {
        self.0.range(..=version).next_back().map(|(&first, &last)| (first, last))
    }
}

impl FromIterator<Version> for VersionSet {
    fn from_iter<I: IntoIterator<Item = Version>>(versions: I) -> Self {
        let mut set = Self::default();
        versions.into_iter().for_each(|version| set.insert(version));
        set
    }
}

impl TryFrom<Ranges> for VersionSet {
    type Error = &'static str;

    fn try_from(ranges: Ranges) -> Result<Self, Self::Error> {
        let mut set = Self::default();
        for (first, last) in ranges {
            if first > last {
                return Err("a range of versions ends before it starts");
            }
            set.insert_range(first, last);
        }
        Ok(set)
    }
}

impl From<VersionSet> for Ranges {
    fn from(set: VersionSet) -> Self {
        set.0.into_iter().collect()
    }
}
