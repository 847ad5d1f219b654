//! Opening and emptying a database that a turn works on.

use std::path::Path;
use std::time::Duration;

use base::{Code, Context, Error, Kind, Result};
use engine::restore::back_up;
use rusqlite::{Connection, OpenFlags};

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// Opens a database that exists, and reads its schema.
pub(crate) fn open(path: &Path) -> Result<Connection> {
    let connect = || -> Result<_> {
        let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        db.busy_timeout(BUSY_TIMEOUT)?;
        db.pragma_update(None, "checkpoint_fullfsync", true)?;
        db.prepare("SELECT 1 FROM sqlite_schema")?;
        Ok(db)
    };
    connect().during(|| format!("open {}", path.display())).map_err(|error| match error.kind {
        Kind::Damaged => error
            .with_code(Code::NotADatabase)
            .with_hint("check --db, or move the file away to get a fresh copy"),
        _ => error,
    })
}

/// `locked` runs once other writers are locked out, and its error leaves the database alone.
///
/// It is safe while others have the database open, because a backup raises the schema cookie.
/// SQLite's own reset starts that anew, and they would later take their old schema for the new one.
pub(crate) fn make_empty<T>(path: &Path, locked: impl FnOnce() -> Result<T>) -> Result<T> {
    let (mut db, empty) = (open(path)?, Connection::open_in_memory()?);
    // In any other mode the lock would keep `locked` from reading.
    db.pragma_update(None, "journal_mode", "WAL")?;
    let page_size: u32 = db.pragma_query_value(None, "page_size", |row| row.get(0))?;
    // Setting the version gives it a first page.
    empty.execute_batch(&format!("PRAGMA page_size = {page_size}; PRAGMA user_version = 0"))?;
    back_up(&mut db, &empty, locked)?.ok_or_else(|| {
        Error::of(Code::CopyBusy, format!("another connection keeps {} locked", path.display()))
    })
}
