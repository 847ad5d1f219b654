//! Versioned data in a commit log: what the `data` commands do inside their turn.
//!
//! The caller holds the turn. Each operation opens the copy for itself, and several processes may
//! run them at once under one lease.

mod input;
mod ops;
mod put;
mod read;
mod remove;
mod repair;
mod rollback;
mod unlock;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::{Code, Context, Error, Result, printable};
pub use input::Input;
pub use put::PutOptions;
pub use read::Listed;
pub use remove::Removed;
pub use repair::{Moved, RepairStep};
pub use rollback::roll_back;
use rusqlite::{Connection, OpenFlags};
use store::SharedStore;

use crate::audit::{self, Audit, Finding};
use crate::chunk_refs::needed_chunks;
use crate::chunks::{Chunks, Progress};
use crate::format::{
    Content, Metadata, Model, Op, Partition, Sha256, Version, is_segment, namespace_flaw,
};
use crate::high_water::HighWaters;
use crate::log::{Log, Stopwatch, locate_damage, unreadable};
use crate::mark::is_commit_log;
use crate::rules::State;
use crate::version_cache::VersionCache;
use crate::writer::{Appended, Appender, Author};
use crate::{compact, lookup, schema};

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// The data of one model.
#[derive(Clone)]
pub struct Data {
    db: PathBuf,
    chunks: Chunks,
    clock: SharedClock,
    model: Model,
    partition: Partition,
    /// The model as it was typed, if swamp spells it otherwise. Version 0.1.0 stored it so.
    as_typed: Option<Partition>,
    stopwatch: Stopwatch,
}

impl Data {
    /// The default model, in the copy at `db`. `store` is the datastore's prefix.
    pub fn new(db: impl Into<PathBuf>, store: SharedStore, clock: SharedClock) -> Self {
        let (model, chunks) = (Model::default(), Chunks::new(store));
        let partition = Partition { namespace: String::new(), key: model.partition_key() };
        Self {
            db: db.into(),
            chunks,
            clock,
            model,
            partition,
            as_typed: None,
            stopwatch: Stopwatch::default(),
        }
    }

    /// Another model. What swamp refuses passes here, so that old data can be read.
    pub fn of(self, namespace: &str, typed: Model) -> Result<Self> {
        let of =
            |model: &Model| Partition { namespace: namespace.into(), key: model.partition_key() };
        let model = typed.normalized().unwrap_or_else(|| typed.clone());
        let as_typed = (model != typed).then(|| of(&typed));
        let data = Self { partition: of(&model), model, as_typed, ..self };
        if !is_segment(namespace) {
            data.check_namespace()?;
        }
        Ok(data)
    }

    /// Reports the transfer of chunks.
    pub fn with_progress(mut self, progress: Progress) -> Self {
        self.chunks.progress = progress;
        self
    }

    /// Refuses a model or a namespace in which swamp could not read a new version.
    pub fn check_scope(&self) -> Result<()> {
        self.check_namespace()?;
        self.partition.flaw().map_or(Ok(()), |flaw| Err(Error::usage(flaw)))
    }

    fn check_namespace(&self) -> Result<()> {
        let namespace = &self.partition.namespace;
        let Some(flaw) = namespace_flaw(namespace) else { return Ok(()) };
        Err(Error::usage(format!("\"{}\" is not a namespace: {flaw}", printable(namespace)))
            .with_hint("if it has data already, `swamp-sidecar data repair` moves that to another"))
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
        input: Input,
        options: &PutOptions,
    ) -> Result<Version> {
        put::put(self, author, name, input, options).await
    }

    /// Fills a log for a test or a benchmark: a commit for each version, which must fit inline.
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

    /// Hands the content of a version to `write`; by default, of the greatest live one.
    pub async fn get_into(
        &self,
        name: &str,
        version: Option<Version>,
        write: impl FnMut(&[u8]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        read::get(self, name, version, write).await
    }

    /// The same, into memory.
    pub async fn get(&self, name: &str, version: Option<Version>) -> Result<Vec<u8>> {
        let (sender, slices) = std::sync::mpsc::channel();
        self.get_into(name, version, move |slice| {
            sender.send(slice.to_vec()).map_err(Error::failed)
        })
        .await?;
        Ok(slices.try_iter().collect::<Vec<_>>().concat())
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
        self.compact_in_batches(author, keep, compact::BATCH_BYTES).await
    }

    /// The same, with a transaction for about every `bytes` of parsed commits.
    pub async fn compact_in_batches(
        &self,
        author: &Author,
        keep: u64,
        bytes: usize,
    ) -> Result<u64> {
        let folded = self.change(author, move |data, log, author| {
            compact::compact(log, author, keep, bytes, &*data.clock)
        });
        Ok(folded.await?.unwrap_or(0))
    }

    /// Checks the whole log, of every model, and if `with_chunks` that the datastore has its chunks.
    pub async fn audit(&self, with_chunks: bool) -> Result<Audit> {
        let audited = self.run(None, |_, log| Ok((audit::audit(log)?, needed_chunks(log.db))));
        let (mut audit, needed) = audited.await?.ok_or_else(|| {
            Error::not_found(format!("there is no commit log to audit at {}", self.db.display()))
                .with_code(Code::NotACommitLog)
        })?;
        // If the blobs cannot be listed because of damage, the findings already say so.
        if with_chunks && (needed.is_ok() || audit.findings.is_empty()) {
            let needed = needed?;
            audit.chunks = needed.len() as u64;
            let flaws = self.chunks.check(&needed, false).await?;
            audit
                .findings
                .extend(flaws.into_iter().map(|it| Finding::Damage { message: it.message }));
        }
        Ok(audit)
    }

    /// Takes one step of moving, in the whole log, the data that swamp refuses.
    pub async fn repair(&self, author: &Author, step: RepairStep) -> Result<Vec<Moved>> {
        repair::repair(self, author, step).await
    }

    /// Gives back, in the whole log, each name that locks its model out. Returns the new versions.
    pub async fn unlock(&self, author: &Author) -> Result<Vec<(Partition, String, Version)>> {
        unlock::unlock(self, author).await
    }

    /// Exactly this partition. `None` if it is no model's.
    fn at(&self, partition: &Partition) -> Option<Self> {
        Some(Self {
            model: partition.model()?,
            partition: partition.clone(),
            as_typed: None,
            ..self.clone()
        })
    }

    /// Looks at the current versions. Call it inside a transaction.
    fn look<T>(&self, log: &Log, inspect: impl FnOnce(&State) -> T) -> Result<T> {
        let mut cache = VersionCache::new(log, &self.partition, &self.db)?;
        cache.with(inspect).inspect(|_| cache.save())
    }

    /// Of a live version.
    fn metadata(&self, log: &Log, name: &str, version: Version) -> Result<Metadata> {
        let key = self.model.metadata_key(name, version);
        let found = lookup::metadata(log, &self.partition, &key, (name, version.get()))?;
        found.ok_or_else(|| records_gone(&self.partition, name, version))
    }

    /// Of a live version.
    fn content(&self, log: &Log, name: &str, version: Version) -> Result<Content> {
        let found = lookup::record(log, &self.partition, &self.model.content_key(name, version))?;
        found.ok_or_else(|| records_gone(&self.partition, name, version))
    }

    async fn upload(
        &self,
        input: (impl Read + Send + 'static, u64),
        sound: &BTreeSet<Sha256>,
    ) -> Result<Content> {
        let content = self.chunks.upload(&self.partition.namespace, input, sound).await;
        let content = content.during(|| "upload the content")?;
        if let Content::Blob(_) = content {
            self.clock.reach("data: content stored, not yet committed").await;
        }
        Ok(content)
    }

    /// The content of a `metadata.yaml`. JSON is YAML, and needs no rules for which strings to quote.
    async fn yaml_of(&self, metadata: &Metadata) -> Result<Content> {
        self.upload(Input::from(metadata.json().to_owned()).open()?, &BTreeSet::new()).await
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
            let data = match &data.as_typed {
                Some(stored) if log.has(stored)? => data.at(stored).unwrap_or(data),
                _ => data,
            };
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
        db.pragma_update(None, "checkpoint_fullfsync", true)?;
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

fn records_gone(of: &Partition, name: &str, version: Version) -> Error {
    unreadable(of, format!("version {version} of \"{name}\" is live, but its records are gone"))
        .with_hint("look for it in another checkout's copy, or `data delete` that version")
}
