//! SQLite's own check of a database.

use std::path::Path;

use base::{Error, Kind, Result, printable};
use rusqlite::ErrorCode;

use super::local::connect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integrity {
    Quick,
    Full,
}

pub(crate) enum Finding {
    Sound,
    Damaged(Error),
    /// The schema needs the application's own collations, functions or tokenizers.
    Unknown(Error),
}

pub(crate) fn examine(db: &Path, depth: Integrity) -> Result<Finding> {
    let pragma = match depth {
        Integrity::Quick => "PRAGMA quick_check(5)",
        Integrity::Full => "PRAGMA integrity_check(5)",
    };
    let connection = connect(db)?;
    let run = || -> rusqlite::Result<Vec<String>> {
        connection.prepare(pragma)?.query_map([], |row| row.get(0))?.collect()
    };
    // SQLite quotes names from the schema.
    let failed = |error: Error| {
        let message = printable(&error.message.replace('\n', " "));
        Error { message, ..error }.during("integrity check failed")
    };
    match run() {
        Ok(findings) if findings == ["ok"] => Ok(Finding::Sound),
        Ok(findings) => Ok(Finding::Damaged(failed(Error::damaged(findings.join("; "))))),
        // A plain SQLITE_ERROR. Damage, locks and I/O have codes of their own.
        Err(error) if matches!(error.sqlite_error_code(), None | Some(ErrorCode::Unknown)) => {
            Ok(Finding::Unknown(failed(error.into())))
        }
        Err(error) => match failed(error.into()) {
            error if error.kind == Kind::Damaged => Ok(Finding::Damaged(error)),
            error => Err(error),
        },
    }
}
