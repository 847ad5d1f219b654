//! One lineage, as its records show it.

use std::collections::BTreeSet;

use crate::Fence;
use crate::record::{Head, Part, Start};

/// One history on one replica path, as its records show it. Invalid records count as absent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    pub fence: Fence,
    pub start: Option<Start>,
    /// The SHA-256 of `started.json`, which tells this lineage from another service's.
    pub start_hash: Option<String>,
    /// The valid head with the highest writer fence.
    pub head: Option<Head>,
    pub confirmed: bool,
    /// Every key that it has, valid or not.
    pub parts: BTreeSet<Part>,
    /// The records that were read and found invalid.
    pub invalid: Vec<Part>,
}

impl Lineage {
    /// With none of its records read yet.
    pub(crate) fn listed(fence: Fence, parts: BTreeSet<Part>) -> Self {
        let (start, start_hash, head) = (None, None, None);
        Self { fence, start, start_hash, head, confirmed: false, parts, invalid: Vec::new() }
    }

    /// Its head, if it is started, confirmed and has one.
    pub fn published(&self) -> Option<&Head> {
        self.head.as_ref().filter(|_| self.start.is_some() && self.confirmed)
    }

    pub fn is_kept(&self) -> bool {
        self.parts.contains(&Part::Kept)
    }

    pub fn recorded_root(&self) -> Option<&str> {
        self.start.as_ref().map(|start| start.replica_root.as_str())
    }

    /// The fences of the writers that have a head key here, ascending.
    pub fn writers(&self) -> impl DoubleEndedIterator<Item = Fence> {
        self.parts.iter().filter_map(|part| match part {
            Part::Head(writer) => Some(*writer),
            _ => None,
        })
    }
}
