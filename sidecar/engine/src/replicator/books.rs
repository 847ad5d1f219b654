//! What we know of the replica: its files, and how lately it was seen to be ours.

use std::time::Duration;

use replica::maintain::Policy;
use replica::{Catalog, FileId, FileInfo};

use super::ownership::Ownership;

pub struct Books {
    /// Listed once and then kept up to date, so that an idle sidecar sends nothing.
    catalog: Catalog,
    /// Our own changes since a listing began. It may show them or not.
    during_listing: Option<Vec<Change>>,
    pub ownership: Ownership,
    /// Whether the catalog restores the newest TXID. Nothing is compacted or deleted until it does.
    pub whole: bool,
}

enum Change {
    Stored(FileInfo),
    Deleted(FileId),
}

impl Change {
    fn apply(&self, catalog: &mut Catalog) {
        match self {
            Self::Stored(file) => catalog.insert(*file),
            Self::Deleted(id) => drop(catalog.remove(*id)),
        }
    }
}

impl Books {
    pub fn new(policy: Option<&Policy>) -> Self {
        let ownership = Ownership::new(policy.map_or(Duration::ZERO, |policy| policy.l0_retention));
        Self { catalog: Catalog::default(), during_listing: None, ownership, whole: false }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn stored(&mut self, file: FileInfo) {
        self.record(Change::Stored(file));
    }

    pub fn deleted(&mut self, id: FileId) {
        self.record(Change::Deleted(id));
    }

    fn record(&mut self, change: Change) {
        change.apply(&mut self.catalog);
        if let Some(changes) = &mut self.during_listing {
            changes.push(change);
        }
    }

    pub fn begin_listing(&mut self) {
        self.during_listing = Some(Vec::new());
    }

    /// Brings a listing up to date with what we did while it ran.
    pub fn end_listing(&mut self, listed: &mut Catalog) {
        self.during_listing.take().iter().flatten().for_each(|change| change.apply(listed));
    }

    pub fn replace(&mut self, catalog: Catalog) {
        self.catalog = catalog;
    }
}
