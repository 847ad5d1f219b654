//! Adding commits to a partition.
//!
//! A commit's ops are built from the state that its own write transaction sees. That is where a
//! version is allocated: no other process can take the number in between.

use base::clock::Clock;
use base::{Code, Error, Result, printable};

use crate::format::{Commit, Op, Writer};
use crate::log::{Log, SNAPSHOT_INTERVAL};
use crate::rules::{Mode, Records, State};
use crate::version_cache::VersionCache;
use crate::{chunk_refs, lookup};
use datastore::Fence;
use datastore::holder::Holder;
use datastore::record::stamp;

/// Who commits, and under which lease.
#[derive(Clone, Debug)]
pub struct Author {
    pub fence: Fence,
    pub host: String,
    pub pid: u32,
}

impl Author {
    pub fn new(fence: Fence, me: Holder) -> Self {
        Self { fence, host: me.hostname, pid: me.pid }
    }

    /// Refuses an author whose lease a later one has replaced. Call it in the write transaction.
    pub(super) fn check(&self, log: &Log) -> Result<()> {
        match log.number("SELECT fence FROM writer_fence", [])? {
            Some(raised) if raised > self.fence.get() => Err(Error::refused(format!(
                "the lease at fence {} has passed to fence {raised}; this commit was not written",
                self.fence
            ))
            .with_code(Code::WriterFenced)
            .with_hint("run the command again")),
            _ => Ok(()),
        }
    }
}

/// The outcome of an append, with the commit's seq.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appended {
    New(u64),
    /// The partition already has this txnId, so nothing was written.
    Duplicate(u64),
}

pub struct Appender<'a> {
    pub cache: VersionCache<'a>,
    author: &'a Author,
    clock: &'a dyn Clock,
    snapshot_due: Option<u64>,
}

impl<'a> Appender<'a> {
    pub fn new(cache: VersionCache<'a>, author: &'a Author, clock: &'a dyn Clock) -> Self {
        Self { cache, author, clock, snapshot_due: None }
    }

    /// Commits the ops that `build` makes of the current state. Call it inside a write transaction.
    pub fn append(&mut self, build: impl FnOnce(&State) -> Result<Vec<Op>>) -> Result<Appended> {
        self.append_as(self.clock.uuid(), build)
    }

    pub fn append_as(
        &mut self,
        txn_id: String,
        build: impl FnOnce(&State) -> Result<Vec<Op>>,
    ) -> Result<Appended> {
        let (log, of) = (self.cache.log, self.cache.partition);
        let earlier = "SELECT seq FROM commits WHERE namespace = ?1 AND partition = ?2 AND txn_id = ?3
            UNION ALL SELECT seq FROM compacted_txns WHERE namespace = ?1 AND partition = ?2 AND txn_id = ?3";
        if let Some(seq) = log.number(earlier, (&of.namespace, &of.key, &txn_id))? {
            return Ok(Appended::Duplicate(seq));
        }

        let mut state = self.cache.take()?;
        let Author { fence, host, pid } = self.author.clone();
        let writer = Writer { host, pid, instance: "swamp-sidecar".into() };
        let mut commit = Commit::new(of, state.seq + 1, txn_id, writer, self.clock.now());
        commit.fence = Some(fence.get());
        commit.ops = build(&state)?;
        commit.validate().map_err(|rule| {
            Error::usage(format!("commit {} was not written: {rule}", printable(&commit.txn_id)))
        })?;

        let mut expected = Records::new();
        for key in commit.ops.iter().filter(|op| op.expect().is_some()).filter_map(Op::key) {
            expected.extend(
                lookup::record(log, of, key)?.map(|content| (key.to_owned(), content.sha256())),
            );
        }
        state.records = Some(expected);
        (state, _) = state.apply(&commit, Mode::Write, log.schema)?;
        state.records = None;
        self.author.check(log)?;

        log.execute(
            "INSERT INTO commits (namespace, partition, seq, txn_id, fence, at, body)
             VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)",
            (
                &of.namespace,
                &of.key,
                commit.seq as i64,
                &commit.txn_id,
                fence.get() as i64,
                stamp(commit.at),
                serde_json::to_string(&commit).expect("plain JSON"),
            ),
        )?;
        chunk_refs::retain(log, of, &commit.chunks())?;
        log.set_head(of, &state)?;
        self.cache.put_back(state, commit.ops.len())?;
        if commit.seq.is_multiple_of(SNAPSHOT_INTERVAL) {
            self.snapshot_due = Some(commit.seq);
        }
        Ok(Appended::New(commit.seq))
    }

    /// Writes the snapshot if one has come due. The commits are valid without it, so a failure is
    /// only a warning.
    pub fn finish(self) {
        self.cache.save();
        let Some(seq) = self.snapshot_due else { return };
        let (log, of) = (self.cache.log, self.cache.partition);
        let written = log.newer_snapshot(of, seq).and_then(|body| {
            let Some(body) = body else { return Ok(()) };
            log.write(|| self.author.check(log).and_then(|()| log.advance_snapshot(of, seq, &body)))
        });
        if let Err(error) = written {
            tracing::warn!("the snapshot of {of} at seq {seq} was not written: {error}");
        }
    }
}
