//! The hash of every page of one state of a database.

use crate::digest::{Digest, PageHash};
use crate::{PageCount, PageSize, Pgno};

/// Costs 16 bytes a page. A page that nothing has supplied, such as the lock page, hashes to zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageTable {
    page_size: PageSize,
    hashes: Vec<PageHash>,
    digest: Digest,
}

impl PageTable {
    pub fn new(page_size: PageSize) -> Self {
        Self { page_size, hashes: Vec::new(), digest: Digest::default() }
    }

    pub fn page_size(&self) -> PageSize {
        self.page_size
    }

    pub fn pages(&self) -> PageCount {
        PageCount(self.hashes.len() as u32)
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn get(&self, page: Pgno) -> Option<PageHash> {
        self.hashes.get(page.index()).copied()
    }

    /// Grows the table if the page lies beyond it.
    pub fn set(&mut self, page: Pgno, hash: PageHash) {
        if !self.pages().holds(page) {
            self.resize(PageCount(page.get()));
        }
        self.digest.remove(std::mem::replace(&mut self.hashes[page.index()], hash));
        self.digest.add(hash);
    }

    pub fn resize(&mut self, pages: PageCount) {
        for &dropped in self.hashes.iter().skip(pages.0 as usize) {
            self.digest.remove(dropped);
        }
        self.hashes.resize(pages.0 as usize, PageHash::default());
    }
}
