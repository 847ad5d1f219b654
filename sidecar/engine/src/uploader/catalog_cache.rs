//! What we know of the replica: its files, and how lately it was seen to be ours.

use std::time::Duration;

use base::Txid;
use replica::maintain::Policy;
use replica::{Catalog, FileId, FileInfo, Level};

use super::ownership::Ownership;

pub struct CatalogCache {
    /// Listed once and then kept up to date, so that an idle sidecar sends nothing.
    catalog: Catalog,
    /// Our own changes since a listing began. It may show them or not.
    during_listing: Option<Vec<Change>>,
    pub ownership: Ownership,
    /// Whether the catalog restores the newest TXID.
    whole: bool,
    /// A file is damaged, so the replica needs a snapshot however whole its listing looks.
    pub damaged: bool,
    /// The replica must be listed before the next upload.
    pub needs_listing: bool,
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

impl CatalogCache {
    pub fn new(policy: Option<&Policy>) -> Self {
        let ownership = Ownership::new(policy.map_or(Duration::ZERO, |policy| policy.l0_retention));
        Self {
            catalog: Catalog::default(),
            during_listing: None,
            ownership,
            whole: false,
            damaged: false,
            needs_listing: false,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// `None` while the newest TXID does not restore. Nothing is compacted or deleted until it does.
    pub fn whole_catalog(&self) -> Option<&Catalog> {
        self.whole.then_some(&self.catalog)
    }

    pub fn needs_mending(&self) -> bool {
        self.damaged || !self.whole
    }

    pub fn mended(&mut self) {
        (self.whole, self.damaged) = (true, false);
    }

    pub fn has_level0_at(&self, txid: Option<Txid>) -> bool {
        txid.is_some_and(|txid| self.catalog.get(FileId::level0(txid)).is_some())
    }

    pub fn has_snapshot_at(&self, txid: Option<Txid>) -> bool {
        txid.is_some_and(|txid| {
            self.catalog.ending_at(txid).any(|file| file.id.level == Level::SNAPSHOT)
        })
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

    /// If a listing lacks files that we know, the newest that it has and we do not, `ours` aside.
    ///
    /// A writer starts above every file that it lists. So a level 0 file whose TXID is in a level 1
    /// file that is still there is a former writer's late upload, and starts no other history. Where
    /// uploads overwrite, one at a name that we know may have been acknowledged instead.
    pub fn newcomer_after_loss(
        &self,
        listed: &Catalog,
        ours: Option<FileId>,
        uploads_overwrite: bool,
    ) -> Option<FileId> {
        let is_in = |catalog: &Catalog, file: &FileInfo| {
            catalog.get(file.id).is_some_and(|it| it.size == file.size)
        };
        self.catalog.iter().find(|file| !is_in(listed, file))?;
        let is_late = |&id: &FileId| {
            let has_merged = |file: &FileInfo| {
                let FileId { level, min, max } = file.id;
                level.get() == 1 && (min..=max).contains(&id.max) && is_in(listed, file)
            };
            id.level == Level::ZERO
                && !(uploads_overwrite && self.catalog.get(id).is_some())
                && self.catalog.iter().any(has_merged)
        };
        let unknown =
            listed.iter().filter(|file| Some(file.id) != ours && !is_in(&self.catalog, file));
        unknown.map(|file| file.id).filter(|id| !is_late(id)).max_by_key(|id| id.max)
    }

    /// Replaces the catalog with a listing that was `sent` at that uptime, and notes any damage.
    pub fn accept(&mut self, mut listed: Catalog, sent: Duration, position: Option<Txid>) {
        self.during_listing.take().iter().flatten().for_each(|change| change.apply(&mut listed));
        let is_resized =
            |file: &&FileInfo| self.catalog.get(file.id).is_some_and(|it| it.size != file.size);
        if let Some(file) = listed.iter().find(is_resized) {
            tracing::warn!("{} has changed size in the replica", file.id);
            self.damaged = true;
        }
        let plan = position.map(|txid| listed.plan(txid));
        if let Some(Err(error)) = &plan {
            tracing::warn!(%error, "the replica has lost files; writing a new snapshot");
        }
        if let Some(file) = plan.iter().flatten().flatten().find(|file| file.is_cut_short()) {
            tracing::warn!("{} has been cut short in the replica", file.id);
            self.damaged = true;
        }
        self.whole = matches!(plan, Some(Ok(_)));
        self.ownership.listed(sent);
        (self.catalog, self.needs_listing) = (listed, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a level, two TXIDs and a size.
    fn catalog(files: &[(u8, u64, u64, u64)]) -> Catalog {
        let mut catalog = Catalog::default();
        for &(level, min, max, size) in files {
            let [min, max] = [min, max].map(|it| Txid::new(it).unwrap());
            let id = FileId { level: Level::new(level).unwrap(), min, max };
            catalog.insert(FileInfo { id, size, time: jiff::Timestamp::UNIX_EPOCH });
        }
        catalog
    }

    #[test]
    fn only_a_level_1_file_that_is_still_there_shows_an_upload_to_be_late() {
        let (first, second, later) = ((1, 2, 4, 500), (2, 2, 4, 500), (1, 5, 6, 500));
        let mut cache = CatalogCache::new(None);
        cache.catalog = catalog(&[(0, 2, 2, 200), (0, 4, 4, 200), first, second, later]);
        let (at_freed_name, at_known_name) = ((0, 3, 3, 300), (0, 4, 4, 300));
        for (listed, uploads_overwrite, newcomer) in [
            (vec![first, at_freed_name], true, None),
            (vec![first, at_known_name], false, None),
            (vec![first, at_known_name], true, Some(4)),
            (vec![second, later, at_freed_name], false, Some(3)),
            (vec![first, at_freed_name, (9, 1, 2, 900)], false, Some(2)),
        ] {
            let found = cache.newcomer_after_loss(&catalog(&listed), None, uploads_overwrite);
            assert_eq!(found.map(|id| id.max.get()), newcomer, "{listed:?}");
        }
    }
}
