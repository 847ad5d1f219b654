//! Putting a draft in the place of whatever is there.
//!
//! | There | How |
//! |---|---|
//! | nothing, or no database | rename |
//! | a database that nobody else is using | the pages that differ, through a [`journal`] |
//! | a database that others have open | SQLite's backup, which is one write transaction |
//!
//! Each way checks, with its lock held, that the copy is still the one that was judged. An error of
//! `Kind::Unavailable` means that nothing has changed, and that another try may work.

use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::paths::companion;
use base::{Context, Error, Kind, Pgno, Result};
use rusqlite::backup::{Backup, StepResult};
use rusqlite::config::DbConfig;

use super::draft::{Draft, base_moved, copy_pages, empty_wal, write_pages};
use super::journal;
use super::local::{Found, Local, connect};
use super::scratch::{Scratch, move_to_new, remove_if_present, sync_parent};
use crate::capture::View;

/// Long enough for readers to finish while new ones are held back.
const FOLLOWER_LOCK_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Manner {
    /// No connection is ever left with an unlinked database.
    Careful,
    /// The result has the replica's very bytes, unless the database is in use in WAL mode.
    Overwrite,
    /// The result is in rollback mode, in which idle readers hold no lock.
    Follow,
}

pub(super) struct Install<'a> {
    pub db: &'a Path,
    pub scratch: &'a Scratch,
    pub draft: &'a mut Draft,
    pub manner: Manner,
    /// Where the old copy is to be kept.
    pub keep: Option<&'a Path>,
}

fn changed() -> Error {
    Error::unavailable("another connection keeps writing to it")
}

impl Install<'_> {
    pub fn over(mut self, found: &mut Found) -> Result<()> {
        if self.manner == Manner::Follow {
            self.draft.state.leave_wal_mode();
        }
        let overwrite = self.manner == Manner::Overwrite;
        match found {
            Found::Nothing => self.rename(false),
            Found::EmptyFile if self.manner == Manner::Careful => self.back_up(None),
            Found::EmptyFile | Found::Unreadable => self.rename(true),
            Found::Database(local) if overwrite && !local.is_wal => {
                // A writer would lose its journal. A file that we cannot write is replaced anyway.
                let replaced =
                    match local.connection.execute_batch("BEGIN IMMEDIATE").map_err(Error::from) {
                        Err(error) if error.kind == Kind::Unavailable => return Err(error),
                        _ => self.rename(true),
                    };
                *found = Found::Nothing;
                replaced
            }
            Found::Database(local) => {
                let kept = self.keep.map(|_| self.copy_aside(local)).transpose()?;
                if !self.lock_out_others(local)? {
                    return self.back_up(Some((local, kept)));
                }
                let file = OpenOptions::new().write(true).open(self.db);
                let patched = match &file {
                    Ok(file) => self.patch(local, kept, file),
                    Err(error) => Err(Error::failed(error)),
                };
                // The connection closes first, because closing the file drops its locks.
                *found = Found::Nothing;
                patched
            }
        }
    }

    fn rename(&mut self, replace: bool) -> Result<()> {
        let (db, draft) = (self.db, &mut *self.draft);
        draft.fill(db)?;
        write_pages(&draft.file, draft.page_size(), &[Pgno::FIRST], &draft.state.first_page)?;
        draft.file.sync_all().during(|| "sync the restored database")?;
        if !replace && db.exists() {
            return Err(changed());
        }
        for suffix in ["", "-wal", "-journal"] {
            let old = companion(db, suffix);
            if let Some(kept) = self.keep.filter(|_| replace && old.exists()) {
                keep(&old, &companion(kept, suffix))?;
            }
        }
        // SQLite would apply what an earlier database left here to the new one.
        for suffix in ["-wal", "-shm", "-journal"] {
            remove_if_present(&companion(db, suffix))?;
        }
        if replace {
            fs::rename(&draft.path, db)?;
            return sync_parent(db);
        }
        match move_to_new(&draft.path, db) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(changed()),
            moved => Ok(moved?),
        }
    }

    /// False if the database is in WAL mode and others are connected.
    fn lock_out_others(&self, local: &Local) -> Result<bool> {
        let connection = &local.connection;
        if !local.is_wal {
            let follows = self.manner == Manner::Follow;
            connection.busy_timeout(if follows { FOLLOWER_LOCK_WAIT } else { Duration::ZERO })?;
            connection.execute_batch("BEGIN EXCLUSIVE")?;
            return Ok(true);
        }
        // In this locking mode, the lock outlasts the transaction.
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        match connection.execute_batch("BEGIN IMMEDIATE; COMMIT").map_err(Error::from) {
            Err(error) if error.kind == Kind::Unavailable => {
                connection.pragma_update(None, "locking_mode", "NORMAL")?;
                Ok(false)
            }
            locked => locked.map(|()| true),
        }
    }

    fn patch(&mut self, local: &Local, kept: Option<PathBuf>, file: &fs::File) -> Result<()> {
        if !local.is_unchanged()? {
            return Err(changed());
        }
        let (old, draft) = (&local.state, &mut *self.draft);
        if !local.is_wal {
            draft.state.succeed(old);
        }
        let new = &draft.state.table;
        let pages = new.pages().pages(new.page_size());
        let pages: Vec<_> = pages.filter(|&page| new.get(page) != old.table.get(page)).collect();
        if pages.iter().any(|page| draft.absent.binary_search(page).is_ok()) {
            return Err(base_moved());
        }
        if local.is_wal && !empty_wal(&local.connection)? {
            return Err(changed());
        }
        local.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        let unchanged = *new == old.table;
        self.keep_copy(kept)?;
        if unchanged {
            return Ok(());
        }
        if local.is_wal {
            // SQLite does not sync the truncation. Frames that came back after a power cut would
            // be laid over the new state.
            fs::File::open(companion(self.db, "-wal"))?.sync_all().during(|| "sync the WAL")?;
        }
        journal::replace(self.scratch, self.draft, &pages, self.db, file)
    }

    fn back_up(&mut self, old: Option<(&Local, Option<PathBuf>)>) -> Result<()> {
        let (local, kept) = old.unzip();
        let size = self.draft.page_size();
        if local.is_some_and(|local| local.state.table.page_size() != size) {
            return Err(Error::unavailable(format!(
                "its page size cannot change to {size} while another connection has it open"
            )));
        }
        self.draft.fill(self.db)?;
        let (source, mut target) = (connect(&self.draft.path)?, connect(self.db)?);
        let backup = Backup::new(&source, &mut target)?;
        // A step of no pages takes the write lock.
        let locked = backup.step(0)? == StepResult::More;
        let unchanged = match local {
            Some(local) => local.is_unchanged()?,
            None => fs::metadata(self.db)?.len() == 0,
        };
        if !(locked && unchanged) {
            return Err(changed());
        }
        self.keep_copy(kept.flatten())?;
        if backup.step(-1)? != StepResult::Done {
            return Err(changed());
        }
        drop(backup);
        // The WAL now holds a whole database. If a reader is in the way, it shrinks later.
        let _ = empty_wal(&target);
        Ok(())
    }

    /// Copies the old state, WAL included, into the scratch folder.
    fn copy_aside(&self, local: &Local) -> Result<PathBuf> {
        let (path, file) = self.scratch.file("kept")?;
        let table = &local.state.table;
        let pages: Vec<_> = table.pages().pages(table.page_size()).collect();
        match copy_pages(&View::open(self.db)?, &pages, table, &file) {
            Err(error) if error == base_moved() => return Err(changed()),
            copied => copied?,
        }
        file.set_len(table.pages().bytes(table.page_size()))?;
        file.sync_all()?;
        Ok(path)
    }

    fn keep_copy(&self, copy: Option<PathBuf>) -> Result<()> {
        copy.zip(self.keep).map_or(Ok(()), |(copy, name)| keep(&copy, name))
    }
}

fn keep(file: &Path, name: &Path) -> Result<()> {
    move_to_new(file, name).during(|| format!("keep the old copy as {}", name.display()))
}
