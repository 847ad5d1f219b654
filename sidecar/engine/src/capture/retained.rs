//! Pages of one committed state, kept readable for as long as an upload needs them.
//!
//! They are read from the database at first, which stops checkpoints. If the store is so slow that
//! the WAL grows by more than the pages' own size, they move to a temporary file.

use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::mutex::lock;
use base::sys::fs::FileExt;
use base::{Error, PageSize, Pgno, Result};
use tokio::time::Instant;

use super::view::View;

/// A WAL may always grow by this much before pages are moved.
const WAL_GROWTH_MIN: u64 = 16 << 20;
/// An upload that has read no page for this long is taken to be stuck.
const STUCK_AFTER: Duration = Duration::from_secs(5);

pub struct Retained {
    /// Ascending.
    pub pages: Arc<[Pgno]>,
    page_size: PageSize,
    /// How much had been written to the WAL when the state was captured.
    wal_written: u64,
    last_read: Mutex<Instant>,
    place: Mutex<Place>,
}

#[derive(Clone)]
enum Place {
    Database(View),
    /// Each page lies at its offset in the database.
    Spilled(Arc<File>),
    Lost(Error),
}

impl Retained {
    pub(super) fn new(view: View, pages: Arc<[Pgno]>, wal_written: u64) -> Self {
        let page_size = view.page_size();
        let (last_read, place) = (Mutex::new(Instant::now()), Mutex::new(Place::Database(view)));
        Self { pages, page_size, wal_written, last_read, place }
    }

    pub fn bytes(&self) -> u64 {
        self.pages.len() as u64 * u64::from(self.page_size.get())
    }

    /// The content of some of the pages, end to end.
    pub fn read(&self, pages: &[Pgno]) -> Result<Vec<u8>> {
        *lock(&self.last_read) = Instant::now();
        let place = lock(&self.place).clone();
        match place {
            Place::Database(view) => view.read(pages),
            Place::Spilled(file) => {
                let mut content = vec![0; pages.len() * self.page_size.bytes()];
                for (&page, target) in pages.iter().zip(content.chunks_mut(self.page_size.bytes()))
                {
                    file.read_exact_at(target, self.page_size.offset_of(page))?;
                }
                Ok(content)
            }
            Place::Lost(error) => Err(error),
        }
    }

    /// Lets go of the database if the WAL has grown too much. Where the pages cannot be moved they
    /// are dropped: an upload can start again, but the application cannot do without its disk.
    ///
    /// With several replicas, uploads overlap and may hold the WAL in turns, so its growth counts from
    /// `held_since`, when the first began to. And one that is stuck gets no room for its size.
    pub(super) fn spill_if_outgrown(
        &self,
        wal_written: u64,
        held_since: Option<u64>,
        create: impl Fn() -> Result<File>,
    ) {
        let Place::Database(view) = lock(&self.place).clone() else { return };
        let since = held_since.map_or(self.wal_written, |it| it.min(self.wal_written));
        let is_stuck = held_since.is_some() && lock(&self.last_read).elapsed() >= STUCK_AFTER;
        if wal_written - since < WAL_GROWTH_MIN.max(if is_stuck { 0 } else { self.bytes() }) {
            return;
        }
        let spill = || {
            let file = create()?;
            for pages in self.pages.chunks(ltx::batch_pages(self.page_size)) {
                for (&page, content) in
                    pages.iter().zip(view.read(pages)?.chunks(self.page_size.bytes()))
                {
                    file.write_all_at(content, self.page_size.offset_of(page))?;
                }
            }
            Result::<_>::Ok(Place::Spilled(Arc::new(file)))
        };
        *lock(&self.place) = spill().unwrap_or_else(|error| {
            Place::Lost(Error::damaged(format!("cannot keep the pages of a slow upload: {error}")))
        });
    }
}
