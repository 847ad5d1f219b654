//! The restored database in its temporary file, before it is installed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::paths::companion;
use base::sys::fs::FileExt;
use base::{Code, Context, Error, PageCount, PageSize, Pgno, Result};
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
    /// The ascending pages that the file has, if the existing copy is to supply the others.
    present: Option<Vec<Pgno>>,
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
        let mut present = assembly.fetched.clone();
        let older = older.filter(|(state, _)| state.table.page_size() == size);
        if let Some(((state, receipt), present)) = older.zip(present.as_mut()) {
            let first = [(Pgno::FIRST, state.first_page.clone())];
            let originals = receipt.map_or(&first[..], |receipt| &receipt.originals);
            for (page, content) in originals.iter().filter(|it| assembly.header.commit.holds(it.0))
            {
                if let Err(at) = present.binary_search(page) {
                    write_pages(&file, size, &[*page], content)?;
                    present.insert(at, *page);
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
            present,
        })
    }

    pub fn page_size(&self) -> PageSize {
        self.state.table.page_size()
    }

    /// Whether the file has the page.
    pub fn has(&self, page: Pgno) -> bool {
        self.present.as_ref().is_none_or(|present| present.binary_search(&page).is_ok())
    }

    /// The content of some ascending pages that the file has.
    pub fn read(&self, pages: &[Pgno]) -> Result<Vec<u8>> {
        let mut content = read_pages(&self.file, self.page_size(), pages)?;
        if pages.first() == Some(&Pgno::FIRST) {
            content[..self.state.first_page.len()].copy_from_slice(&self.state.first_page);
        }
        Ok(content)
    }

    /// Copies in the pages that the existing copy was to supply.
    pub fn fill(&mut self, db: &Path) -> Result<()> {
        let lacking = self.present.iter().flat_map(|_| self.state.table.page_numbers());
        let absent: Vec<_> = lacking.filter(|&page| !self.has(page)).collect();
        if !absent.is_empty() {
            let view = open_view(db).map_err(|_| older_state_changed())?;
            copy_pages(&view, &absent, &self.state.table, &self.file)?;
        }
        self.present = None;
        Ok(())
    }

    /// Runs `work` on a connection that can only read. The pages that the file lacks are read from
    /// the copy `db` as they are needed.
    pub fn inspect<T>(&self, db: &Path, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        if self.read_lock.is_some() {
            return work(&connect(&self.path)?);
        }
        let view = |_| open_view(db).map_err(|_| older_state_changed());
        let rest = self.present.as_ref().map(view).transpose()?.zip(self.present.clone());
        let pages = DraftPages { file: self.file.clone(), table: self.state.table.clone(), rest };
        let connection = query::vfs::open(pages)?;
        let outcome = work(&connection);
        connection.failure().map_or(outcome, Err)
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

struct DraftPages {
    file: Arc<File>,
    table: PageTable,
    /// The existing copy, which supplies all but these ascending pages.
    rest: Option<(View, Vec<Pgno>)>,
}

impl query::vfs::Pages for DraftPages {
    fn page_size(&self) -> PageSize {
        self.table.page_size()
    }

    fn page_count(&self) -> PageCount {
        self.table.pages()
    }

    fn read(&mut self, page: Pgno) -> Result<Vec<u8>> {
        match &self.rest {
            Some((view, present)) if present.binary_search(&page).is_err() => {
                read_expected(view, &[page], &self.table)
            }
            _ => read_pages(&self.file, self.page_size(), &[page]),
        }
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
    let copy = |batch| write_pages(to, size, batch, &read_expected(view, batch, expected)?);
    pages.chunks(batch_pages(size)).try_for_each(copy)
}

fn read_expected(view: &View, pages: &[Pgno], expected: &PageTable) -> Result<Vec<u8>> {
    let size = expected.page_size();
    if view.page_size() != size || pages.last().is_some_and(|&page| !view.pages().holds(page)) {
        return Err(older_state_changed());
    }
    let content = view.read(pages)?;
    let mut found = pages.iter().zip(content.chunks_exact(size.bytes()));
    match found.all(|(&page, bytes)| expected.get(page) == Some(PageHash::of(page, bytes))) {
        true => Ok(content),
        false => Err(older_state_changed()),
    }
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
