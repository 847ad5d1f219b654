//! Opening and emptying a database that a turn works on.

use std::path::Path;
use std::time::Duration;

use base::{Code, Context, Error, Kind, Result};
use rusqlite::backup::{Backup, StepResult};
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

/// It is safe while others have the database open, because a backup raises the schema cookie.
/// SQLite's own reset starts that anew, and they would later take their old schema for the new one.
pub(crate) fn make_empty(path: &Path) -> Result<()> {
    let (mut db, empty) = (open(path)?, Connection::open_in_memory()?);
    let page_size: u32 = db.pragma_query_value(None, "page_size", |row| row.get(0))?;
    empty.pragma_update(None, "page_size", page_size)?;
    match Backup::new(&empty, &mut db)?.step(-1)? {
        StepResult::Done => Ok(()),
        _ => Err(Error::unavailable(format!("another connection has locked {}", path.display()))),
    }
}
