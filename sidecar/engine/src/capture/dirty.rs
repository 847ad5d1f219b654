//! The pages that may differ from the replica's.

use std::collections::BTreeSet;

use base::{PageCount, PageSize, Pgno};

use crate::wal::Frame;

/// It holds page numbers only, so an outage of any length costs no more than the database's size
/// in numbers.
#[derive(Clone, Debug, Default)]
pub struct Dirty {
    written: BTreeSet<Pgno>,
    /// Every page above this size is suspect. SQLite need not write a page that it grows over.
    smallest: Option<PageCount>,
}

impl Dirty {
    pub fn all() -> Self {
        Self { written: BTreeSet::new(), smallest: Some(PageCount(0)) }
    }

    pub fn of(written: impl IntoIterator<Item = Pgno>) -> Self {
        Self { written: written.into_iter().collect(), smallest: None }
    }

    pub fn is_empty(&self) -> bool {
        self.written.is_empty() && self.smallest.is_none()
    }

    /// At least the number of [`Self::suspects`].
    pub fn count(&self, before: PageCount, now: PageCount) -> u64 {
        self.written.len() as u64 + u64::from(now.0 - self.stable(before, now).0)
    }

    /// The size up to which only written pages are suspect.
    fn stable(&self, before: PageCount, now: PageCount) -> PageCount {
        self.smallest.unwrap_or(now).min(before).min(now)
    }

    fn wrote(&mut self, page: Pgno) {
        if self.smallest.is_none_or(|smallest| smallest.holds(page)) {
            self.written.insert(page);
        }
    }

    pub fn note(&mut self, frame: Frame) {
        self.wrote(frame.page);
        if let Some(pages) = frame.commit {
            self.had_size(pages);
        }
    }

    /// Notes a size that the database has had.
    fn had_size(&mut self, pages: PageCount) {
        self.smallest = Some(self.smallest.map_or(pages, |smallest| smallest.min(pages)));
    }

    pub fn absorb(&mut self, other: &Self) {
        other.written.iter().for_each(|&page| self.wrote(page));
        if let Some(pages) = other.smallest {
            self.had_size(pages);
        }
    }

    /// The pages to compare, ascending, for a database that went from `before` to `now`.
    pub fn suspects(
        &self,
        before: PageCount,
        now: PageCount,
        size: PageSize,
    ) -> impl Iterator<Item = Pgno> {
        let stable = self.stable(before, now);
        let written = self.written.iter().copied().take_while(move |&page| stable.holds(page));
        written.filter(move |&page| page != size.lock_page()).chain(now.pages_above(stable, size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suspects(written: &[u32], sizes: &[u32], before: u32, now: u32, page_size: u32) -> Vec<u32> {
        let mut dirty = Dirty::default();
        written.iter().for_each(|&page| dirty.wrote(Pgno::new(page).unwrap()));
        sizes.iter().for_each(|&pages| dirty.had_size(PageCount(pages)));
        let pages =
            dirty.suspects(PageCount(before), PageCount(now), PageSize::new(page_size).unwrap());
        pages.map(Pgno::get).collect()
    }

    #[test]
    fn growth_and_regrowth_are_suspect_even_when_unwritten() {
        assert_eq!(suspects(&[2], &[7], 5, 7, 4096), [2, 6, 7]);
        assert_eq!(suspects(&[1, 6], &[3, 6], 6, 6, 4096), [1, 4, 5, 6]);
    }

    #[test]
    fn pages_past_the_end_and_the_lock_page_never_are() {
        assert_eq!(suspects(&[1, 9], &[9, 4], 9, 4, 4096), [1]);
        assert_eq!(suspects(&[], &[16386], 16383, 16386, 65536), [16384, 16386]);
    }
}
