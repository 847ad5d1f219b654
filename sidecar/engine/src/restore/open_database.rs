//! Giving a new state to a database that others have open in WAL mode, in one write transaction.

use base::{Pgno, Result};
use ltx::batch_pages;
use rusqlite::backup::{Backup, StepResult};
use rusqlite::types::Null;
use rusqlite::{Connection, TransactionBehavior};

use super::draft::Draft;
use super::local::State;
use crate::db_header::{self, SCHEMA_COOKIE};

const WRITE_PAGE: &str = "INSERT INTO sqlite_dbpage (pgno, data) VALUES (?1, ?2)";

/// Whether [`write_pages`] can be used. Our build has `sqlite_dbpage` unless it was made without
/// `.cargo/config.toml`, and it needs a schema that SQLite can read.
pub(super) fn takes_pages(target: &Connection, old: &State, new: &State) -> bool {
    !db_header::would_vacuum(&old.first_page, &new.first_page) && target.prepare(WRITE_PAGE).is_ok()
}

/// Writes the draft's version of these ascending pages, of which page 1 is one. `locked` runs once
/// other writers are locked out, and its error leaves the database alone.
pub(super) fn write_pages<T>(
    target: &mut Connection,
    draft: &Draft,
    pages: &[Pgno],
    old: &State,
    locked: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let transaction = target.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let outcome = locked()?;
    let (size, last) = (draft.page_size(), draft.state.table.pages());
    let mut write = transaction.prepare(WRITE_PAGE)?;
    for batch in pages[1..].chunks(batch_pages(size)) {
        for (page, content) in batch.iter().zip(draft.read(batch)?.chunks_exact(size.bytes())) {
            write.execute((page.get(), content))?;
        }
    }
    // The schema cookie changes last, or the next statement would read a half-written schema.
    let mut first_page = draft.state.first_page.clone();
    first_page[SCHEMA_COOKIE].copy_from_slice(&old.first_page[SCHEMA_COOKIE]);
    write.execute((1, first_page))?;
    if last < old.table.pages() {
        // A page without data cuts the database off there. A later write would cancel that.
        write.execute((last.0 + 1, Null))?;
    }
    drop(write);
    let cookie = db_header::field(&draft.state.first_page, SCHEMA_COOKIE);
    transaction.pragma_update(None, "schema_version", cookie.cast_signed())?;
    transaction.commit()?;
    Ok(outcome)
}

/// Writes every page of `source`, which must have one, with SQLite's backup. `locked` runs once other
/// writers are locked out, and its error leaves the database alone. `None` if one is in the way.
pub fn back_up<T>(
    target: &mut Connection,
    source: &Connection,
    locked: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    let backup = Backup::new(source, target)?;
    // A step of no pages takes the write lock.
    if backup.step(0)? != StepResult::More {
        return Ok(None);
    }
    let outcome = locked()?;
    Ok((backup.step(-1)? == StepResult::Done).then_some(outcome))
}
