//! Carrying spent version numbers from a history that is given up into the one that goes on.
//!
//! A restore gives up the copy that it replaces, and a new lineage gives up the uploads past the
//! head. Nobody acknowledged their versions, but a checkout may have shown them. Their high waters
//! wait in a file beside the copy until a writer, who alone may change the log, raises it to them.
//! An operator who chooses a lineage gives up the others, and holds the lease to raise it at once.

use std::collections::BTreeMap;
use std::path::Path;

use base::{Context, Kind, Result};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::anchor::{self, Anchor};
use super::format::{Partition, Version, snapshot};
use super::local::LocalFile;
use super::log::{Log, NEWEST, Stopwatch, partition_of, unreadable};
use super::rules::State;
use super::schema::{self, Schema};
use super::{is_commit_log, raise_writer_fence};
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
            // Replication goes on whatever a later swamp makes of these tables.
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
            if Anchor::of(other)?.map_or(Ok(false), |anchor| anchor.is_in(kept))? {
                return Ok(above);
            }
            if let Some(anchor) = Anchor::of(kept)? {
                shared = anchor.commits_since(other)?.map(|_| anchor.cursor);
            }
        }
        // Rows are only scanned here, so the rules of no schema come into it.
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

    /// Adds these to the ones that wait beside the copy at `db_path`, durably.
    pub fn leave_beside(&self, db_path: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let file = waiting_file(db_path)?;
        let mut waiting = Self::read(&file)?.unwrap_or_default();
        self.partitions().for_each(|(of, names)| waiting.merge(of, names.clone()));
        file.replace_durably(&serde_json::to_vec(&waiting).expect("plain JSON"))
    }

    fn read(file: &LocalFile) -> Result<Option<Self>> {
        let Some(bytes) = file.read()? else { return Ok(None) };
        serde_json::from_slice(&bytes).map(Some).map_err(|cause| {
            unreadable(file.path.display(), cause).with_hint(
                "it lists version numbers that were never acknowledged; delete it to let them be used again",
            )
        })
    }

    /// Raises the copy to the high waters that wait beside it, and tells whether any did.
    ///
    /// Only the holder of the lease may call this. They go on waiting while the copy is not a log
    /// that we can change.
    pub fn raise_waiting(db: &Connection, db_path: &Path) -> Result<bool> {
        let file = waiting_file(db_path)?;
        let Some(waiting) = Self::read(&file)? else { return Ok(false) };
        if !is_commit_log(db)? {
            return Ok(false);
        }
        // The file goes next, so a power cut must not undo this transaction.
        let synchronous: i64 = db.pragma_query_value(None, "synchronous", |row| row.get(0))?;
        db.pragma_update(None, "synchronous", "FULL")?;
        let raised = Log::of(db).and_then(|log| log.write(|| waiting.raise_in(&log)));
        db.pragma_update(None, "synchronous", synchronous)?;
        match raised {
            // These are the errors of the log's content, which must not stop its replication.
            Err(error) if error.code.is_some() || error.kind == Kind::Damaged => {
                tracing::warn!("unacknowledged version numbers may be used again: {error}");
                Ok(false)
            }
            Err(error) => Err(error.during("raise the high waters of the commit log")),
            Ok(()) => base::files::remove(&file.path).map(|()| true),
        }
    }

    pub(super) fn are_waiting(db_path: &Path) -> Result<bool> {
        Ok(waiting_file(db_path)?.path.try_exists()?)
    }

    /// Raises a log that nobody else has open, or makes one of a blank database, as the writer at
    /// `fence`. It tells whether there was anything to raise.
    pub fn raise(&self, db: &Connection, fence: Fence) -> Result<bool> {
        if self.0.is_empty() {
            return Ok(false);
        }
        let transaction = db.unchecked_transaction()?;
        self.raise_as(db, fence)?;
        transaction.commit()?;
        Ok(true)
    }

    /// Makes a log of the blank copy at `db_path`, inside the caller's transaction. It is raised at
    /// once: the history given up may have been the first.
    pub(super) fn create_log(db: &Connection, db_path: &Path, fence: Fence) -> Result<()> {
        Self::read(&waiting_file(db_path)?)?.unwrap_or_default().raise_as(db, fence)
    }

    fn raise_as(&self, db: &Connection, fence: Fence) -> Result<()> {
        if schema::is_blank(db)? {
            schema::create(db)?;
        }
        raise_writer_fence(db, fence)?;
        self.raise_in(&Log::of(db)?)
    }

    /// Replay only ever raises a high water, so each goes into the snapshot at whatever seq that has.
    /// None joins `removed`: another checkout may hold a live version of that number.
    fn raise_in(&self, log: &Log) -> Result<()> {
        for (of, names) in self.partitions() {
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
        anchor::leave_gap(log.db)
    }
}

fn waiting_file(db_path: &Path) -> Result<LocalFile> {
    LocalFile::beside(db_path, datastore::copy::SPENT_VERSIONS)
}

fn raise(names: &mut Names, name: String, version: Version) {
    let held = names.entry(name).or_insert(version);
    *held = version.max(*held);
}

/// A partition's high waters, from the few fields that hold them and with no replay.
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
