//! Keeping version numbers spent when the commits that used them are dropped.
//!
//! A restore drops the unpublished commits of the old copy, and a new lineage drops the uploads
//! past the head. Nobody acknowledged their versions, but a checkout may have shown them. Only the
//! holder of the lease may change the log, so until then their high waters are *pending* in a file
//! beside the copy.
//!
//! A version that was never uploaded is unknown to other checkouts until its own writes again, so
//! they may use its number first.

use std::collections::BTreeMap;
use std::path::Path;

use base::{Context, Kind, Result};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use crate::format::{Partition, Version};
use crate::log::{Log, NEWEST, Stopwatch, partition_of, unreadable};
use crate::rules::State;
use crate::schema::{self, Schema};
use crate::side_file::SideFile;
use crate::snapshot;
use crate::tip::{self, Tip};
use crate::{is_commit_log, raise_writer_fence};
use datastore::Fence;

type Names = BTreeMap<String, Version>;

/// By namespace, then partition, then data name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HighWaters(BTreeMap<String, BTreeMap<String, Names>>);

impl HighWaters {
    /// The high waters of `other` that are above those of `kept`.
    ///
    /// When `kept` merely continues `other`, as after a clean turn, this reads three rows.
    pub fn above(other: &Connection, kept: &Connection) -> Result<Self> {
        if !is_commit_log(other)? {
            return Ok(Self::default());
        }
        let kept = is_commit_log(kept)?.then_some(kept);
        let known = Schema::of(other).is_ok() && kept.is_none_or(|db| Schema::of(db).is_ok());
        match Self::compare(other, kept) {
            // A schema that we do not understand must not stop replication.
            Err(error) if !known && matches!(error.kind, Kind::Failed | Kind::Damaged) => {
                tracing::warn!("cannot read the data versions of this schema: {error}");
                Ok(Self::default())
            }
            result => result.during(|| "compare the data versions of two histories"),
        }
    }

    fn compare(other: &Connection, kept: Option<&Connection>) -> Result<Self> {
        let mut above = Self::default();
        let mut shared = None;
        if let Some(kept) = kept {
            if Tip::of(other)?.map_or(Ok(false), |tip| tip.is_in(kept))? {
                return Ok(above);
            }
            if let Some(tip) = Tip::of(kept)? {
                shared = tip.commits_since(other)?.map(|_| tip.cursor);
            }
        }
        // No rule is applied to these rows, so the schema version does not matter.
        let scanned = |db| Log { db, schema: Schema::NEWEST, stopwatch: Stopwatch::default() };
        let (other, kept) = (scanned(other), kept.map(scanned));
        let partitions = match shared {
            None => other.partitions()?,
            Some(cursor) => other.rows(
                "SELECT DISTINCT namespace, partition FROM commits NOT INDEXED WHERE cursor > ?1",
                [cursor as i64],
                partition_of,
            )?,
        };
        for partition in partitions.into_iter().filter(Partition::is_model) {
            let mut names = scan(&other, &partition)?;
            if let Some(kept) = &kept {
                let reached = scan(kept, &partition)?;
                names.retain(|name, version| Some(&*version) > reached.get(name));
            }
            above.merge(partition, names);
        }
        Ok(above)
    }

    pub(crate) fn of(
        partition: &Partition,
        versions: impl Iterator<Item = (String, Version)>,
    ) -> Self {
        let (mut all, mut names) = (Self::default(), Names::new());
        versions.for_each(|(name, version)| raise(&mut names, name, version));
        all.merge(partition.clone(), names);
        all
    }

    fn merge(&mut self, of: Partition, names: Names) {
        if !names.is_empty() {
            let held = self.0.entry(of.namespace).or_default().entry(of.key).or_default();
            names.into_iter().for_each(|(name, version)| raise(held, name, version));
        }
    }

    fn partitions(&self) -> impl Iterator<Item = (Partition, &Names)> {
        self.0.iter().flat_map(|(namespace, partitions)| {
            partitions.iter().map(|(key, names)| {
                (Partition { namespace: namespace.clone(), key: key.clone() }, names)
            })
        })
    }

    /// Adds these to the pending ones of the copy at `db_path`, durably.
    pub fn leave_beside(&self, db_path: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let file = pending_file(db_path)?;
        let mut pending = Self::read(&file)?.unwrap_or_default();
        self.partitions().for_each(|(of, names)| pending.merge(of, names.clone()));
        file.replace_durably(&serde_json::to_vec(&pending).expect("plain JSON"))
    }

    fn read(file: &SideFile) -> Result<Option<Self>> {
        let Some(bytes) = file.read()? else { return Ok(None) };
        serde_json::from_slice(&bytes).map(Some).map_err(|cause| {
            unreadable(file.path.display(), cause).with_hint(
                "it lists version numbers that were never acknowledged; delete it to let them be used again",
            )
        })
    }

    /// Raises the copy to its pending high waters, and tells whether there were any. They stay
    /// pending while the copy is not a log that we can change. The caller must hold the lease.
    pub fn raise_pending(db: &Connection, db_path: &Path) -> Result<bool> {
        let file = pending_file(db_path)?;
        let Some(pending) = Self::read(&file)? else { return Ok(false) };
        if !is_commit_log(db)? {
            return Ok(false);
        }
        // The file is deleted next, so a power cut must not undo this transaction.
        let synchronous: i64 = db.pragma_query_value(None, "synchronous", |row| row.get(0))?;
        db.pragma_update(None, "synchronous", "FULL")?;
        let raised = Log::of(db).and_then(|log| log.write(|| pending.raise_in(&log)));
        db.pragma_update(None, "synchronous", synchronous)?;
        match raised {
            // A log that is damaged or not understood must still be replicated.
            Err(error) if error.code.is_some() || error.kind == Kind::Damaged => {
                tracing::warn!("unacknowledged version numbers may be used again: {error}");
                Ok(false)
            }
            Err(error) => Err(error.during("raise the high waters of the commit log")),
            Ok(()) => base::files::remove(&file.path).map(|()| true),
        }
    }

    pub(super) fn are_pending(db_path: &Path) -> Result<bool> {
        Ok(pending_file(db_path)?.path.try_exists()?)
    }

    /// Raises a log that nobody else has open, as the writer at `fence`; a blank database is made a
    /// log first. False if there was nothing to raise.
    pub fn raise(&self, db: &Connection, fence: Fence) -> Result<bool> {
        if self.0.is_empty() {
            return Ok(false);
        }
        let transaction = db.unchecked_transaction()?;
        self.raise_as(db, fence)?;
        transaction.commit()?;
        Ok(true)
    }

    /// Makes a log of the blank copy at `db_path`, inside the caller's transaction, and raises it
    /// to the pending high waters: the very first commits may have been dropped.
    pub(super) fn create_log(db: &Connection, db_path: &Path, fence: Fence) -> Result<()> {
        Self::read(&pending_file(db_path)?)?.unwrap_or_default().raise_as(db, fence)
    }

    fn raise_as(&self, db: &Connection, fence: Fence) -> Result<()> {
        if schema::is_blank(db)? {
            schema::create(db)?;
        }
        raise_writer_fence(db, fence)?;
        self.raise_in(&Log::of(db)?)
    }

    /// A replay never lowers a high water, so it is enough to raise the stored snapshot, whatever
    /// its seq. The numbers do not join `removed`: another checkout may hold a live version of one.
    pub(crate) fn raise_in(&self, log: &Log) -> Result<()> {
        for (of, names) in self.partitions() {
            // An old copy must not bring back a partition that a repair has removed.
            let of = if log.has(&of)? { of } else { of.usable() };
            let body = match log.snapshot_row(&of)? {
                Some((_, body)) => body,
                None => snapshot::encode(&State::empty(&of.key)),
            };
            let (mut state, records) = snapshot::parse(&body)
                .map_err(|cause| unreadable(format!("the snapshot of {of}"), cause))?;
            for (name, &version) in names {
                state.raise(name, version);
            }
            log.set_snapshot(&of, state.seq, &snapshot::encode_with(&state, records))?;
        }
        tip::leave_gap(log.db)
    }
}

fn pending_file(db_path: &Path) -> Result<SideFile> {
    SideFile::beside(db_path, datastore::copy::SPENT_VERSIONS)
}

fn raise(names: &mut Names, name: String, version: Version) {
    let held = names.entry(name).or_insert(version);
    *held = version.max(*held);
}

/// A partition's high waters. It reads only the fields that hold them, so it works on any schema.
fn scan(log: &Log, of: &Partition) -> Result<Names> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Body {
        names: Vec<Spent>,
        ops: Vec<Op>,
    }
    #[derive(Deserialize)]
    struct Op {
        metadata: Option<Spent>,
    }
    #[derive(Deserialize)]
    struct Spent {
        name: String,
        #[serde(alias = "highWater")]
        version: Version,
    }

    let mut names = Names::new();
    let mut take = |json: &str| {
        let body = serde_json::from_str(json).unwrap_or_else(|_| {
            tracing::warn!("a record of {of} is unreadable, and its version numbers are unknown");
            Body::default()
        });
        let written = body.ops.into_iter().filter_map(|op| op.metadata);
        for Spent { name, version } in body.names.into_iter().chain(written) {
            raise(&mut names, name, version);
        }
    };
    let after = log.snapshot_row(of)?.map_or(0, |(seq, body)| {
        take(&body);
        seq
    });
    for stored in log.commits(of, after, NEWEST) {
        take(&stored?.body);
    }
    Ok(names)
}
