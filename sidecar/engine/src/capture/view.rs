//! One committed state of a live database, page by page.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use base::{Context, PageCount, PageSize, Pgno, Result};
use ltx::digest::PageHash;
use ltx::page_table::PageTable;

use super::dirty::Dirty;
use super::read_lock::ReadLock;
use crate::state_dir::Stamp;
use crate::wal::Frames;

/// Small enough to stay in the processor's cache between the read and the hash.
const HASH_BATCH_BYTES: usize = 256 << 10;
/// Less than this is not worth a thread.
const HASH_THREAD_BYTES: usize = 4 << 20;
const HASH_THREADS_MAX: usize = 4;
/// The threads share this many pages at a time, so that no second table is held.
const HASH_STRETCH_PAGES: usize = 32 << 10;

/// One committed state of a database, held by a read transaction while writers go on.
///
/// While it lives, checkpoints stop at its state and the WAL grows.
#[derive(Clone)]
pub struct View {
    pub(super) page_size: PageSize,
    pub(super) pages: PageCount,
    /// The pages that the database file does not have yet.
    pub(super) in_wal: Arc<BTreeMap<Pgno, Frames>>,
    pub(super) read_lock: Arc<ReadLock>,
}

impl View {
    pub fn page_size(&self) -> PageSize {
        self.page_size
    }

    pub fn pages(&self) -> PageCount {
        self.pages
    }

    /// The content of the given ascending pages, end to end.
    pub fn read(&self, pages: &[Pgno]) -> Result<Vec<u8>> {
        let mut content = vec![0; pages.len() * self.page_size.bytes()];
        self.read_into(pages, &mut content)?;
        Ok(content)
    }

    fn read_into(&self, pages: &[Pgno], mut content: &mut [u8]) -> Result<()> {
        let size = self.page_size;
        let (files, frame_of) = (self.read_lock.files(), |page: &Pgno| self.in_wal.get(page));
        let adjacent_in_file = |a: &Pgno, b: &Pgno| {
            b.index() == a.index() + 1 && frame_of(a).or(frame_of(b)).is_none()
        };
        for run in pages.chunk_by(adjacent_in_file) {
            let (target, rest) = content.split_at_mut(run.len() * size.bytes());
            content = rest;
            match frame_of(&run[0]) {
                Some(frame) => files.read_wal(target, frame.page_offset(size)),
                None => files.read_db(target, size.offset_of(run[0])),
            }
            .during(|| format!("read page {} of the database", run[0]))?;
        }
        Ok(())
    }

    /// Hashes every page.
    pub fn table(&self) -> Result<PageTable> {
        Ok(self.rehash(None, &Dirty::all(), &AtomicU64::new(0))?.0)
    }

    /// The pages that the database file may have otherwise, ascending.
    pub(crate) fn pages_in_wal(&self) -> impl Iterator<Item = Pgno> {
        self.in_wal.keys().copied()
    }

    /// The pages in which this state may differ from the table of a stamp that the file still has.
    pub(super) fn unstamped(&self, stamp: &Stamp) -> Dirty {
        Dirty::of(stamp.except.iter().copied().chain(self.pages_in_wal()))
    }

    /// As [`Self::table`], but it hashes only what the stamp of `saved` leaves open.
    pub(crate) fn table_by(&self, stamp: &Stamp, saved: &PageTable) -> Result<PageTable> {
        Ok(self.rehash(Some(saved), &self.unstamped(stamp), &AtomicU64::new(0))?.0)
    }

    /// The page table of this state. Given an `earlier` one, it reads only the `dirty` pages, and
    /// also lists those that differ. `read` counts bytes.
    pub(crate) fn rehash(
        &self,
        earlier: Option<&PageTable>,
        dirty: &Dirty,
        read: &AtomicU64,
    ) -> Result<(PageTable, Vec<Pgno>)> {
        let mut table = earlier.cloned().unwrap_or_else(|| PageTable::new(self.page_size));
        let mut suspects = dirty.suspects(table.pages(), self.pages, self.page_size);
        table.resize(self.pages);
        let mut changed = Vec::new();
        loop {
            let stretch: Vec<_> = suspects.by_ref().take(HASH_STRETCH_PAGES).collect();
            if stretch.is_empty() {
                return Ok((table, changed));
            }
            for (&page, hash) in stretch.iter().zip(self.hashes(&stretch, read)?) {
                if earlier.and_then(|earlier| earlier.get(page)) != Some(hash) {
                    table.set(page, hash);
                    changed.extend(earlier.map(|_| page));
                }
            }
        }
    }

    /// On several threads, if the pages are many.
    fn hashes(&self, pages: &[Pgno], read: &AtomicU64) -> Result<Vec<PageHash>> {
        let mut hashes = vec![PageHash::default(); pages.len()];
        let worthwhile = pages.len() * self.page_size.bytes() / HASH_THREAD_BYTES;
        if worthwhile < 2 {
            self.hash_into(pages, &mut hashes, read)?;
            return Ok(hashes);
        }
        let threads =
            std::thread::available_parallelism()?.get().min(worthwhile).min(HASH_THREADS_MAX);
        let share = pages.len().div_ceil(threads);
        std::thread::scope(|scope| {
            let shares = pages.chunks(share).zip(hashes.chunks_mut(share));
            let workers: Vec<_> = shares
                .map(|(pages, into)| scope.spawn(|| self.hash_into(pages, into, read)))
                .collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("hashing does not panic"))
        })?;
        Ok(hashes)
    }

    fn hash_into(&self, pages: &[Pgno], hashes: &mut [PageHash], read: &AtomicU64) -> Result<()> {
        let size = self.page_size.bytes();
        let batch = HASH_BATCH_BYTES / size;
        let mut buffer = vec![0; batch.min(pages.len()) * size];
        for (pages, hashes) in pages.chunks(batch).zip(hashes.chunks_mut(batch)) {
            let content = &mut buffer[..pages.len() * size];
            self.read_into(pages, content)?;
            for ((&page, content), hash) in pages.iter().zip(content.chunks(size)).zip(hashes) {
                *hash = PageHash::of(page, content);
            }
            read.fetch_add(content.len() as u64, Ordering::Relaxed);
        }
        Ok(())
    }
}
