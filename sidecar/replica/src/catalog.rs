//! The files of a replica, in memory.

use std::collections::BTreeMap;

use base::Txid;

use super::{FileId, FileInfo, Level};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    /// For each level, by last and then first TXID.
    levels: [BTreeMap<(Txid, Txid), FileInfo>; 10],
}

impl Catalog {
    pub fn insert(&mut self, file: FileInfo) {
        self.levels[usize::from(file.id.level.get())].insert((file.id.max, file.id.min), file);
    }

    pub fn remove(&mut self, id: FileId) -> Option<FileInfo> {
        self.levels[usize::from(id.level.get())].remove(&(id.max, id.min))
    }

    pub fn get(&self, id: FileId) -> Option<&FileInfo> {
        self.levels[usize::from(id.level.get())].get(&(id.max, id.min))
    }

    pub fn len(&self) -> usize {
        self.levels.iter().map(BTreeMap::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The files of a level, oldest first.
    pub fn files(&self, level: Level) -> impl DoubleEndedIterator<Item = &FileInfo> + Clone {
        self.levels[usize::from(level.get())].values()
    }

    /// The file of a level that reaches furthest.
    pub fn last(&self, level: Level) -> Option<&FileInfo> {
        self.files(level).next_back()
    }

    /// Every file, level by level.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &FileInfo> + Clone {
        self.levels.iter().flat_map(BTreeMap::values)
    }

    /// The highest TXID at any level, whether or not it can be restored.
    pub fn newest(&self) -> Option<Txid> {
        Level::all().filter_map(|level| self.last(level)).map(|file| file.id.max).max()
    }

    /// The files that end at a TXID, lowest level first.
    pub fn ending_at(&self, txid: Txid) -> impl Iterator<Item = &FileInfo> {
        let range = (txid, Txid::FIRST)..=(txid, txid);
        self.levels.iter().flat_map(move |files| files.range(range.clone()).map(|(_, file)| file))
    }

    /// For each TXID at which a file ends, ascending, the one of the lowest level.
    pub fn ends(&self) -> Vec<FileInfo> {
        let mut files: Vec<_> = self.iter().copied().collect();
        files.sort_by_key(|file| file.id.max);
        files.dedup_by_key(|file| file.id.max);
        files
    }
}

impl FromIterator<FileInfo> for Catalog {
    fn from_iter<I: IntoIterator<Item = FileInfo>>(files: I) -> Self {
        let mut catalog = Self::default();
        files.into_iter().for_each(|file| catalog.insert(file));
        catalog
    }
}
