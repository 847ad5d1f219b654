//! Putting a draft in the place of whatever is at the output path.
//!
//! | There | How |
//! |---|---|
//! | nothing, or a file that is no database | rename |
//! | a database with other hard links, which must keep their content | rename; an error if it is mounted, or open in WAL mode |
//! | an empty file, or a database that nobody else is using | the pages that differ, through a [`journal`] |
//! | a database that others have open in WAL mode | the pages that differ, in one write transaction: see [`open_database`] |
//!
//! Each way checks, with its lock held, that the file is still the one that was examined. An error
//! of `Kind::Unavailable` means that nothing has changed, and that another try may work.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::paths::{companion, parent};
use base::sys::access::{give_to_owner_of, has_other_links};
use base::sys::disk;
use base::{Code, Context, Error, Kind, Pgno, Result, files};
use jiff::Timestamp;
use rusqlite::config::DbConfig;

use super::draft::{Draft, copy_pages, empty_wal, older_state_changed, write_pages};
use super::local::{Database, Output, State, connect, data_version, is_absent};
use super::scratch::{Scratch, move_to_new};
use super::{journal, kept, open_database};
use crate::capture::open_view;
use crate::db_header::{self, SCHEMA_COOKIE};
use crate::state_dir::Settled;

/// Long enough for readers to finish while new ones are held back.
const FOLLOWER_LOCK_WAIT: Duration = Duration::from_secs(1);
const COMPANIONS: [&str; 3] = ["-wal", "-shm", "-journal"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Connections that are open on the database go on with the new state.
    Live,
    /// The result has exactly the replica's bytes, unless the database is in use in WAL mode.
    Overwrite,
    /// The result is in rollback mode, in which idle readers hold no lock.
    Follow,
}

pub(super) struct Install<'a> {
    pub db: &'a Path,
    pub scratch: &'a Scratch,
    pub draft: &'a mut Draft,
    pub mode: Mode,
    /// Whether an old database is saved as a kept copy. An unreadable one always is.
    pub keep: bool,
    /// Whether a WAL whose database is gone is saved.
    pub keep_wal: bool,
    pub now: Timestamp,
    /// Whether to fill in [`Self::settled`].
    pub stamps: bool,
    /// The file as it was left, and the pages of the draft that only its WAL has.
    pub settled: Option<(Settled, Vec<Pgno>)>,
}

fn changed() -> Error {
    Error::unavailable("another connection keeps writing to it")
}

fn linked(reason: &str) -> Error {
    Error::unavailable(format!(
        "it is {reason}, so it cannot be replaced by a new file, \
         and writing to it would change its other hard links"
    ))
}

impl Install<'_> {
    /// Returns the path of the kept copy, if one was made.
    pub fn over(&mut self, found: &mut Output) -> Result<Option<PathBuf>> {
        if self.mode == Mode::Follow {
            self.draft.state.leave_wal_mode();
        }
        let is_linked = fs::metadata(self.db).is_ok_and(|file| has_other_links(&file));
        if is_linked && self.is_mount_point()? {
            return Err(linked("mounted"));
        }
        let local = match found {
            Output::Nothing => return self.create().map(|()| None),
            Output::EmptyFile => return self.fill_empty_file().map(|()| None),
            Output::Unreadable => return self.replace_unreadable().map(Some),
            Output::Database(local) => local,
        };
        let copy = self.keep.then(|| self.copy_aside(local)).transpose()?;
        let is_linked = has_other_links(&fs::metadata(self.db)?);
        if is_linked || (self.mode == Mode::Overwrite && !local.is_wal && !self.is_mount_point()?) {
            self.finish_draft()?;
            if self.lock_for_rename(local)? {
                let replaced = self.replace(local, copy);
                *found = Output::Nothing;
                return replaced;
            }
        }
        if is_linked {
            return Err(linked("open"));
        }
        if !self.lock_out_others(local)? {
            return self.write_through_sqlite(local, copy);
        }
        let file = self.open_for_writing();
        let patched =
            file.as_ref().map_err(Error::clone).and_then(|it| self.patch(local, copy, it));
        if patched.is_ok() {
            self.settled = self.settle(self.db).zip(Some(Vec::new()));
        }
        // The connection closes first, because closing the file drops its locks.
        *found = Output::Nothing;
        patched
    }

    fn settle(&self, file: &Path) -> Option<Settled> {
        self.stamps.then(|| Settled::wait(file, parent(&self.draft.path)))?
    }

    /// The pages in which the draft differs from the old database.
    fn differing_from(&self, old: &State) -> Result<Vec<Pgno>> {
        let pages: Vec<_> = self.draft.state.table.differing_from(&old.table).collect();
        match pages.iter().all(|&page| self.draft.has(page)) {
            true => Ok(pages),
            false => Err(older_state_changed()),
        }
    }

    /// Makes the draft a complete database on disk, ready to be renamed.
    fn finish_draft(&mut self) -> Result<()> {
        let draft = &mut *self.draft;
        draft.fill(self.db)?;
        write_pages(&draft.file, draft.page_size(), &[Pgno::FIRST], &draft.state.first_page)?;
        disk::sync(&draft.file).during(|| "sync the restored database")
    }

    fn create(&mut self) -> Result<()> {
        self.finish_draft()?;
        give_to_owner_of(&fs::metadata(parent(self.db))?, &self.draft.path);
        let settled = self.settle(&self.draft.path);
        // SQLite would apply these to the new database. They are looked for first, so that those of
        // a database that is being created at this moment are not among them.
        let stale = COMPANIONS.map(|it| Some(companion(self.db, it)).filter(|it| it.exists()));
        self.keep_orphaned_journals()?;
        if self.db.exists() {
            return Err(changed());
        }
        stale.iter().flatten().try_for_each(|path| files::remove(path))?;
        self.flush_companions()?;
        match move_to_new(&self.draft.path, self.db) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Err(changed()),
            moved => moved?,
        }
        self.settled = settled.and_then(|it| it.moved_to(self.db)).zip(Some(Vec::new()));
        Ok(())
    }

    /// The file stays the same file, since it may be a bind mount or open in the application.
    fn fill_empty_file(&mut self) -> Result<()> {
        self.draft.fill(self.db)?;
        self.keep_orphaned_journals()?;
        let file = match self.open_for_writing() {
            Ok(file) if !has_other_links(&file.metadata()?) => file,
            Err(error) if self.is_mount_point()? => return Err(error),
            _ => {
                self.finish_draft()?;
                let is_empty = is_absent(self.db)?;
                return if is_empty { self.rename_over() } else { Err(changed()) };
            }
        };
        let lock = connect(self.db)?;
        if lock.pragma_query_value(None, "page_count", |row| row.get::<_, u32>(0))? > 0 {
            return Err(changed());
        }
        // Without a journal file of its own, this transaction leaves ours alone when it ends.
        lock.execute_batch("PRAGMA journal_mode = memory; BEGIN EXCLUSIVE")?;
        if file.metadata()?.len() > 0 {
            return Err(changed());
        }
        let pages: Vec<_> = self.draft.state.table.page_numbers().collect();
        self.flush_companions()?;
        // The file may have been emptied a moment ago.
        disk::sync(&file)?;
        journal::replace(self.scratch, self.draft, &pages, self.db, &file)
    }

    /// A database that was moved away or emptied may have left its last commits in its WAL, or in
    /// its rollback journal the pages that undo half a transaction.
    fn keep_orphaned_journals(&self) -> Result<()> {
        for (suffix, what) in [("-wal", "WAL"), ("-journal", "rollback journal")] {
            let file = companion(self.db, suffix);
            if (self.keep_wal || suffix != "-wal") && !is_absent(&file)? && is_absent(self.db)? {
                let path = kept::store(&self.link_aside(&file)?, self.db, suffix, self.now)?;
                tracing::warn!(path = %path.display(), "kept the {what} of a database that is gone");
            }
        }
        Ok(())
    }

    fn replace_unreadable(&mut self) -> Result<PathBuf> {
        self.finish_draft()?;
        let mounted = self.is_mount_point()?.then(|| self.open_for_writing()).transpose()?;
        let kept = kept::store(&self.link_aside(self.db)?, self.db, "", self.now)?;
        for suffix in ["-wal", "-journal"].into_iter().filter(|it| companion(self.db, it).exists())
        {
            move_to_new(&companion(self.db, suffix), &companion(&kept, suffix))?;
        }
        match mounted {
            Some(file) => {
                file.set_len(0)?;
                self.fill_empty_file()?;
            }
            None => self.rename_over()?,
        }
        Ok(kept)
    }

    /// Keeps writers out. False if the database is in WAL mode and others are connected.
    fn lock_for_rename(&self, local: &Database) -> Result<bool> {
        if local.is_wal {
            return self.lock_out_others(local);
        }
        match local.connection.execute_batch("BEGIN IMMEDIATE").map_err(Error::from) {
            Err(error) if error.kind == Kind::Unavailable => Err(error),
            // A file that this user cannot write can still be replaced.
            _ => Ok(true),
        }
    }

    fn replace(&self, local: &Database, copy: Option<PathBuf>) -> Result<Option<PathBuf>> {
        if !local.is_unchanged()? {
            return Err(changed());
        }
        let kept = self.store_kept(copy)?;
        self.rename_over()?;
        if self.mode == Mode::Follow {
            tracing::warn!(
                "the output had other hard links and is now a new file; readers must open it again"
            );
        }
        Ok(kept)
    }

    fn rename_over(&self) -> Result<()> {
        disk::restrict_like(&self.draft.file, &fs::metadata(self.db)?)?;
        COMPANIONS.iter().try_for_each(|suffix| files::remove(&companion(self.db, suffix)))?;
        self.flush_companions()?;
        fs::rename(&self.draft.path, self.db)?;
        files::flush(parent(self.db))
    }

    /// SQLite syncs neither the truncation of a WAL, nor the deletion of a WAL or a journal. One
    /// that came back after a power cut would be applied to the new state.
    fn flush_companions(&self) -> Result<()> {
        files::flush(&companion(self.db, "-wal"))?;
        files::flush(parent(self.db))
    }

    /// False if the database is in WAL mode and others are connected.
    fn lock_out_others(&self, local: &Database) -> Result<bool> {
        let connection = &local.connection;
        if !local.is_wal {
            let follows = self.mode == Mode::Follow;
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

    fn patch(
        &mut self,
        local: &Database,
        copy: Option<PathBuf>,
        file: &File,
    ) -> Result<Option<PathBuf>> {
        if !local.is_unchanged()? {
            return Err(changed());
        }
        let old = &local.state;
        // A connection that has been idle since the file was in rollback mode holds no lock either,
        // and must never meet its schema cookie again.
        let cookie = |state: &State| db_header::field(&state.first_page, SCHEMA_COOKIE);
        if !local.is_wal || (self.mode == Mode::Live && cookie(&self.draft.state) < cookie(old)) {
            self.draft.state.advance_counters_past(old);
        }
        let pages = self.differing_from(old)?;
        if local.is_wal && !empty_wal(&local.connection)? {
            return Err(changed());
        }
        local.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        let is_same = self.draft.state.table == old.table;
        let kept = self.store_kept(copy)?;
        self.flush_companions()?;
        if is_same {
            // Whoever put this state here may not have synced it.
            disk::sync(file)?;
            return Ok(kept);
        }
        journal::replace(self.scratch, self.draft, &pages, self.db, file).map(|()| kept)
    }

    fn write_through_sqlite(
        &mut self,
        local: &Database,
        copy: Option<PathBuf>,
    ) -> Result<Option<PathBuf>> {
        let size = self.draft.page_size();
        if local.state.table.page_size() != size {
            return Err(Error::unavailable(format!(
                "its page size cannot change to {size} while another connection has it open"
            )));
        }
        let (old, mut target) = (&local.state, connect(self.db)?);
        let pages = if open_database::takes_pages(&target, old, &self.draft.state) {
            self.draft.state.follow_in_wal_mode(old);
            Some(self.differing_from(old)?)
        } else {
            self.draft.fill(self.db).map(|()| None)?
        };
        let locked = || if local.is_unchanged()? { self.store_kept(copy) } else { Err(changed()) };
        let version = data_version(&target)?;
        let kept = match pages {
            Some(pages) => {
                open_database::write_pages(&mut target, self.draft, &pages, old, locked)?
            }
            None => open_database::back_up(&mut target, &connect(&self.draft.path)?, locked)?
                .ok_or_else(changed)?,
        };
        // If a reader is in the way, the WAL shrinks later.
        let _ = empty_wal(&target);
        // Our own commit leaves this connection's version as it was, and any other changes it.
        if let Some(Ok(view)) = self.stamps.then(|| open_view(self.db))
            && data_version(&target) == Ok(version)
        {
            self.settled = self.settle(self.db).zip(Some(view.pages_in_wal().collect()));
        }
        Ok(kept)
    }

    fn open_for_writing(&self) -> Result<File> {
        File::options().write(true).open(self.db).during(|| "open it for writing")
    }

    /// A file that is mounted by itself, as by `docker run -v`, can be neither linked nor renamed.
    fn is_mount_point(&self) -> Result<bool> {
        let link = self.scratch.path("link")?;
        let linked = fs::hard_link(self.db, &link);
        files::remove(&link)?;
        Ok(linked.is_err_and(|error| error.kind() == ErrorKind::CrossesDevices))
    }

    /// Copies the old database, with its WAL applied, into the scratch folder.
    fn copy_aside(&self, local: &Database) -> Result<PathBuf> {
        let (path, file) = self.scratch.file("kept")?;
        let table = &local.state.table;
        let pages: Vec<_> = table.page_numbers().collect();
        match copy_pages(&open_view(self.db)?, &pages, table, &file) {
            Err(error) if error.has_code(Code::CopyChangedDuringRestore) => return Err(changed()),
            copied => copied.map_err(|error| {
                error
                    .during("keep a copy of the old database")
                    .with_hint("make room for it, or move the old database away first")
            })?,
        }
        file.set_len(table.pages().bytes(table.page_size()))?;
        disk::restrict_like(&file, &fs::metadata(self.db)?)?;
        disk::sync(&file)?;
        Ok(path)
    }

    /// Links a file into the scratch folder, or copies it where that is not possible.
    fn link_aside(&self, file: &Path) -> Result<PathBuf> {
        let path = self.scratch.path("kept")?;
        if fs::hard_link(file, &path).is_err() {
            fs::copy(file, &path).during(|| format!("keep a copy of {}", file.display()))?;
            give_to_owner_of(&fs::metadata(file)?, &path);
            files::flush(&path)?;
        }
        Ok(path)
    }

    fn store_kept(&self, copy: Option<PathBuf>) -> Result<Option<PathBuf>> {
        copy.map(|copy| kept::store(&copy, self.db, "", self.now)).transpose()
    }
}
