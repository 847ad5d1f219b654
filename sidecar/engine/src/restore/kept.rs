//! Kept copies: what a restore saves of a database before it replaces it.
//!
//! A kept copy is an ordinary SQLite database named `NAME.kept-TIME`, beside `NAME`. Nothing
//! deletes it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use base::paths::{companion, parent};
use base::{Context, Result};
use jiff::Timestamp;

use super::scratch::move_to_new;

const INFIX: &str = ".kept-";
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";

/// The kept copies of a database, oldest first.
pub fn kept_copies(db: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent(db)).into_iter().flatten().flatten();
    let is_of_db =
        |name: &str| original_name(name).is_some_and(|it| db.file_name() == Some(it.as_ref()));
    let entries = entries.filter(|entry| is_of_db(&entry.file_name().to_string_lossy()));
    let mut kept: Vec<_> = entries.map(|entry| entry.path()).collect();
    kept.sort();
    kept
}

pub fn is_kept_copy(path: &Path) -> bool {
    original_name(&path.to_string_lossy()).is_some()
}

fn original_name(kept: &str) -> Option<&str> {
    let (name, rest) = kept.rsplit_once(INFIX)?;
    let (time, number) = rest.split_once('-').unwrap_or((rest, "1"));
    jiff::civil::DateTime::strptime(TIME_FORMAT, time).ok()?;
    number.parse::<u32>().ok().map(|_| name)
}

/// Renames `file` to a free name for a kept copy of `db`, followed by `suffix`.
pub fn store(file: &Path, db: &Path, suffix: &str, now: Timestamp) -> Result<PathBuf> {
    let time = now.strftime(TIME_FORMAT);
    for attempt in 1.. {
        let number = if attempt == 1 { String::new() } else { format!("-{attempt}") };
        let name = companion(db, &format!("{INFIX}{time}{number}"));
        // SQLite would apply a WAL or journal that was kept by itself to a database of the same name.
        if ["", "-wal", "-journal"].iter().any(|suffix| companion(&name, suffix).exists()) {
            continue;
        }
        let path = companion(&name, suffix);
        match move_to_new(file, &path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            moved => {
                moved.during(|| format!("keep the old database as {}", path.display()))?;
                return Ok(path);
            }
        }
    }
    unreachable!("the numbers do not run out")
}
