//! The copy as a SQLite database.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::clock::blocking;
use base::{Code, Context, Error, Kind, Result};
use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags};

use super::LocalCopy;

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

/// Opens a database that exists, and reads its schema.
pub(crate) fn open(path: &Path) -> Result<Connection> {
    let connect = || -> Result<_> {
        let db = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        db.busy_timeout(BUSY_TIMEOUT)?;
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

impl LocalCopy {
    /// Runs `work` on a connection of its own, off the runtime. The database must exist.
    pub async fn with_db<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = self.db.clone();
        blocking(move || work(&open(&path)?)).await
    }

    /// Refuses a file that is no SQLite database. It must exist.
    pub async fn check_is_database(&self) -> Result<()> {
        self.with_db(|_| Ok(())).await
    }

    /// Creates an empty database. What the files beside it said of its predecessor no longer holds.
    pub async fn create(&self) -> Result<()> {
        self.forget()?;
        let path = self.db.clone();
        blocking(move || {
            let create = || Connection::open(&path)?.pragma_update(None, "journal_mode", "WAL");
            create().during(|| format!("create {}", path.display()))
        })
        .await
    }

    /// Whether the copy is sound enough to replace a replica that was found broken.
    pub async fn passes_quick_check(&self) -> Result<bool> {
        let check = self.with_db(|db| {
            Ok(db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))? == "ok")
        });
        match check.await {
            Err(Error { kind: Kind::Damaged, .. }) => Ok(false),
            passed => passed,
        }
    }

    /// A free name beside the copy, for its present state.
    pub(crate) fn path_to_keep(&self, now: Timestamp) -> PathBuf {
        let name = format!("{}{}", self.kept_prefix(), now.strftime("%Y%m%dT%H%M%SZ"));
        let names = std::iter::once(name.clone()).chain((2..).map(|n| format!("{name}-{n}")));
        let mut paths = names.map(|name| self.db.with_file_name(name));
        paths.find(|path| path.symlink_metadata().is_err()).expect("the names never end")
    }

    /// The earlier states that restores have set aside, oldest first.
    pub fn kept_copies(&self) -> Vec<PathBuf> {
        let prefix = self.kept_prefix();
        let is_kept = |name: &str| {
            name.starts_with(&prefix) && name.ends_with(|c: char| c == 'Z' || c.is_ascii_digit())
        };
        let entries = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let mut kept: Vec<_> = entries
            .filter(|entry| is_kept(&entry.file_name().to_string_lossy()))
            .map(|entry| entry.path())
            .collect();
        kept.sort();
        kept
    }

    fn kept_prefix(&self) -> String {
        format!("{}.kept-", self.db.file_name().unwrap_or_default().display())
    }
}
