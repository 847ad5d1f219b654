//! Recognising one state of a database later on, as cheaply as that can be done.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use base::Result;
use base::paths::companion;
use base::sys::fs::set_modified;
use engine::restore::{Hashes, local_hashes};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use crate::contents::{Contents, RowCount};
use crate::mark::Mark;

/// The size and modification time of a database and of its WAL. While they stay, so do the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileTimes([Option<(u64, SystemTime)>; 2]);

impl FileTimes {
    pub fn read(db: &Path) -> Self {
        // An empty WAL comes and goes with every reader.
        let stat = |suffix| {
            let file = fs::metadata(companion(db, suffix)).ok().filter(|file| file.len() > 0)?;
            Some((file.len(), file.modified().ok()?))
        };
        Self(["", "-wal"].map(stat))
    }

    pub(super) fn wal(self) -> Option<(u64, SystemTime)> {
        self.0[1]
    }

    /// File times advance in ticks of several milliseconds, so a commit in the same tick would not
    /// show. This first sets the WAL's back a little, to a value that no commit can give it.
    pub fn settle(db: &Path) -> Option<Self> {
        let (_, modified) = Self::read(db).wal()?;
        set_modified(&companion(db, "-wal"), modified - Duration::from_nanos(1)).ok()?;
        Some(Self::read(db))
    }
}

/// Evidence of a state. Any one field that is present and still true identifies it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// Only for a commit log, which is judged by its commits alone.
    pub mark: Option<Mark>,
    pub row_count: Option<RowCount>,
    pub times: Option<FileTimes>,
    /// Of all pages, as the header of an LTX file has it.
    pub digest: Option<String>,
    /// The same, without the header fields that SQLite changes by itself.
    pub fingerprint: Option<String>,
    /// The state may hold commits that no head has yet.
    #[serde(default)]
    pub is_pending: bool,
    /// It holds none, but its lineage has uploads past the head, of a turn that was taken back.
    #[serde(default)]
    pub is_taken_back: bool,
}

impl Signature {
    /// The evidence that costs no pass over the database. `earlier` is of a state that led to this one.
    pub fn quick(
        contents: &dyn Contents,
        db: &Connection,
        path: &Path,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let times = FileTimes::settle(path);
        let mark = contents.is_all_commits(db)?.then(|| contents.mark(db)).transpose()?;
        let row_count = contents.row_count(db, earlier.and_then(|it| it.row_count))?;
        Ok(Self { mark, row_count, times, ..Self::default() })
    }

    /// Adds the hashes of an earlier state, for the case that nothing has been committed since.
    pub fn or_hashes_of(self, earlier: Option<Self>) -> Self {
        let Self { digest, fingerprint, .. } = earlier.unwrap_or_default();
        Self { digest, fingerprint, ..self }
    }

    /// Whether rows may have been deleted from a commit log since, which its mark need not show.
    pub fn has_lost_rows(&self, contents: &dyn Contents, db: &Connection) -> Result<bool> {
        let counts = self.row_count.zip(contents.row_count(db, None)?);
        Ok(counts.is_some_and(|(then, now)| now.is_below(then)))
    }

    /// With evidence that outlasts a checkpoint.
    pub fn lasting(contents: &dyn Contents, db: &Connection, path: &Path) -> Result<Self> {
        let mut signature = Self::quick(contents, db, path, None)?;
        if signature.mark.is_none() {
            signature.fingerprint = local_hashes(path)?.map(|it| it.fingerprint.to_string());
        }
        Ok(signature)
    }

    /// It hashes the database unless the mark, the file times or a stamp decide.
    pub fn matches(&self, contents: &dyn Contents, db: &Connection, path: &Path) -> Result<bool> {
        if self.times == Some(FileTimes::read(path)) {
            return Ok(true);
        }
        if let Some(mark) = &self.mark {
            let has_mark = contents.is_all_commits(db)? && contents.mark(db)? == *mark;
            return Ok(has_mark && !self.has_lost_rows(contents, db)?);
        }
        if self.fingerprint.is_none() && self.digest.is_none() {
            return Ok(false);
        }
        Ok(local_hashes(path)?.is_some_and(|Hashes { digest, fingerprint }| {
            self.fingerprint == Some(fingerprint.to_string())
                || self.digest == Some(digest.to_string())
        }))
    }
}
