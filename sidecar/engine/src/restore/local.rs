//! What is at the output path of a restore.

use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::paths::{companion, real_path};
use base::sys::fs::FileStatus;
use base::{Context, Error, Kind, Pgno, Result, Txid};
use ltx::digest::{Digest, PageHash};
use ltx::page_table::PageTable;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};

use crate::capture::{View, open_view};
use crate::db_header::{self, CHANGE_COUNTER, JOURNAL_MODE, SCHEMA_COOKIE, VALID_FOR};
use crate::state_dir::{AppendBudget, Receipt, StateDir};

/// How many rows the schema has in its root page.
const SCHEMA_CELLS: Range<usize> = 103..105;
const ROLLBACK_MODE: u8 = 1;
const WAL_MODE: u8 = 2;

/// Whether replacing a copy would lose anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    /// No file, or a database with nothing in it.
    Missing,
    /// Untouched since the state at this TXID was installed.
    Restored(Txid),
    /// Exactly what a replica held at this TXID.
    Replicated(Txid),
    /// It may have commits that are nowhere else.
    Altered,
    /// Not a database, or too damaged to open.
    Unreadable,
}

/// Looks at a copy, without the network.
pub fn existing(db: &Path, state_dir: &StateDir) -> Result<Existing> {
    let records = Records::load(state_dir);
    Ok(records.classify(&Output::examine(&real_path(db)?, records.shortcut(state_dir))?))
}

/// The hashes of a copy, with its WAL applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hashes {
    pub digest: Digest,
    /// As the digest, but the same however the state was installed.
    pub fingerprint: Digest,
}

/// `None` if the copy is missing, empty or unreadable. It believes a stamp.
pub fn local_hashes(db: &Path) -> Result<Option<Hashes>> {
    let db = real_path(db)?;
    let state_dir = StateDir::beside(&db);
    let records = Records::load(&state_dir);
    Ok(Output::examine(&db, records.shortcut(&state_dir))?.state().map(State::hashes))
}

/// Whether there is no file at the path, or an empty one.
pub fn is_absent(db: &Path) -> Result<bool> {
    match fs::metadata(db) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        found => Ok(found.during(|| format!("cannot access {}", db.display()))?.len() == 0),
    }
}

/// One state of a database file.
#[derive(Clone)]
pub(crate) struct State {
    pub table: PageTable,
    pub first_page: Vec<u8>,
}

impl State {
    pub fn of(view: &View) -> Result<Self> {
        Ok(Self { table: view.table()?, first_page: view.read(&[Pgno::FIRST])? })
    }

    /// The hash of page 1 without the fields that installing a database changes.
    pub fn first_page_content(&self) -> PageHash {
        db_header::first_page_content(&self.first_page)
    }

    /// A digest that is the same however the state was installed.
    pub fn fingerprint(&self) -> Digest {
        db_header::fingerprint(&self.table, self.first_page_content())
    }

    pub fn hashes(&self) -> Hashes {
        Hashes { digest: self.table.digest(), fingerprint: self.fingerprint() }
    }

    /// Makes connections that have read `old` in rollback mode drop their pages and their schema.
    pub fn advance_counters_past(&mut self, old: &Self) {
        let next = |field| db_header::field(&old.first_page, field).wrapping_add(1);
        self.edit(CHANGE_COUNTER, &next(CHANGE_COUNTER).to_be_bytes());
        self.edit(VALID_FOR, &next(CHANGE_COUNTER).to_be_bytes());
        // A lower one would be uploaded, and then mean two schemas to a reader of the replica.
        let cookie = next(SCHEMA_COOKIE).max(db_header::field(&self.first_page, SCHEMA_COOKIE));
        self.edit(SCHEMA_COOKIE, &cookie.to_be_bytes());
    }

    /// The same for connections in WAL mode, which the database must stay in.
    pub fn follow_in_wal_mode(&mut self, old: &Self) {
        self.advance_counters_past(old);
        self.edit(JOURNAL_MODE, &[WAL_MODE; 2]);
    }

    pub fn leave_wal_mode(&mut self) {
        self.edit(JOURNAL_MODE, &[ROLLBACK_MODE; 2]);
    }

    fn edit(&mut self, field: Range<usize>, value: &[u8]) {
        self.first_page[field].copy_from_slice(value);
        self.table.set(Pgno::FIRST, PageHash::of(Pgno::FIRST, &self.first_page));
    }
}

/// What may spare hashing a database.
#[derive(Clone, Copy)]
pub(crate) enum Shortcut<'a> {
    None,
    /// What a follower put there last.
    Installed(&'a State),
    /// The saved table, if the stamp in that folder still holds.
    Stamp(&'a StateDir, &'a PageTable),
}

pub(crate) enum Output {
    Nothing,
    EmptyFile,
    Unreadable,
    Database(Box<Database>),
}

impl Output {
    pub fn examine(db: &Path, shortcut: Shortcut<'_>) -> Result<Self> {
        let metadata = match fs::metadata(db) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::Nothing),
            found => found.during(|| format!("cannot access output path {}", db.display()))?,
        };
        if !metadata.is_file() {
            return Err(Error::refused(format!("{} is not a regular file", db.display())));
        }
        if metadata.len() == 0 {
            return Ok(Self::EmptyFile);
        }
        match Database::open(db, FileStatus::of(&metadata), shortcut) {
            Ok(local) => Ok(Self::Database(Box::new(local))),
            Err(error) if error.kind == Kind::Damaged => Ok(Self::Unreadable),
            Err(error) => Err(error.during(format!("read {}", db.display()))),
        }
    }

    /// Examines it again if the file may have changed.
    pub fn refresh(&mut self, db: &Path) -> Result<()> {
        if !matches!(self, Self::Database(local) if local.is_unchanged()?) {
            self.hash_again(db)?;
        }
        Ok(())
    }

    /// For work that reads every page anyway, and would fail on one that a failing disk has changed.
    pub fn doubt_stamp(&mut self, db: &Path) -> Result<()> {
        match self {
            Self::Database(local) if local.is_by_stamp => self.hash_again(db),
            _ => Ok(()),
        }
    }

    fn hash_again(&mut self, db: &Path) -> Result<()> {
        *self = Self::Nothing;
        *self = Self::examine(db, Shortcut::None)?;
        Ok(())
    }

    pub fn state(&self) -> Option<&State> {
        match self {
            Self::Database(local) => Some(&local.state),
            _ => None,
        }
    }
}

/// A database, and a connection that tells whether it is still as it was seen.
pub(crate) struct Database {
    pub db: PathBuf,
    pub connection: Connection,
    pub state: State,
    /// As SQLite has it: a `-wal` with content counts, whatever the header says.
    pub is_wal: bool,
    is_by_stamp: bool,
    file: FileStatus,
    version: i64,
}

impl Database {
    fn open(db: &Path, found: FileStatus, shortcut: Shortcut<'_>) -> Result<Self> {
        let had_wal = companion(db, "-wal").exists();
        let connection = connect(db)?;
        // Looking must not fold a WAL into the database, nor leave one where there was none.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, had_wal)?;
        let version = data_version(&connection)?;
        let view = open_view(db)?;
        let is_wal = connection
            .pragma_query_value(None, "journal_mode", |row| row.get::<_, String>(0))?
            == "wal";
        // Opening may have played a journal back, so the stamp is judged only now.
        let file = FileStatus::at(db).filter(|now| now.inode == found.inode).unwrap_or(found);
        let mut is_by_stamp = false;
        let state = match shortcut {
            // In rollback mode every commit changes page 1.
            Shortcut::Installed(state)
                if !is_wal && view.read(&[Pgno::FIRST])? == state.first_page =>
            {
                state.clone()
            }
            Shortcut::Stamp(state_dir, saved)
                if let Some(stamp) =
                    state_dir.stamp(file).filter(|it| it.digest == saved.digest()) =>
            {
                is_by_stamp = true;
                State {
                    table: view.table_by(&stamp, saved)?,
                    first_page: view.read(&[Pgno::FIRST])?,
                }
            }
            _ => State::of(&view)?,
        };
        Ok(Self { db: db.into(), connection, state, is_wal, is_by_stamp, file, version })
    }

    pub fn is_unchanged(&self) -> Result<bool> {
        Ok(FileStatus::at(&self.db).is_some_and(|now| now.is_unwritten_since(self.file))
            && data_version(&self.connection)? == self.version)
    }
}

/// Opens an existing database. It never waits for a lock.
pub(crate) fn connect(db: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(db, flags)?;
    connection.busy_timeout(Duration::ZERO)?;
    // On macOS a plain fsync leaves the data in the drive's cache.
    connection.pragma_update(None, "checkpoint_fullfsync", true)?;
    Ok(connection)
}

pub(super) fn data_version(connection: &Connection) -> Result<i64> {
    Ok(connection.pragma_query_value(None, "data_version", |row| row.get(0))?)
}

/// The states that the state folder and the replica have on record, by which a copy is recognised.
#[derive(Default)]
pub(crate) struct Records {
    pub receipt: Option<Receipt>,
    pub replicated: Vec<(Txid, Digest)>,
    /// The saved table, and the room to append to it.
    pub saved: Option<(PageTable, Option<AppendBudget>)>,
}

impl Records {
    pub fn load(state_dir: &StateDir) -> Self {
        let saved = state_dir.resume_table();
        Self {
            receipt: state_dir.receipt(),
            replicated: saved.iter().map(|(it, _)| (it.txid, it.table.digest())).collect(),
            saved: saved.map(|(it, budget)| (it.table, budget)),
        }
    }

    pub fn shortcut<'a>(&'a self, state_dir: &'a StateDir) -> Shortcut<'a> {
        self.saved.as_ref().map_or(Shortcut::None, |(table, _)| Shortcut::Stamp(state_dir, table))
    }

    /// The receipt, if the copy is untouched since that restore.
    pub fn receipt_of(&self, state: &State) -> Option<&Receipt> {
        self.receipt.as_ref().filter(|receipt| receipt.fingerprint == state.fingerprint())
    }

    pub fn classify(&self, found: &Output) -> Existing {
        let state = match found {
            Output::Nothing | Output::EmptyFile => return Existing::Missing,
            Output::Unreadable => return Existing::Unreadable,
            Output::Database(local) => &local.state,
        };
        if let Some(receipt) = self.receipt_of(state) {
            return Existing::Restored(receipt.header.max);
        }
        match self.replicated.iter().find(|&&(_, digest)| digest == state.table.digest()) {
            Some(&(txid, _)) => Existing::Replicated(txid),
            None if state.table.pages().0 == 1 && state.first_page[SCHEMA_CELLS] == [0, 0] => {
                Existing::Missing
            }
            None => Existing::Altered,
        }
    }
}
