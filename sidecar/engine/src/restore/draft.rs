//! The restored database in its temporary file, before it is installed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::paths::companion;
use base::sys::fs::FileExt;
use base::{Code, Context, Error, PageSize, Pgno, Result};
use ltx::batch_pages;
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use rusqlite::Connection;

use super::local::{State, connect};
use crate::capture::{View, open_view};
use crate::state_dir::{ORIGINALS_BYTES_MAX, Receipt};
use replica::assemble::Assembly;

pub(crate) struct Draft {
    /// A read transaction. While it lasts, what the caller commits stays in the WAL, and the file
    /// keeps the replica's version of every page.
    read_lock: Option<Connection>,
    pub path: PathBuf,
    pub file: Arc<File>,
    /// What is to be installed.
    pub state: State,
    /// The ascending pages that the file lacks, because the existing copy has them.
    pub absent: Vec<Pgno>,
    /// The replica's version of page 1, and of the pages that the caller altered.
    pub originals: Vec<(Pgno, Vec<u8>)>,
}

pub(crate) fn older_state_changed() -> Error {
    Error::of(Code::CopyChangedDuringRestore, "the copy changed during the restore")
}

impl Draft {
    /// `older` is the database that the assembly was built on, with the receipt of its restore.
    pub fn new(assembly: &Assembly, older: Option<(&State, Option<&Receipt>)>) -> Result<Self> {
        let (file, size) = (assembly.file.clone(), assembly.header.page_size);
        file.set_len(assembly.header.commit.bytes(size)).during(|| "size the restored database")?;
        let mut absent = assembly.from_older.clone();
        if let Some((state, receipt)) = older {
            let first = [(Pgno::FIRST, state.first_page.clone())];
            let originals = receipt.map_or(&first[..], |receipt| &receipt.originals);
            absent.retain(|page| originals.binary_search_by_key(page, |it| it.0).is_err());
            for (page, content) in originals {
                if assembly.from_older.binary_search(page).is_ok() {
                    write_pages(&file, size, &[*page], content)?;
                }
            }
        }
        let first_page = read_pages(&file, size, &[Pgno::FIRST])?;
        Ok(Self {
            read_lock: None,
            path: assembly.path.clone(),
            file,
            originals: vec![(Pgno::FIRST, first_page.clone())],
            state: State { table: assembly.table.clone(), first_page },
            absent,
        })
    }

    pub fn page_size(&self) -> PageSize {
        self.state.table.page_size()
    }

    /// The content of some ascending pages that are not absent.
    pub fn read(&self, pages: &[Pgno]) -> Result<Vec<u8>> {
        let mut content = read_pages(&self.file, self.page_size(), pages)?;
        if pages.first() == Some(&Pgno::FIRST) {
            content[..self.state.first_page.len()].copy_from_slice(&self.state.first_page);
        }
        Ok(content)
    }

    /// Copies in the pages that the existing copy was to supply.
    pub fn fill(&mut self, db: &Path) -> Result<()> {
        if !self.absent.is_empty() {
            let view = open_view(db).map_err(|_| older_state_changed())?;
            copy_pages(&view, &self.absent, &self.state.table, &self.file)?;
            self.absent.clear();
        }
        Ok(())
    }

    /// Lets the caller open the filled file with SQLite.
    pub fn open_for_commits(&mut self) -> Result<()> {
        if self.read_lock.is_none() {
            let read_lock = connect(&self.path)?;
            read_lock.execute_batch("BEGIN")?;
            read_lock.pragma_query_value(None, "schema_version", |_| Ok(()))?;
            self.read_lock = Some(read_lock);
        }
        Ok(())
    }

    /// Checkpoints what the caller committed, after saving the replica's version of those pages.
    pub fn absorb_commits(&mut self) -> Result<()> {
        let Some(read_lock) = self.read_lock.take() else { return Ok(()) };
        if companion(&self.path, "-wal").metadata().is_ok_and(|wal| wal.len() > 0) {
            let altered = State::of(&open_view(&self.path)?)?;
            let (before, size) = (&self.state.table, self.page_size());
            let differing = before.page_numbers().skip(1);
            let differing = differing.filter(|&page| before.get(page) != altered.table.get(page));
            for page in differing.take(ORIGINALS_BYTES_MAX / size.bytes()) {
                self.originals.push((page, read_pages(&self.file, size, &[page])?));
            }
            self.state = altered;
        }
        read_lock.execute_batch("COMMIT")?;
        if !empty_wal(&read_lock)? {
            return Err(Error::failed("the restored database is still in use"));
        }
        Ok(())
    }
}

/// Moves the whole WAL into the database file. False if another connection is in the way.
pub(crate) fn empty_wal(connection: &Connection) -> Result<bool> {
    let busy: bool =
        connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
    Ok(!busy)
}

/// Copies ascending pages, each of which must have its hash in `expected`.
pub(crate) fn copy_pages(
    view: &View,
    pages: &[Pgno],
    expected: &PageTable,
    to: &File,
) -> Result<()> {
    let size = expected.page_size();
    if view.page_size() != size || pages.last().is_some_and(|&page| !view.pages().holds(page)) {
        return Err(older_state_changed());
    }
    for batch in pages.chunks(batch_pages(size)) {
        let content = view.read(batch)?;
        let mut found = batch.iter().zip(content.chunks_exact(size.bytes()));
        if found.any(|(&page, bytes)| expected.get(page) != Some(PageHash::of(page, bytes))) {
            return Err(older_state_changed());
        }
        write_pages(to, size, batch, &content)?;
    }
    Ok(())
}

fn runs(pages: &[Pgno]) -> impl Iterator<Item = &[Pgno]> {
    pages.chunk_by(|a, b| a.get() + 1 == b.get())
}

pub(crate) fn read_pages(file: &File, size: PageSize, pages: &[Pgno]) -> Result<Vec<u8>> {
    let mut content = vec![0; pages.len() * size.bytes()];
    let mut rest = &mut content[..];
    for run in runs(pages) {
        let (bytes, later) = rest.split_at_mut(run.len() * size.bytes());
        file.read_exact_at(bytes, size.offset_of(run[0]))
            .during(|| "read the restored database")?;
        rest = later;
    }
    Ok(content)
}

pub(crate) fn write_pages(
    file: &File,
    size: PageSize,
    pages: &[Pgno],
    mut content: &[u8],
) -> Result<()> {
    for run in runs(pages) {
        let (bytes, later) = content.split_at(run.len() * size.bytes());
        file.write_all_at(bytes, size.offset_of(run[0]))
            .during(|| "write the restored database")?;
        content = later;
    }
    Ok(())
}
