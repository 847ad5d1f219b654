//! Opening a database that a turn works on.

use std::path::Path;
use std::time::Duration;

use base::{Code, Context, Kind, Result};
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
