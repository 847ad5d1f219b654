//! The hash of every page of one state of a database.

use std::sync::Arc;

use base::{PageCount, PageSize, Pgno};

use crate::digest::{Digest, PageHash};

const BLOCK_PAGES: usize = 1024;

type Block = Arc<Vec<PageHash>>;

/// Costs 16 bytes a page, and a clone shares every block in which it does not differ.
/// A page that nothing has supplied, such as the lock page, hashes to zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageTable {
    page_size: PageSize,
    pages: PageCount,
    /// Every block but the last has [`BLOCK_PAGES`] hashes.
    blocks: Arc<Vec<Block>>,
    digest: Digest,
}

impl PageTable {
    pub fn new(page_size: PageSize) -> Self {
        Self { page_size, pages: PageCount(0), blocks: Arc::default(), digest: Digest::default() }
    }

    /// `read` gives the hashes of this many further pages, among which the lock page does not count.
    pub fn from_hashes(
        page_size: PageSize,
        pages: PageCount,
        mut read: impl FnMut(usize) -> Option<Vec<PageHash>>,
    ) -> Option<Self> {
        let (mut blocks, mut digest) = (Vec::new(), Digest::default());
        for start in (0..pages.0 as usize).step_by(BLOCK_PAGES) {
            let length = BLOCK_PAGES.min(pages.0 as usize - start);
            let lock_at =
                page_size.lock_page().index().checked_sub(start).filter(|&at| at < length);
            let mut block = read(length - usize::from(lock_at.is_some()))?;
            block.iter().for_each(|&hash| digest.add(hash));
            lock_at.inspect(|&at| block.insert(at, PageHash::default()));
            blocks.push(Arc::new(block));
        }
        Some(Self { page_size, pages, blocks: Arc::new(blocks), digest })
    }

    pub fn page_size(&self) -> PageSize {
        self.page_size
    }

    pub fn pages(&self) -> PageCount {
        self.pages
    }

    /// Every page but the lock page, ascending.
    pub fn page_numbers(&self) -> impl Iterator<Item = Pgno> + Clone + use<> {
        self.pages.pages(self.page_size)
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn get(&self, page: Pgno) -> Option<PageHash> {
        self.blocks.get(page.index() / BLOCK_PAGES)?.get(page.index() % BLOCK_PAGES).copied()
    }

    /// The pages that `other` lacks, or has otherwise.
    pub fn differing_from(&self, other: &Self) -> impl Iterator<Item = Pgno> + Clone {
        let is_shared = |&(number, block): &(usize, &Block)| {
            other.blocks.get(number).is_some_and(|theirs| Arc::ptr_eq(block, theirs))
        };
        let own = self.blocks.iter().enumerate().filter(move |block| !is_shared(block));
        let indexes = own.flat_map(|(number, block)| (number * BLOCK_PAGES..).take(block.len()));
        (indexes.filter_map(|index| Pgno::new(index as u32 + 1)))
            .filter(|&page| page != self.page_size.lock_page() && self.get(page) != other.get(page))
    }

    /// Grows the table if the page lies beyond it.
    pub fn set(&mut self, page: Pgno, hash: PageHash) {
        if !self.pages.holds(page) {
            self.resize(PageCount(page.get()));
        }
        self.set_all(&[(page, hash)]);
    }

    /// The table must hold these pages.
    pub fn set_all(&mut self, entries: &[(Pgno, PageHash)]) {
        let (blocks, number) =
            (Arc::make_mut(&mut self.blocks), |it: Pgno| it.index() / BLOCK_PAGES);
        for run in entries.chunk_by(|a, b| number(a.0) == number(b.0)) {
            let block = Arc::make_mut(&mut blocks[number(run[0].0)]);
            for &(page, hash) in run {
                self.digest.remove(std::mem::replace(&mut block[page.index() % BLOCK_PAGES], hash));
                self.digest.add(hash);
            }
        }
    }

    pub fn resize(&mut self, pages: PageCount) {
        let (old, new) = (self.pages.0 as usize, pages.0 as usize);
        for index in new..old {
            self.digest.remove(self.blocks[index / BLOCK_PAGES][index % BLOCK_PAGES]);
        }
        let blocks = Arc::make_mut(&mut self.blocks);
        if blocks.len() < new / BLOCK_PAGES {
            // They share one block until they are set, so a few pages of a large table cost little.
            blocks.resize(new / BLOCK_PAGES, Arc::new(vec![PageHash::default(); BLOCK_PAGES]));
        }
        blocks.resize_with(new.div_ceil(BLOCK_PAGES), Arc::default);
        for (number, block) in blocks.iter_mut().enumerate().skip(old.min(new) / BLOCK_PAGES) {
            let length = BLOCK_PAGES.min(new - number * BLOCK_PAGES);
            if block.len() != length {
                let block = Arc::make_mut(block);
                block.reserve_exact(length.next_power_of_two().saturating_sub(block.len()));
                block.resize(length, PageHash::default());
            }
        }
        self.pages = pages;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_and_its_clones_each_act_as_a_plain_list() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut list) = (PageTable::new(PageSize::new(512).unwrap()), Vec::new());
        let mut clones = Vec::new();
        for _ in 0..400 {
            // Around the ends of blocks.
            let number = (random.usize(..4) * BLOCK_PAGES + random.usize(..5)).saturating_sub(2);
            if let Some(page) = Pgno::new(number as u32).filter(|_| random.bool()) {
                list.resize(list.len().max(number), PageHash::default());
                list[page.index()] = PageHash(random.u128(..));
                table.set(page, list[page.index()]);
            } else {
                list.resize(number, PageHash::default());
                table.resize(PageCount(number as u32));
            }
            clones.push((table.clone(), list.clone()));
        }
        for pair in clones.windows(2) {
            let [(old, old_list), (new, new_list)] = pair else { unreachable!() };
            let expected = (0..new_list.len()).filter(|&at| new_list.get(at) != old_list.get(at));
            assert!(new.differing_from(old).map(Pgno::index).eq(expected));
        }
        for (table, list) in clones {
            let hashes: Vec<_> = (1..).map_while(|page| table.get(Pgno::new(page)?)).collect();
            assert_eq!((table.pages().0 as usize, &hashes), (list.len(), &list));
            assert_eq!(table.digest(), list.into_iter().collect());
        }
    }
}
