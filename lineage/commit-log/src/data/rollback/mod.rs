//! Rolling a commit log back, by new commits that restate what an earlier state held.
//!
//! Nothing leaves the log. So every version number stays spent, and swamp's checkouts, which follow
//! the log by its cursors, catch up as after any other write.

mod holdings;
mod records;
mod versions;

use std::collections::BTreeSet;
use std::path::Path;

use base::{Code, Error, Result, printable};
use datastore::copy::LocalCopy;
use datastore::history::{Earlier, History, put_chunks_back};
use datastore::record::stamp;
use datastore::{Datastore, Event, Events, changes};
use replica::timeline::Tag;
use rusqlite::{Connection, OpenFlags};

use self::holdings::Holdings;
use self::versions::Change;
use super::Data;
use super::ops::{Target, describing};
use crate::format::{Op, Partition};
use crate::log::Log;
use crate::mark::{is_commit_log, is_other_database, lacks_rows_of};
use crate::version_cache::VersionCache;
use crate::writer::{Appender, Author};
use crate::{chunks, contents_of, schema};

const TAG_REASON: &str = "before-rollback";
/// Far below swamp's limit, which the steps of a [`Change`] could otherwise pass.
const OPS_PER_COMMIT: usize = 1000;
const RENUMBERED_NAMED_MAX: usize = 20;

/// Gives the copy, which may be any database, the content of an earlier point, in one
/// transaction. Returns the tag of the state that it replaced, or `None` if the two are the same.
///
/// The caller holds the turn, has made sure that a head covers the copy, and confirms afterwards.
pub async fn roll_back(
    datastore: &Datastore,
    copy: &LocalCopy,
    author: &Author,
    earlier: &Earlier,
    events: &Events,
) -> Result<Option<Tag>> {
    let db = copy.db();
    let tag = async || {
        // Read first, since a long turn may publish a later state than the one that gets the tag.
        let published = copy.state().provenance.approved.unwrap_or_default();
        let history = History::open(datastore).await?;
        if history.last_writer() != copy.state().provenance.covered.map(|it| it.writer_fence) {
            let cause = "the lease is lost: another writer has published during the rollback";
            return Err(Error::unavailable(cause).with_code(Code::WriterFenced));
        }
        let tag = history.tag_current(TAG_REASON).await?;
        if !changes::matches(copy, contents_of, published).await? {
            let cause =
                "something wrote to the copy during the rollback, and no tag would keep that";
            return Err(Error::of(Code::RollbackNotReplicated, cause)
                .with_hint("stop what writes to it outside a turn, and run the command again"));
        }
        Ok(tag)
    };
    let data = Data::new(db, datastore.store().clone(), datastore.clock().clone());
    let old = earlier.path().to_owned();
    let plan = match data.run(None, move |_, log| Plan::between(log, &open(&old)?)).await {
        Err(error) if error.has_code(Code::NotACommitLog) => None,
        plan => plan?,
    };
    let Some(Plan { partitions, left, named_chunks, renumbered }) = plan else {
        if is_commit_log(&open(earlier.path())?)? {
            return Err(refusal("that point is a commit log, and the database no longer is"));
        }
        return earlier.replace(db, tag()).await;
    };

    let (mut commits, mut undo) = (Vec::new(), None);
    for (of, changes) in partitions {
        commits.push((of.clone(), ops_of(&data, &of, changes).await?));
    }
    put_chunks_back(datastore, &named_chunks, &chunk_keys(&commits))
        .await
        .map_err(|error| error.during("the point's content is not all there"))?;
    if !commits.is_empty() {
        undo = tag().await?;
        commit(&data, author, commits).await?;
    }
    if !renumbered.is_empty() {
        let (named, others) = renumbered.split_at(renumbered.len().min(RENUMBERED_NAMED_MAX));
        let others = match others.len() {
            0 => String::new(),
            count => format!(", and {count} more"),
        };
        let named = named.join(", ");
        events(Event::Warning(format!("no version number is used twice, so {named}{others}")));
    }
    if let Some(first) = left.first() {
        events(Event::Warning(format!(
            "{} of swamp's own records stay as they are now, the first being {first}: \
             they grant access, or compaction has dropped what is needed to restate them",
            left.len()
        )));
    }
    Ok(undo)
}

#[derive(Default)]
struct Plan {
    partitions: Vec<(Partition, Vec<Change>)>,
    /// The keys of the records that differ, and are not rolled back.
    left: Vec<String>,
    /// The keys of the chunks that both logs name.
    named_chunks: BTreeSet<String>,
    /// For the user: each version that comes back under a new number.
    renumbered: Vec<String>,
}

impl Plan {
    fn between(now: &Log, old: &Connection) -> Result<Self> {
        if is_other_database(old)? {
            return Err(refusal("the database is a commit log, and that point is none"));
        }
        let old = is_commit_log(old)?.then(|| Log::of(old)).transpose()?;
        for log in old.iter().chain([now]) {
            if !schema::has_only_known_tables(log.db)? {
                return Err(refusal("the commit log has tables that are not swamp's"));
            }
        }
        now.read(|| {
            if old.as_ref().map(|old| lacks_rows_of(now.db, old.db)).transpose()? == Some(true) {
                return Err(refusal("rows were deleted from the log by hand since that point"));
            }
            let mut partitions = BTreeSet::from_iter(now.partitions()?);
            partitions.extend(old.as_ref().map(Log::partitions).transpose()?.into_iter().flatten());
            let mut plan = Self::default();
            if let Some(old) = &old {
                let [then, since] = [old, now].map(|log| contents_of(log.db)?.chunk_keys(log.db));
                plan.named_chunks = &then? & &since?;
            }
            for of in partitions {
                plan.add(now, old.as_ref(), of)?;
            }
            Ok(plan)
        })
    }

    fn add(&mut self, now: &Log, old: Option<&Log>, of: Partition) -> Result<()> {
        let newest = holdings::newest_commit(now, &of)?;
        if let Some(old) = old.filter(|_| newest.is_some())
            && holdings::newest_commit(old, &of)? == newest
        {
            return Ok(());
        }
        let old = old.map(|old| Holdings::of(old, &of)).transpose()?.unwrap_or_default();
        let now = Holdings::of(now, &of)?;
        if records::grants_access(&old) || records::grants_access(&now) {
            self.left.extend(records::differing(&old.records, &now.records).cloned());
            return Ok(());
        }
        let mut changes = versions::changes(&old, &now, &of, &mut self.renumbered)?;
        let (ops, left) = records::changes(&old, &now, &of);
        changes.extend(ops.into_iter().map(|op| Change::Ops(vec![op])));
        self.left.extend(left);
        if changes.is_empty() {
            return Ok(());
        }
        if let Some(flaw) = of.flaw() {
            return Err(refusal(&format!("{of} would change, but {flaw}")));
        }
        self.partitions.push((of, changes));
        Ok(())
    }
}

/// The ops of each commit. Metadata that does not fit in one is uploaded.
async fn ops_of(data: &Data, of: &Partition, changes: Vec<Change>) -> Result<Vec<Vec<Op>>> {
    let mut commits = vec![Vec::new()];
    for change in changes {
        let ops = match change {
            Change::Ops(ops) => ops,
            Change::Write(mut fields, content) => {
                // With the old time, retention would delete it again at once.
                fields["createdAt"] = stamp(data.clock.now()).into();
                let metadata = describing(fields, &content);
                let data = data.at(of).expect("only a model has versions");
                let (name, yaml) = (metadata.name.clone(), data.yaml_of(&metadata).await?);
                Target { model: &data.model, name: &name }.write(metadata, content, yaml, None)
            }
        };
        match commits.last_mut().filter(|last| last.len() < OPS_PER_COMMIT) {
            Some(last) => last.extend(ops),
            None => commits.push(ops),
        }
    }
    Ok(commits)
}

fn chunk_keys(commits: &[(Partition, Vec<Vec<Op>>)]) -> BTreeSet<String> {
    let mut keys = BTreeSet::new();
    for (of, commits) in commits {
        for op in commits.iter().flatten() {
            if let Op::Put { content, .. } = op {
                keys.extend(content.chunks().into_iter().map(|it| chunks::key(&of.namespace, it)));
            }
        }
    }
    keys
}

async fn commit(
    data: &Data,
    author: &Author,
    commits: Vec<(Partition, Vec<Vec<Op>>)>,
) -> Result<()> {
    let committed = data.change(author, move |data, log, author| {
        let (partitions, commits): (Vec<_>, Vec<_>) = commits.into_iter().unzip();
        let mut appenders = Vec::new();
        for of in &partitions {
            let cache = VersionCache::new(log, of, &data.db)?;
            appenders.push(Appender::new(cache, author, &*data.clock));
        }
        log.write(|| {
            for (appender, commits) in appenders.iter_mut().zip(commits) {
                commits.into_iter().try_for_each(|ops| appender.append(|_| Ok(ops)).map(drop))?;
            }
            Ok(())
        })?;
        appenders.into_iter().for_each(Appender::finish);
        Ok(())
    });
    committed.await.map(drop)
}

fn open(path: &Path) -> Result<Connection> {
    Ok(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?)
}

fn refusal(cause: &str) -> Error {
    Error::refused(format!("cannot roll back: {}", printable(cause)))
        .with_hint("`swamp-sidecar restore --at POINT` gives that state as a file")
}
