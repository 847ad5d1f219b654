//! Following a live SQLite database through its WAL.
//!
//! Closing any descriptor of a database or its `-shm` drops every SQLite lock that this process
//! holds on it. Code outside this module therefore reads a live database only through SQLite,
//! [`is_database`] or [`View`].

use std::path::Path;

use crate::page_table::PageTable;
use crate::{PageCount, PageSize, Pgno, Result};

/// Whether the file starts with SQLite's magic. Safe on a database that this process has open.
pub fn is_database(_path: &Path) -> Result<bool> {
    todo!()
}

/// One committed state of a database, pinned by a read transaction while writers go on.
pub struct View {}

impl View {
    /// Pins the present state of an existing database, in any journal mode, and changes nothing.
    pub fn open(_db: &Path) -> Result<Self> {
        todo!()
    }

    pub fn page_size(&self) -> PageSize {
        todo!()
    }

    pub fn pages(&self) -> PageCount {
        todo!()
    }

    /// The content of the given ascending pages, end to end.
    pub fn read(&self, _pages: &[Pgno]) -> Result<Vec<u8>> {
        todo!()
    }

    /// Hashes every page.
    pub fn table(&self) -> Result<PageTable> {
        todo!()
    }
}
