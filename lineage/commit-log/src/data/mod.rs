//! Versioned data in a commit log: what the `data` commands do inside their turn.
//!
//! The caller holds the turn. Each operation opens the copy for itself, and several processes may
//! run them at once under one lease.

mod chunks;
mod put;
mod read;
mod remove;

use std::path::PathBuf;
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::{Code, Context, Error, Result, printable};
use bytes::Bytes;
pub use put::PutOptions;
pub use read::Listed;
pub use remove::Removed;
use rusqlite::{Connection, OpenFlags};
use store::SharedStore;

use crate::format::{Model, Op, Partition, Version, is_segment};
use crate::log::{Log, Stopwatch, locate_damage};
use crate::version_cache::VersionCache;
use crate::writer::Appender;
use crate::{Appended, Audit, Author, HighWaters, audit, compact, is_commit_log, schema};

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// The data of one model.
#[derive(Clone)]
pub struct Data {
    db: PathBuf,
    store: SharedStore,
    clock: SharedClock,
    model: Model,
    partition: Partition,
    stopwatch: Stopwatch,
}

/// Checks a namespace, which is also a part of the keys of its blobs. The usual one is empty.
pub fn check_namespace(namespace: &str) -> Result<()> {
    if namespace.is_empty() || is_segment(namespace) && namespace.chars().count() <= 1024 {
        return Ok(());
    }
    let rule = "it has at most 1024 characters and no / or \\, and is not . or ..";
    Err(Error::usage(format!("\"{}\" is not a namespace: {rule}", printable(namespace))))
}

impl Data {
    /// The default model, in the copy at `db`. `store` is the datastore's prefix.
    pub fn new(db: impl Into<PathBuf>, store: SharedStore, clock: SharedClock) -> Self {
        let model = Model::default();
        let partition = Partition { namespace: String::new(), key: model.partition_key() };
        Self { db: db.into(), store, clock, model, partition, stopwatch: Stopwatch::default() }
    }

    pub fn of(self, namespace: &str, model: Model) -> Result<Self> {
        check_namespace(namespace)?;
        let partition = Partition { namespace: namespace.into(), key: model.partition_key() };
        Ok(Self { model, partition, ..self })
    }

    /// The longest transaction, read or write, that any operation on this value has held.
    pub fn longest_transaction(&self) -> Duration {
        self.stopwatch.longest()
    }

    /// Refuses an application's database, before a turn would replicate it or replace it.
    pub async fn check_kind(&self) -> Result<()> {
        let data = self.clone();
        match blocking(move || data.open(None).map(drop)).await {
            Err(error) if error.has_code(Code::NotACommitLog) => Err(error),
            // Whatever else is wrong, the turn may mend it by a restore, or else explains it.
            _ => Ok(()),
        }
    }

    /// Commits content, and returns its version. That is acknowledged once the turn is confirmed.
    pub async fn put(
        &self,
        author: &Author,
        name: &str,
        bytes: Bytes,
        options: &PutOptions,
    ) -> Result<Version> {
        put::put(self, author, name, bytes, options).await
    }

    /// Commits many small versions, a commit each, at a fraction of the cost of as many puts.
    pub async fn put_many(
        &self,
        author: &Author,
        versions: impl Iterator<Item = (String, Vec<u8>)> + Send + 'static,
    ) -> Result<()> {
        put::put_many(self, author, versions).await
    }

    /// Every name that has had a version, in order.
    pub async fn list(&self) -> Result<Vec<Listed>> {
        read::list(self).await
    }

    /// The content of a version; by default, of the greatest live one.
    pub async fn get(&self, name: &str, version: Option<Version>) -> Result<Bytes> {
        read::get(self, name, version).await
    }

    /// Deletes one version of a name, or all of them.
    pub async fn delete(
        &self,
        author: &Author,
        name: &str,
        version: Option<Version>,
    ) -> Result<Removed> {
        remove::delete(self, author, name, version).await
    }

    /// Deletes every version that was created more than `age` ago, the latest of a name included.
    pub async fn gc(&self, author: &Author, age: Duration) -> Result<Removed> {
        remove::gc(self, author, age).await
    }

    /// Commits ops that the caller has built. A second call with the same `txn_id` writes nothing.
    pub async fn commit(&self, author: &Author, txn_id: &str, ops: Vec<Op>) -> Result<Appended> {
        let txn_id = txn_id.to_owned();
        self.append(author, |_, appender| {
            let log = appender.cache.log;
            log.write(|| appender.append_as(txn_id, |_| Ok(ops)))
        })
        .await
    }

    /// Folds all but the newest `keep` commits, of every model, and counts them.
    pub async fn compact(&self, author: &Author, keep: u64) -> Result<u64> {
        let folded = self.change(author, move |data, log, author| {
            compact::compact(log, author, keep, &*data.clock)
        });
        Ok(folded.await?.unwrap_or(0))
    }

    /// Checks the whole log, of every model.
    pub async fn audit(&self) -> Result<Audit> {
        self.run(None, |_, log| audit::audit(log)).await?.ok_or_else(|| {
            Error::not_found(format!("there is no commit log to audit at {}", self.db.display()))
                .with_code(Code::NotACommitLog)
        })
    }

    /// Runs `work` with an [`Appender`]. A missing log is created.
    async fn append<T: Send + 'static>(
        &self,
        author: &Author,
        work: impl FnOnce(&Self, &mut Appender) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let owned = author.clone();
        let done =
            self.run(Some(author.clone()), move |data, log| data.appending(log, &owned, work));
        Ok(done.await?.expect("the log was created"))
    }

    fn appending<T>(
        &self,
        log: &Log,
        author: &Author,
        work: impl FnOnce(&Self, &mut Appender) -> Result<T>,
    ) -> Result<T> {
        let cache = VersionCache::new(log, &self.partition, &self.db)?;
        let mut appender = Appender::new(cache, author, &*self.clock);
        let value = work(self, &mut appender)?;
        appender.finish();
        Ok(value)
    }

    /// Runs a writer's `work` on the log. A missing log is created only if high waters are pending.
    async fn change<T: Send + 'static>(
        &self,
        author: &Author,
        work: impl FnOnce(&Self, &Log, &Author) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let creator = HighWaters::are_pending(&self.db)?.then(|| author.clone());
        let author = author.clone();
        self.run(creator, move |data, log| work(data, log, &author)).await
    }

    /// Runs `work` on the log, off the runtime. A missing log is created for a `creator`, and
    /// otherwise gives `None`.
    async fn run<T: Send + 'static>(
        &self,
        creator: Option<Author>,
        work: impl FnOnce(&Self, &Log) -> Result<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let data = self.clone();
        blocking(move || {
            let Some(db) = data.open(creator.as_ref())? else { return Ok(None) };
            let log = Log { stopwatch: data.stopwatch.clone(), ..Log::of(&db)? };
            work(&data, &log).map(Some).map_err(|error| locate_damage(error, "the commit log"))
        })
        .await
    }

    fn open(&self, creator: Option<&Author>) -> Result<Option<Connection>> {
        self.connect(creator).during(|| format!("open {}", self.db.display()))
    }

    fn connect(&self, creator: Option<&Author>) -> Result<Option<Connection>> {
        let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        if creator.is_some() {
            flags |= OpenFlags::SQLITE_OPEN_CREATE;
        } else if !self.db.try_exists()? {
            return Ok(None);
        }
        let db = Connection::open_with_flags(&self.db, flags)?;
        db.busy_timeout(BUSY_TIMEOUT)?;
        db.set_prepared_statement_cache_capacity(64);
        // Only the sidecar checkpoints.
        db.execute_batch("PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 0")?;

        // In this order, a log that another process creates between the two queries counts as a
        // log.
        if schema::is_blank(&db)? {
            let Some(creator) = creator else { return Ok(None) };
            db.pragma_update(None, "journal_mode", "WAL")?;
            db.execute_batch("BEGIN IMMEDIATE")?;
            if schema::is_blank(&db)? {
                HighWaters::create_log(&db, &self.db, creator.fence)?;
            }
            db.execute_batch("COMMIT")?;
        } else if !is_commit_log(&db)? {
            return Err(Error::refused(
                "it is a database, but not a commit log; it was not changed",
            )
            .with_code(Code::NotACommitLog)
            .with_hint("give the data commands a database and a replica of their own"));
        }
        Ok(Some(db))
    }
}
