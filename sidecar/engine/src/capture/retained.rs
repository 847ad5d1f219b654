//! Pages of one committed state, kept readable for as long as an upload needs them.
//!
//! They are read from the database at first, which stops checkpoints. If the store is so slow that
//! the WAL grows by more than the pages' own size, they move to a temporary file.

use std::fs::File;
use std::sync::{Arc, Mutex};

use base::mutex::lock;
use base::sys::fs::FileExt;
use base::{Error, PageSize, Pgno, Result};

use super::view::View;

/// A WAL may always grow by this much before pages are moved.
const WAL_GROWTH_MIN: u64 = 16 << 20;

pub struct Retained {
    /// Ascending.
    pub pages: Arc<[Pgno]>,
    page_size: PageSize,
    /// How much had been written to the WAL when the state was captured.
    wal_written: u64,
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
        Self { pages, page_size, wal_written, place: Mutex::new(Place::Database(view)) }
    }

    pub fn bytes(&self) -> u64 {
        self.pages.len() as u64 * u64::from(self.page_size.get())
    }

    /// The content of some of the pages, end to end.
    pub fn read(&self, pages: &[Pgno]) -> Result<Vec<u8>> {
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
    pub(super) fn spill_if_outgrown(&self, wal_written: u64, create: impl Fn() -> Result<File>) {
        let Place::Database(view) = lock(&self.place).clone() else { return };
        if wal_written - self.wal_written < self.bytes().max(WAL_GROWTH_MIN) {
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
