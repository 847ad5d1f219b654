//! Replaying a whole log in search of reused versions and damage.
//!
//! Each partition is replayed from its oldest stored commit, and its snapshot is checked on the
//! way. A high water above every version in the commits is normal: restores leave those.
//!
//! So are skipped and out-of-order versions, gaps in the cursors, a snapshot at seq 0 with no head,
//! an append that revives a removed version, and chunks that nothing names. A reuse inside
//! compacted history leaves no trace, and a partition is replayed only up to its first broken
//! commit.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use base::{Kind, Result, printable};
use serde::Serialize;

use crate::format::{Commit, Metadata, Model, Op, Partition, Sha256, Version, is_reserved_name};
use crate::log::{Detail, Log, NEWEST, locate_damage, partition_of, unreadable, unsigned};
use crate::lookup;
use crate::rules::{Mode, Records, Reuse, State};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Audit {
    pub partitions: u64,
    pub commits: u64,
    /// How many chunks were looked for in the datastore.
    pub chunks: u64,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase", rename_all_fields = "camelCase")]
pub enum Finding {
    Reuse {
        #[serde(flatten)]
        partition: Partition,
        seq: u64,
        name: String,
        version: Version,
        /// Unknown when the first content is no longer in the log.
        same_content: Option<bool>,
    },
    Damage {
        message: String,
    },
    /// A model type, a namespace or a data name that swamp refuses.
    Refused {
        #[serde(flatten)]
        partition: Partition,
        message: String,
    },
    /// A name that its model cannot save, since version 0.1.0 wrote its latest version as `manual`.
    Locked {
        #[serde(flatten)]
        partition: Partition,
        name: String,
        version: Version,
    },
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Damage { message } => write!(f, "damage: {message}"),
            Self::Refused { partition, message } => write!(f, "refused: {partition}: {message}"),
            Self::Locked { partition, name, version } => write!(
                f,
                "locked: {partition}: version {version} of \"{}\" keeps the model from saving that name",
                printable(name)
            ),
            Self::Reuse { partition, seq, name, version, same_content } => {
                let content = match same_content {
                    Some(true) => "with the same content",
                    Some(false) => "with different content",
                    None => "and its first content is gone",
                };
                let name = printable(name);
                write!(
                    f,
                    "reuse: commit {seq} of {partition} uses version {version} of \"{name}\" again, {content}"
                )
            }
        }
    }
}

/// Reads in short transactions, so as not to hold up checkpoints. If it finds something and the log
/// has changed meanwhile, it audits again in one transaction, since the change may be the cause.
pub fn audit(log: &Log) -> Result<Audit> {
    let changes = || log.number("PRAGMA data_version", []);
    let before = changes()?;
    let audit = Auditor::run(log)?;
    if audit.findings.is_empty() || changes()? == before {
        return Ok(audit);
    }
    log.read(|| Auditor::run(log))
}

struct Auditor<'a> {
    log: &'a Log<'a>,
    audit: Audit,
    /// How many commits and base records name each chunk of a namespace.
    references: BTreeMap<(String, String), u64>,
}

impl<'a> Auditor<'a> {
    fn run(log: &'a Log<'a>) -> Result<Audit> {
        let mut auditor = Self { log, audit: Audit::default(), references: BTreeMap::new() };
        let sql = "SELECT namespace, partition FROM partition_heads
                   UNION SELECT namespace, partition FROM partition_snapshots
                   UNION SELECT namespace, partition FROM compacted_partitions
                   UNION SELECT namespace, partition FROM commits";
        let mut all_read = true;
        for partition in log.rows(sql, [], partition_of)? {
            auditor.audit.partitions += 1;
            all_read &= auditor.attempt(&partition, |auditor| auditor.partition(&partition))?;
        }
        auditor.attempt("the table compaction", Self::point)?;
        if all_read {
            auditor.attempt("the table chunk_refs", Self::chunk_counts)?;
        }
        Ok(auditor.audit)
    }

    /// Runs a check. If that fails on damage, it records a finding and returns false.
    fn attempt(
        &mut self,
        what: impl Display,
        check: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<bool> {
        match check(self).map_err(|error| locate_damage(error, what)) {
            Err(error) if error.kind == Kind::Damaged => {
                self.audit.findings.push(Finding::Damage { message: error.message });
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    fn damage(&mut self, what: impl Display, cause: impl Display) {
        self.audit.findings.push(Finding::Damage { message: unreadable(what, cause).message });
    }

    fn partition(&mut self, of: &Partition) -> Result<()> {
        let log = self.log;
        // The default model has no definition, so there is nobody to lock out.
        let model = of.model().filter(|it| *it != Model::default() && of.flaw().is_none());
        let mut taken_over = BTreeSet::new();
        let mut note_owner = |metadata: &Metadata| {
            if model.as_ref().is_some_and(|model| metadata.is_taken_over(model)) {
                taken_over.insert((metadata.name.clone(), metadata.version));
            } else if !taken_over.is_empty() {
                taken_over.remove(&(metadata.name.clone(), metadata.version));
            }
        };
        let mut state = self.base(of, &mut note_owner)?;
        let mut snapshot = None;
        let readable = self.attempt(format!("the snapshot of {of}"), |_| {
            log.snapshot(of, Detail::Records).map(|found| snapshot = found)
        })?;
        let snapshot_seq = snapshot.as_ref().map_or(0, |snapshot| snapshot.seq);
        if readable && snapshot_seq < state.seq {
            self.damage(
                of,
                format!("no snapshot covers the commits folded up to seq {}", state.seq),
            );
        }

        let mut deleted = Records::new();
        let mut commits = log.commits(of, 0, NEWEST);
        loop {
            if let Some(snapshot) = snapshot.take_if(|snapshot| snapshot.seq == state.seq) {
                if let Some(cause) = disagreement(&state, &snapshot) {
                    self.damage(format!("the snapshot of {of}"), cause);
                }
                state.inherit(&snapshot);
                state.highest_fence = state.highest_fence.or(snapshot.highest_fence);
            }
            let Some(stored) = commits.next().transpose()? else { break };
            let commit = stored.parse()?;
            self.audit.commits += 1;
            self.count(of, commit.chunks());
            commit.versions().for_each(&mut note_owner);
            let folded = "SELECT seq FROM compacted_txns WHERE namespace = ?1 AND partition = ?2 AND txn_id = ?3";
            if let Some(seq) = log.number(folded, (&of.namespace, &of.key, &commit.txn_id))? {
                self.damage(of, format!("commit {} repeats the txnId of commit {seq}", commit.seq));
            }
            deleted.extend(tombstoned(&state, &commit));
            let applied = state.apply(&commit, Mode::Replay, log.schema);
            let (next, reuses) = applied.map_err(|refusal| stored.unreadable(refusal))?;
            state = next;
            for Reuse { name, version, metadata_key } in reuses {
                let key = format!("{}raw", metadata_key.trim_end_matches("metadata.yaml"));
                let now = state.records.as_ref().and_then(|records| records.get(&key));
                let same_content = deleted.get(&key).zip(now).map(|(old, new)| old == new);
                let (partition, seq) = (of.clone(), commit.seq);
                self.audit.findings.push(Finding::Reuse {
                    partition,
                    seq,
                    name,
                    version,
                    same_content,
                });
            }
        }

        let head = log.seq_in("partition_heads", of)?.unwrap_or(0);
        if head != state.seq {
            self.damage(
                of,
                format!("its head says seq {head}, and its commits end at {}", state.seq),
            );
        }
        if snapshot_seq > state.seq {
            self.damage(of, format!("its snapshot at seq {snapshot_seq} is past its last commit"));
        }
        self.live_versions(of, &state);
        for (name, version) in taken_over {
            // An expired name has no `latest` record, and no owner.
            let is_shown = model
                .as_ref()
                .zip(state.records.as_ref())
                .is_some_and(|(model, records)| records.contains_key(&model.latest_key(&name)));
            let latest = state.names.get(&name).and_then(|it| it.live.last());
            if is_shown && latest == Some(version) && !is_reserved_name(&name) {
                self.audit.findings.push(Finding::Locked { partition: of.clone(), name, version });
            }
        }
        Ok(())
    }

    /// Checks that swamp can show each live version: it accepts the names, and the records are there.
    fn live_versions(&mut self, of: &Partition, state: &State) {
        let (Some(model), Some(records)) = (of.model(), &state.records) else { return };
        let mut refusals = Vec::from_iter(of.flaw());
        for (name, versions) in &state.names {
            if is_reserved_name(name) && !versions.live.is_empty() {
                refusals.push(format!("swamp refuses the data name \"{name}\""));
            }
            for version in versions.live.iter() {
                let keys = [model.content_key(name, version), model.metadata_key(name, version)];
                if let Some(key) = keys.iter().find(|&key| !records.contains_key(key)) {
                    self.damage(
                        of,
                        format!("version {version} of \"{name}\" is live, but {key} is gone"),
                    );
                }
            }
        }
        let refused = |message| Finding::Refused { partition: of.clone(), message };
        self.audit.findings.extend(refusals.into_iter().map(refused));
    }

    /// The state at the compaction point, as far as the `base_*` tables record it.
    fn base(&mut self, of: &Partition, mut visit: impl FnMut(&Metadata)) -> Result<State> {
        let log = self.log;
        let mut state = State::empty(&of.key);
        state.seq = log.seq_in("compacted_partitions", of)?.unwrap_or(0);
        lookup::each_base_version(log, of, |live| {
            visit(&live);
            state.raise(&live.name, live.version).live.insert(live.version)
        })?;
        lookup::each_base_record(log, of, |key, content| {
            self.count(of, content.chunks());
            state.records.get_or_insert_default().insert(key, content.sha256());
        })?;
        Ok(state)
    }

    fn count(&mut self, of: &Partition, chunks: impl IntoIterator<Item = Sha256>) {
        for chunk in chunks {
            *self.references.entry((of.namespace.clone(), chunk.to_string())).or_default() += 1;
        }
    }

    fn point(&mut self) -> Result<()> {
        let point = self.log.point()?;
        match self.log.number("SELECT min(cursor) FROM commits", [])? {
            Some(cursor) if cursor <= point => Err(unreadable(
                format!("cursor {cursor}"),
                format!("it is stored, though folded up to {point}"),
            )),
            _ => Ok(()),
        }
    }

    fn chunk_counts(&mut self) -> Result<()> {
        let mut recorded = BTreeMap::from_iter(self.log.rows(
            "SELECT namespace, sha256, refs FROM chunk_refs",
            [],
            |row| Ok(((row.get(0)?, row.get(1)?), unsigned(row, 2)?)),
        )?);
        for chunk in self.references.keys() {
            recorded.entry(chunk.clone()).or_default();
        }
        for (chunk, recorded) in recorded {
            let found = self.references.get(&chunk).copied().unwrap_or(0);
            if found != recorded {
                let cause = format!("{} has {found} references, not {recorded}", chunk.1);
                self.damage("the table chunk_refs", cause);
            }
        }
        Ok(())
    }
}

/// The records that `commit` is about to remove.
fn tombstoned<'a>(state: &'a State, commit: &'a Commit) -> impl Iterator<Item = (String, Sha256)> {
    commit.ops.iter().filter_map(|op| match op {
        Op::Tombstone { key, .. } => Some((key.clone(), *state.records.as_ref()?.get(key)?)),
        _ => None,
    })
}

/// How a snapshot contradicts the replay that has reached its seq. It may have higher high waters.
fn disagreement(replayed: &State, snapshot: &State) -> Option<String> {
    let live = |state: &'_ State, name: &str| {
        state.names.get(name).map(|name| name.live.clone()).unwrap_or_default()
    };
    let high_water = |state: &State, name: &str| state.names.get(name).map(|name| name.high_water);
    for name in replayed.names.keys().chain(snapshot.names.keys()) {
        if live(replayed, name) != live(snapshot, name) {
            return Some(format!("the live versions of \"{name}\" are not those of its commits"));
        }
        if high_water(replayed, name) > high_water(snapshot, name) {
            return Some(format!("the highWater of \"{name}\" is below a version that it has had"));
        }
    }
    (replayed.records != snapshot.records)
        .then(|| "its records are not those of its commits".into())
}
