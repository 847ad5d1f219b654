//! A state of a replica as a source of pages for SQLite, which cannot wait as a future does.

use base::{PageCount, PageSize, Pgno, Result};
use replica::pages::{Cache, PageReader};
use replica::timeline::State;
use tokio::runtime::Handle;

use crate::vfs::Pages;

/// A read blocks its thread, so SQLite must run off the threads of the runtime, which needs several.
pub struct Remote {
    reader: PageReader,
    runtime: Handle,
}

impl Remote {
    pub async fn open(state: State, cache: &Cache) -> Result<Self> {
        Ok(Self { reader: PageReader::open(state, cache).await?, runtime: Handle::current() })
    }
}

impl Pages for Remote {
    fn page_size(&self) -> PageSize {
        self.reader.page_size()
    }

    fn page_count(&self) -> PageCount {
        self.reader.page_count()
    }

    fn read(&mut self, page: Pgno) -> Result<Vec<u8>> {
        self.runtime.block_on(self.reader.read(page))
    }
}
