//! The tables of commits and snapshots, and the partition state that is rebuilt from them.
//!
//! Commits are read in pages, so that outside a transaction no read lock is held while parsing.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use base::{Code, Error, Kind, Result, printable};
use rusqlite::{
    CachedStatement, Connection, OptionalExtension, Params, Row, Transaction, TransactionBehavior,
};

use crate::format::{Commit, Partition};
use crate::rules::{Mode, State};
use crate::schema::Schema;
use crate::snapshot;

/// A snapshot is due whenever a partition's seq reaches a multiple of this.
pub const SNAPSHOT_INTERVAL: u64 = 1000;

/// As the end of a range of seqs: up to the newest commit.
pub const NEWEST: u64 = i64::MAX as u64;

/// A page of commits ends at whichever of these it reaches first.
const PAGE_COMMITS_MAX: usize = 250;
const PAGE_BYTES_MAX: usize = 512 << 10;

pub struct Log<'db> {
    pub db: &'db Connection,
    pub schema: Schema,
    pub stopwatch: Stopwatch,
}

/// Records the longest transaction, for the benchmark.
#[derive(Clone, Debug, Default)]
pub struct Stopwatch(Arc<AtomicU64>);

impl Stopwatch {
    pub fn longest(&self) -> Duration {
        Duration::from_micros(self.0.load(Ordering::Relaxed))
    }

    pub(super) fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.0.fetch_max(start.elapsed().as_micros() as u64, Ordering::Relaxed);
        result
    }
}

/// Whether a rebuilt state has its records, which in a large partition are most of the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Versions,
    Records,
}

/// A row of `commits`.
pub struct CommitRow {
    pub cursor: u64,
    pub partition: Partition,
    pub seq: u64,
    txn_id: String,
    pub body: String,
}

impl CommitRow {
    pub fn parse(&self) -> Result<Commit> {
        let commit = Commit::parse(&self.body).map_err(|cause| self.unreadable(cause))?;
        let Partition { namespace, key } = &self.partition;
        if (&commit.namespace, &commit.partition, commit.seq, &commit.txn_id)
            != (namespace, key, self.seq, &self.txn_id)
        {
            return Err(self.unreadable("its body and its row name different commits"));
        }
        Ok(commit)
    }

    pub fn unreadable(&self, cause: impl Display) -> Error {
        unreadable(format!("commit {} of {}", self.seq, self.partition), cause)
    }
}

pub fn unreadable(what: impl Display, cause: impl Display) -> Error {
    Error::of(Code::CommitLogUnreadable, format!("{what}: {}", printable(&cause.to_string())))
        .with_hint("`swamp-sidecar data audit` lists what is damaged or not understood in the log")
}

/// Adds `what` to an error of SQLite's about damage. Our own errors already name the place.
pub fn locate_damage(error: Error, what: impl Display) -> Error {
    match error {
        Error { kind: Kind::Damaged, code: None, message, .. } => unreadable(what, message),
        error => error,
    }
}

pub fn unsigned(row: &Row, column: usize) -> rusqlite::Result<u64> {
    let value: i64 = row.get(column)?;
    u64::try_from(value).map_err(|_| rusqlite::Error::IntegralValueOutOfRange(column, value))
}

/// Reads a partition from the first two columns of a row.
pub fn partition_of(row: &Row) -> rusqlite::Result<Partition> {
    Ok(Partition { namespace: row.get(0)?, key: row.get(1)? })
}

impl<'db> Log<'db> {
    pub fn of(db: &'db Connection) -> Result<Self> {
        Ok(Self { db, schema: Schema::of(db)?, stopwatch: Stopwatch::default() })
    }

    pub fn read<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.transact(TransactionBehavior::Deferred, work)
    }

    pub fn write<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.transact(TransactionBehavior::Immediate, work)
    }

    fn transact<T>(&self, how: TransactionBehavior, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let transaction = Transaction::new_unchecked(self.db, how)?;
        self.stopwatch.time(|| {
            let value = work()?;
            transaction.commit()?;
            Ok(value)
        })
    }

    /// Our SQL is fixed, so a plain `SQLITE_ERROR` means that a table or a column is missing.
    fn prepare(&self, sql: &str) -> Result<CachedStatement<'db>> {
        self.db.prepare_cached(sql).map_err(|error| match error {
            rusqlite::Error::SqlInputError { msg, .. } => Error::damaged(msg),
            _ if error.sqlite_error_code() == Some(rusqlite::ErrorCode::Unknown) => {
                Error::damaged(error)
            }
            _ => error.into(),
        })
    }

    pub fn execute(&self, sql: &str, values: impl Params) -> Result<usize> {
        Ok(self.prepare(sql)?.execute(values)?)
    }

    pub fn rows<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.stopwatch.time(|| {
            let mut statement = self.prepare(sql)?;
            Ok(statement.query_map(values, read)?.collect::<Result<_, _>>()?)
        })
    }

    /// The first column of the first row, if there is one and it is not null.
    pub fn number(&self, sql: &str, values: impl Params) -> Result<Option<u64>> {
        let read = |row: &Row| row.get::<_, Option<i64>>(0)?.map(|_| unsigned(row, 0)).transpose();
        Ok(self.prepare(sql)?.query_row(values, read).optional()?.flatten())
    }

    /// The `seq` of a partition's row in `table`.
    pub fn seq_in(&self, table: &'static str, of: &Partition) -> Result<Option<u64>> {
        let sql = format!("SELECT seq FROM {table} WHERE namespace = ?1 AND partition = ?2");
        self.number(&sql, (&of.namespace, &of.key))
    }

    pub fn point(&self) -> Result<u64> {
        self.number("SELECT point FROM compaction", [])?
            .ok_or_else(|| unreadable("the table compaction", "it has lost its row"))
    }

    /// Every partition that has a head or a snapshot. One that a truncation emptied has no head.
    pub fn partitions(&self) -> Result<Vec<Partition>> {
        let sql = "SELECT namespace, partition FROM partition_heads
                   UNION SELECT namespace, partition FROM partition_snapshots";
        self.rows(sql, [], partition_of)
    }

    /// Whether [`Self::partitions`] lists this one.
    pub fn has(&self, of: &Partition) -> Result<bool> {
        Ok(self.seq_in("partition_heads", of)?.is_some()
            || self.seq_in("partition_snapshots", of)?.is_some())
    }

    /// The first few commits that `filter`, a `WHERE` with an `ORDER BY`, selects.
    pub fn page(&self, filter: &str, values: impl Params) -> Result<Vec<CommitRow>> {
        let sql =
            format!("SELECT namespace, partition, cursor, seq, txn_id, body FROM commits {filter}");
        self.stopwatch.time(|| {
            let mut statement = self.prepare(&sql)?;
            let mut rows = statement.query(values)?;
            let (mut page, mut bytes) = (Vec::new(), 0);
            while page.len() < PAGE_COMMITS_MAX
                && bytes < PAGE_BYTES_MAX
                && let Some(row) = rows.next()?
            {
                let (partition, cursor, seq) =
                    (partition_of(row)?, unsigned(row, 2)?, unsigned(row, 3)?);
                let stored =
                    CommitRow { partition, cursor, seq, txn_id: row.get(4)?, body: row.get(5)? };
                bytes += stored.body.len();
                page.push(stored);
            }
            Ok(page)
        })
    }

    /// A partition's stored commits with a seq above `after`, up to and including `last`.
    pub fn commits(
        &self,
        of: &Partition,
        mut after: u64,
        last: u64,
    ) -> impl Iterator<Item = Result<CommitRow>> {
        let filter =
            "WHERE namespace = ?1 AND partition = ?2 AND seq > ?3 AND seq <= ?4 ORDER BY seq";
        let mut page = Vec::new().into_iter();
        std::iter::from_fn(move || {
            if page.len() == 0 && after < last {
                match self.page(filter, (&of.namespace, &of.key, after as i64, last as i64)) {
                    Ok(next) => page = next.into_iter(),
                    Err(error) => {
                        after = last;
                        return Some(Err(error));
                    }
                }
            }
            page.next().inspect(|stored| after = stored.seq).map(Ok)
        })
    }

    /// The seq and the text of a partition's snapshot.
    pub fn snapshot_row(&self, of: &Partition) -> Result<Option<(u64, String)>> {
        let sql =
            "SELECT seq, body FROM partition_snapshots WHERE namespace = ?1 AND partition = ?2";
        let read = |row: &Row| Ok((unsigned(row, 0)?, row.get(1)?));
        Ok(self.rows(sql, (&of.namespace, &of.key), read)?.pop())
    }

    pub fn snapshot(&self, of: &Partition, detail: Detail) -> Result<Option<State>> {
        let Some((seq, body)) = self.snapshot_row(of)? else { return Ok(None) };
        let parse = || {
            let (mut state, records) = snapshot::parse(&body)?;
            if (&state.partition, state.seq) != (&of.key, seq) {
                return Err("its body and its row name different states".to_owned());
            }
            if detail == Detail::Records {
                state.records = Some(snapshot::parse_records(records)?);
            }
            Ok(state)
        };
        parse().map(Some).map_err(|cause| unreadable(format!("the snapshot of {of}"), cause))
    }

    pub fn set_snapshot(&self, of: &Partition, seq: u64, body: &str) -> Result<()> {
        let sql = "REPLACE INTO partition_snapshots (namespace, partition, seq, body)
                   VALUES (?1, ?2, ?3, ?4)";
        self.execute(sql, (&of.namespace, &of.key, seq as i64, body)).map(drop)
    }

    pub fn set_head(&self, of: &Partition, state: &State) -> Result<()> {
        let sql = "REPLACE INTO partition_heads (namespace, partition, seq, highest_fence)
                   VALUES (?1, ?2, ?3, ?4)";
        let fence = state.highest_fence.map(|fence| fence as i64);
        self.execute(sql, (&of.namespace, &of.key, state.seq as i64, fence)).map(drop)
    }

    /// Brings `state` forward to seq `last`, which must be stored.
    pub fn replay(&self, of: &Partition, mut state: State, last: u64) -> Result<State> {
        for stored in self.commits(of, state.seq, last) {
            let stored = stored?;
            let applied = state.apply(&stored.parse()?, Mode::Replay, self.schema);
            (state, _) = applied.map_err(|refusal| stored.unreadable(refusal))?;
        }
        if state.seq != last {
            return Err(unreadable(
                of,
                format!("it should reach seq {last}, and is at {}", state.seq),
            ));
        }
        Ok(state)
    }

    /// The state at seq `last`, which must not be below the snapshot.
    pub fn rebuild(&self, of: &Partition, last: u64, detail: Detail) -> Result<State> {
        let mut start = self.snapshot(of, detail)?.unwrap_or_else(|| State::empty(&of.key));
        start.records.take_if(|_| detail == Detail::Versions);
        self.replay(of, start, last)
    }

    /// The state after the partition's newest commit.
    pub fn current(&self, of: &Partition, detail: Detail) -> Result<State> {
        self.rebuild(of, self.seq_in("partition_heads", of)?.unwrap_or(0), detail)
    }

    /// The text of a snapshot at `seq`, unless the stored one is already there or further.
    pub fn newer_snapshot(&self, of: &Partition, seq: u64) -> Result<Option<String>> {
        if self.seq_in("partition_snapshots", of)? >= Some(seq) {
            return Ok(None);
        }
        Ok(Some(snapshot::encode(&self.rebuild(of, seq, Detail::Records)?)))
    }

    /// Stores what [`Self::newer_snapshot`] made, unless another process has stored a later one since.
    pub fn advance_snapshot(&self, of: &Partition, seq: u64, body: &str) -> Result<()> {
        if self.seq_in("partition_snapshots", of)? < Some(seq) {
            self.set_snapshot(of, seq, body)?;
        }
        Ok(())
    }
}
