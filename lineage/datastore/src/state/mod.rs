//! A datastore at one moment: which lineage is current, what stands in its way, and what may be
//! collected.

mod lineage;
mod read;

use std::collections::BTreeMap;

use base::{Code, Error, Result, printable};
use engine::replicator::Standing;
pub use lineage::Lineage;
pub(crate) use read::start_hash;
pub use read::{
    StateCache, check, forks, read, read_lineages, read_unchecked, refresh, standing_of,
};
use replica::encryption::Record;
use store::Keys;

use crate::marker::Marker;
use crate::record::{Head, Part};
use crate::{Fence, Root};

#[derive(Clone, Debug)]
pub struct DatastoreState {
    /// As this process has configured it. Records may spell the endpoint differently.
    pub root: Root,
    /// `None` for an empty prefix, or if only the lineages were read.
    pub marker: Option<Marker>,
    pub lineages: BTreeMap<Fence, Lineage>,
    /// `None` for a datastore that is not encrypted.
    pub encryption: Option<Record>,
}

/// What a message about keys calls it.
pub(crate) const THE_DATASTORE: &str = "the datastore";

/// What collection does with a lineage below the current one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposal {
    /// Unless it holds uploads that no head covers.
    Delete,
    /// Keep its replica, and move its records out of swamp's sight.
    Retire,
}

impl DatastoreState {
    /// Refuses a writer whose files would not be encrypted as the datastore's are.
    pub fn check_keys(&self, keys: &Keys) -> Result<()> {
        Record::check_writer(self.encryption_or_unknown().as_ref(), keys, THE_DATASTORE)
    }

    /// Fails while `encrypt` runs, and after it was interrupted.
    pub fn check_encryption_finished(&self) -> Result<()> {
        self.encryption_or_unknown().map_or(Ok(()), |it| it.check_finished(THE_DATASTORE))
    }

    /// The marker is written before the record.
    fn encryption_or_unknown(&self) -> Option<Record> {
        let is_marked = self.marker.as_ref().is_some_and(|marker| marker.is_encrypted);
        self.encryption.clone().or_else(|| is_marked.then(Record::unknown))
    }

    pub fn datastore_id(&self) -> Option<String> {
        self.marker.as_ref()?.id.clone()
    }

    /// Whether a lineage has a valid start under this datastore's root.
    pub fn is_ours(&self, lineage: &Lineage) -> bool {
        lineage.recorded_root().is_some_and(|root| self.root.matches(root))
    }

    /// The lineages that were started under this root, ascending.
    pub fn ours(&self) -> impl DoubleEndedIterator<Item = &Lineage> {
        self.lineages.values().filter(|lineage| self.is_ours(lineage))
    }

    /// The head of the highest lineage of ours that is published.
    pub fn current(&self) -> Option<&Head> {
        self.ours().rev().find_map(Lineage::published)
    }

    pub fn newest_start(&self) -> Option<Fence> {
        self.ours().next_back().map(|lineage| lineage.fence)
    }

    /// The highest fence that any key names. A new lease goes above it even if its own keys are lost.
    pub fn highest_fence(&self) -> Option<Fence> {
        self.lineages.values().flat_map(|lineage| lineage.writers().chain([lineage.fence])).max()
    }

    /// The current lineage, then each ancestor that is still there.
    pub fn chain(&self) -> Vec<&Lineage> {
        let current = self.current().map(|head| &self.lineages[&head.fence]);
        std::iter::successors(current, |child| self.parent(child)).collect()
    }

    fn parent(&self, child: &Lineage) -> Option<&Lineage> {
        let start = child.start.as_ref()?;
        if start.chained {
            return self.lineages.get(&start.follows.filter(|&parent| parent < child.fence)?);
        }
        // An older swamp records no parent. It went on from the last lineage with its own root string.
        let mut lower = self.lineages.range(..child.fence).map(|(_, lineage)| lineage);
        lower.rfind(|it| it.published().is_some() && it.recorded_root() == child.recorded_root())
    }

    /// The lineages that an older swamp did not see when it started an ancestor of the current one,
    /// because they spell the endpoint differently.
    fn passed_over(&self) -> Vec<&Lineage> {
        let chain = self.chain();
        let is_blind_to = |link: &Lineage, other: &Lineage| {
            link.fence > other.fence
                && link.start.as_ref().is_some_and(|start| !start.chained)
                && link.recorded_root() != other.recorded_root()
        };
        self.ours()
            .filter(|it| chain.iter().all(|link| link.fence != it.fence))
            .filter(|it| chain.iter().any(|link| is_blind_to(link, it)))
            .collect()
    }

    /// The heads of passed-over lineages that no operator has kept. Each is a fork, unless a
    /// collection has already taken its replica.
    pub fn suspected_forks(&self) -> Vec<&Head> {
        let unmarked = self.passed_over().into_iter().filter(|lineage| !lineage.is_kept());
        unmarked.filter_map(Lineage::published).collect()
    }

    /// What to do with each lineage below `published`, once that one is confirmed. Ascending, so
    /// that an interrupted collection leaves the rest of the chain linked.
    pub fn collection(&self, published: Fence) -> Vec<(&Lineage, Disposal)> {
        let passed_over = self.passed_over();
        let disposal = |lineage: &Lineage| {
            let has_start = lineage.parts.contains(&Part::Started);
            // An unreadable head may have covered more than the one that we went by.
            let is_doubtful = !lineage.invalid.is_empty() || passed_over.contains(&lineage);
            if has_start && !self.is_ours(lineage) {
                None
            } else if lineage.is_kept() {
                (lineage.parts.len() > 1).then_some(Disposal::Retire)
            } else {
                // Records without a start are what a stale writer put after the collection.
                Some(if has_start && is_doubtful { Disposal::Retire } else { Disposal::Delete })
            }
        };
        let lower = self.lineages.range(..published).map(|(_, lineage)| lineage);
        lower.filter_map(|lineage| Some((lineage, disposal(lineage)?))).collect()
    }

    pub fn standing_of(&self, lineage: Fence) -> Standing {
        if self.lineages.values().any(|other| other.fence > lineage && other.published().is_some())
        {
            return Standing::Superseded;
        }
        // With no record left, the datastore was deleted or unmounted. An upload would recreate it.
        self.lineages.get(&lineage).map_or(Standing::Superseded, |own| Standing::Current {
            head: own.head.as_ref().map(|head| head.txid),
        })
    }

    /// Why nobody may read or write, from the records alone.
    pub fn refusal(&self) -> Option<Error> {
        let newest = self.lineages.values().rfind(|lineage| lineage.start.is_some());
        if let Some(stranger) = newest.filter(|lineage| !self.is_ours(lineage)) {
            let theirs = printable(stranger.recorded_root().unwrap_or_default());
            let message = format!(
                "lineage {} was started under the root {theirs}, but this datastore's root is {}",
                stranger.fence, self.root
            );
            let adoptable = self.lineages.values().rev().find_map(Lineage::published);
            return Some(Error::of(Code::ReplicaRootMismatch, message).with_hint(format!(
                "if the datastore was moved here, adopt it: swamp-sidecar lineage choose {} --replica URL",
                adoptable.map_or(stranger.fence, |head| head.fence)
            )));
        }
        // If no lineage is usable, ignoring the invalid records would show an empty datastore.
        let was_published = |lineage: &&Lineage| lineage.parts.contains(&Part::Confirmed);
        let lost =
            self.lineages.values().rfind(was_published).filter(|_| self.current().is_none())?;
        Some(
            Error::of(Code::LineageRecordsDamaged, format!(
                "lineage {} of {} was published, but its start, head or confirmation is unusable",
                lost.fence, self.root
            ))
            .with_hint(format!(
                "put its records back, or recover the data with `restore` from _litestream/{}",
                lost.fence.padded()
            )),
        )
    }

    /// The refusal that names both sides of a fork.
    pub fn forked(&self, forks: &[Fence]) -> Option<Error> {
        let describe = |fence: &Fence| {
            let Lineage { start, head, .. } = self.lineages.get(fence)?;
            let (start, head) = (start.as_ref()?, head.as_ref()?);
            Some(printable(&format!(
                "lineage {fence} (started by {} under {}, last written {})",
                start.holder, start.replica_root, head.published_at
            )))
        };
        let others: Vec<_> = forks.iter().filter_map(describe).collect();
        let current = describe(&self.current()?.fence).filter(|_| !others.is_empty())?;
        let others = others.join(" or ");
        Some(
            Error::of(
                Code::LineageForked,
                format!("the history is forked: {current} does not descend from {others}"),
            )
            .with_hint(
                "look at each with `swamp-sidecar lineage export N`, then go on from one with \
                 `swamp-sidecar lineage choose N`",
            ),
        )
    }
}

#[cfg(test)]
pub(crate) mod tests;
