//! What a turn learns from a commit log.

use std::collections::BTreeSet;
use std::path::Path;

use base::Result;
use datastore::Fence;
use datastore::contents::{AnyDatabase, Claim, Contents, RowCount, Since, Spent};
use datastore::mark::Mark;
use jiff::Timestamp;
use rusqlite::Connection;

use crate::chunk_refs::needed_chunks;
use crate::high_water::HighWaters;
use crate::{checkout_view, chunks, mark, schema, truncate};

/// A blank database counts as a commit log, because a command may make one of it at any moment.
pub fn contents_of(db: &Connection) -> Result<&'static dyn Contents> {
    Ok(if mark::is_other_database(db)? { &AnyDatabase } else { &CommitLog })
}

struct CommitLog;

impl Contents for CommitLog {
    fn has_history(&self) -> bool {
        true
    }

    fn mark(&self, db: &Connection) -> Result<Mark> {
        mark::read(db)
    }

    fn mark_at(&self, db: &Connection, cursor: u64) -> Result<Mark> {
        mark::at(db, cursor)
    }

    fn holds(&self, db: &Connection, mark: &Mark) -> Result<bool> {
        mark::is_held_by(mark, db)
    }

    fn is_compacted_to(&self, db: &Connection, mark: &Mark) -> Result<bool> {
        mark::is_folded_in(mark, db)
    }

    fn since(&self, db: &Connection, mark: &Mark) -> Result<Since> {
        mark::since(mark, db)
    }

    fn truncate(&self, db: &Connection, mark: &Mark, now: Timestamp) -> Result<bool> {
        Ok(mark::is_commit_log(db)? && truncate::truncate(db, mark, now).map(|_| true)?)
    }

    fn writer_fence(&self, db: &Connection) -> Result<Option<Fence>> {
        mark::writer_fence(db)
    }

    fn claim(&self, db: &Connection) -> Result<Option<Claim>> {
        mark::claim(db)
    }

    fn begin_write(&self, db: &Connection, path: &Path, fence: Fence) -> Result<()> {
        mark::raise_writer_fence(db, fence)?;
        HighWaters::raise_pending(db, path).map(drop)
    }

    fn spent_beyond(&self, db: &Connection, kept: &Connection) -> Result<Option<Box<dyn Spent>>> {
        Ok(Some(Box::new(HighWaters::above(db, kept)?)))
    }

    fn chunk_keys(&self, db: &Connection) -> Result<BTreeSet<String>> {
        let needed = needed_chunks(db)?;
        Ok(needed.iter().map(|(namespace, part)| chunks::key(namespace, part.sha256)).collect())
    }

    fn is_all_commits(&self, db: &Connection) -> Result<bool> {
        Ok(mark::is_commit_log(db)? && schema::has_only_known_tables(db)?)
    }

    fn row_count(&self, db: &Connection, earlier: Option<RowCount>) -> Result<Option<RowCount>> {
        self.is_all_commits(db)?.then(|| mark::row_count(db, earlier)).transpose()
    }

    fn has_commits_beyond(&self, old: &Connection, new: &Connection) -> Result<bool> {
        let newest = mark::newest_commit(old)?;
        Ok(newest.cursor > 0 && (newest.commit.is_none() || !mark::is_held_by(&newest, new)?))
    }

    fn before_install(
        &self,
        old: Option<&Connection>,
        new: &Connection,
        path: &Path,
    ) -> Result<bool> {
        let dropped = old.map(|old| self.has_commits_beyond(old, new)).transpose()?;
        // swamp also rebuilds when it cannot compare: with no old copy, or no row for its last commit.
        let is_folded = |old| mark::is_folded_in(&mark::read(old)?, new);
        if dropped != Some(false) || old.map_or(Ok(true), is_folded)? {
            checkout_view::invalidate(path)?;
        }
        Ok(dropped == Some(true))
    }
}

impl Spent for HighWaters {
    fn leave_beside(&self, path: &Path) -> Result<()> {
        self.leave_beside(path)
    }

    fn raise(&self, db: &Connection, fence: Fence) -> Result<bool> {
        self.raise(db, fence)
    }
}
