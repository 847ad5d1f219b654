//! `commits.db` as a whole: every partition is replayed, and its content is read after a sweep.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::{Connection, Params, Row};
use serde_json::Value;

use super::chunks::{self, Content};
use super::commit::{self, Commit, Op};
use super::names::{self, Model};
use super::partition::State;
use super::{Objects, Verdict, json, within};

/// What a checkout of swamp's shows, and what its sweep takes.
#[derive(Debug, Default)]
pub struct Seen {
    /// The `metadata.yaml` of each live version, by its record key.
    pub versions: BTreeMap<String, Value>,
    pub chunks_swept: usize,
    pub highest_fence: u64,
}

/// How many commits and base records name each namespace, chunk and partition.
type References = BTreeMap<(String, String, String), i64>;

pub fn rows<T>(db: &Connection, sql: &str, params: impl Params) -> Verdict<Vec<T>>
where
    T: for<'a> TryFrom<&'a Row<'a>, Error = rusqlite::Error>,
{
    let mut statement = db.prepare(sql)?;
    Ok(statement.query_map(params, |row| T::try_from(row))?.collect::<Result<_, _>>()?)
}

fn number(db: &Connection, sql: &str, params: impl Params) -> Verdict<u64> {
    Ok(db.query_row(sql, params, |row| row.get::<_, i64>(0))?.try_into()?)
}

pub fn check_log(db: &Connection, objects: &Objects) -> Verdict<Seen> {
    let schema = number(db, "PRAGMA user_version", [])? as u32;
    if schema == 0 {
        let clash = number(db, "SELECT count(*) FROM sqlite_schema WHERE name = 'commits'", [])?;
        ensure!(clash == 0, "swamp's first migration finds its table there");
        return Ok(Seen::default());
    }
    ensure!((6..=14).contains(&schema), "the schema is {schema}");
    check_tables(db, schema)?;

    let counted: Vec<(String, String, i64)> =
        rows(db, "SELECT namespace, sha256, refs FROM chunk_refs ORDER BY 1, 2", [])?;
    let referenced = counted.iter().map(|(namespace, digest, _)| chunks::key(namespace, digest));
    let left = chunks::sweep(objects, &referenced.collect())?;
    let mut seen = Seen { chunks_swept: objects.len() - left.len(), ..Seen::default() };
    seen.highest_fence = number(db, "SELECT coalesce(max(fence), 0) FROM writer_fence", [])?;

    let tables = "commits partition_heads partition_snapshots compacted_partitions base_records \
        base_versions base_forwards";
    let selects =
        tables.split_whitespace().map(|it| format!("SELECT namespace, partition FROM {it}"));
    let all = selects.collect::<Vec<_>>().join(" UNION ")
        + " UNION SELECT namespace, owner FROM base_files";
    let mut references = References::new();
    for (namespace, key) in rows::<(String, String)>(db, &all, [])? {
        names::namespace(&namespace)?;
        let model = names::partition_key(&key)?;
        let partition = Partition { db, schema, namespace, key, model, objects: &left };
        within(&partition.key, || partition.check(&mut references, &mut seen))?;
    }

    let mut sums = BTreeMap::new();
    for ((namespace, digest, _), count) in references.clone() {
        *sums.entry((namespace, digest)).or_insert(0) += count;
    }
    let sums = sums.into_iter().map(|((namespace, digest), count)| (namespace, digest, count));
    ensure!(sums.eq(counted), "chunk_refs miscounts");
    if schema >= 8 {
        let sql = "SELECT namespace, sha256, partition, refs FROM chunk_partitions";
        let counted = rows::<(String, String, String, i64)>(db, sql, [])?.into_iter();
        let counted: References = counted.map(|row| ((row.0, row.1, row.2), row.3)).collect();
        ensure!(counted == references, "chunk_partitions miscounts");
    }
    Ok(seen)
}

/// The rules that tie one table to another.
fn check_tables(db: &Connection, schema: u32) -> Verdict {
    if schema >= 9 {
        let id: String = db.query_row("SELECT log_id FROM log_identity", [], |row| row.get(0))?;
        ensure!(json::is_hex(&id, 32), "the log_id is {id}");
    }
    for (objection, sql) in [
        ("compaction has no row", "SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM compaction)"),
        ("a folded commit is still there", "SELECT 1 FROM commits, compaction WHERE cursor <= point"),
        (
            "the next cursor has been used",
            "SELECT 1 FROM compaction
             WHERE max(point, (SELECT coalesce(max(cursor), 0) FROM commits))
                 > (SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'commits')",
        ),
        (
            "the commit at the point is forgotten",
            "SELECT 1 FROM compaction WHERE point > 0 AND NOT EXISTS (SELECT 1
                 FROM compaction_point_commit JOIN compacted_txns USING (namespace, partition, txn_id))",
        ),
        ("a txnId repeats", "SELECT 1 FROM commits JOIN compacted_txns USING (namespace, partition, txn_id)"),
        (
            "the catalog has a version that is not live",
            "SELECT namespace, partition, name, version FROM base_catalog
             EXCEPT SELECT namespace, partition, name, version FROM base_versions",
        ),
        (
            "a base record is no file",
            "SELECT namespace, record_key FROM base_records
             EXCEPT SELECT namespace, record_key FROM base_files",
        ),
        (
            "a file is no base record",
            "SELECT namespace, owner, record_key FROM base_files WHERE present
             EXCEPT SELECT namespace, partition, record_key FROM base_records",
        ),
    ] {
        ensure!(!db.prepare(sql)?.exists([])?, "{objection}");
    }
    Ok(())
}

/// What swamp asks of a restored log before it drops the commits past the head's mark.
pub fn check_mark(db: &Connection, mark: &Value) -> Verdict {
    let cursor = json::integer(&mark["cursor"], 0)?;
    if number(db, "PRAGMA user_version", [])? == 0 {
        ensure!(cursor == 0, "the mark is {mark}, and there is no log");
        return Ok(());
    }
    let point = number(db, "SELECT point FROM compaction", [])?;
    ensure!(point <= cursor, "the log is compacted past the mark {mark}");
    let reaches = "SELECT count(*) FROM commits WHERE cursor >= ?1";
    let mut matches = cursor == point || number(db, reaches, [cursor as i64])? > 0;
    if let Some(commit) = mark.get("commit") {
        let table = if cursor == point { "compacted_txns" } else { "commits" };
        let at = if cursor == point { "?2" } else { "cursor" };
        let sql = format!(
            "SELECT count(*) FROM {table} WHERE {at} = ?2 AND (namespace, partition, seq, txn_id)
                 = (?1 ->> 'namespace', ?1 ->> 'partition', ?1 ->> 'seq', ?1 ->> 'txnId')"
        );
        matches &= number(db, &sql, (commit.to_string(), cursor as i64))? == 1;
    }
    ensure!(matches, "the log does not pass through the mark {mark}");
    let folded =
        "SELECT count(*) FROM commits JOIN compacted_partitions USING (namespace, partition)
        JOIN partition_snapshots AS snapshot USING (namespace, partition)
        WHERE cursor > ?1 AND snapshot.seq >= commits.seq";
    ensure!(number(db, folded, [cursor as i64])? == 0, "a snapshot is past the mark {mark}");
    Ok(())
}

struct Partition<'a> {
    db: &'a Connection,
    schema: u32,
    namespace: String,
    key: String,
    model: Option<Model>,
    objects: &'a Objects,
}

/// What swamp projects into a checkout: the base, and then every stored commit.
#[derive(Default)]
struct Projection {
    state: State,
    contents: BTreeMap<String, Content>,
    metadata: BTreeMap<(String, u64), Value>,
}

impl Partition<'_> {
    fn select<T>(&self, columns: &str, table: &str) -> Verdict<Vec<T>>
    where
        T: for<'a> TryFrom<&'a Row<'a>, Error = rusqlite::Error>,
    {
        let sql = format!(
            "SELECT {columns} FROM {table} WHERE namespace = ? AND partition = ? ORDER BY 1"
        );
        rows(self.db, &sql, [&self.namespace, &self.key])
    }

    fn check(&self, references: &mut References, seen: &mut Seen) -> Verdict {
        let (mut projection, commits) = (self.base()?, self.commits()?);
        let base_chunks = projection.contents.values().map(Content::chunks);
        for digest in base_chunks.chain(commits.iter().map(Commit::chunks)).flatten() {
            *references.entry((self.namespace.clone(), digest, self.key.clone())).or_default() += 1;
        }
        for content in projection.contents.values().chain(commits.iter().flat_map(Commit::contents))
        {
            content.read(&self.namespace, self.objects)?;
        }

        // A writer starts from the snapshot instead.
        let mut writer = self.snapshot()?;
        let snapshot_seq = writer.seq;
        ensure!(snapshot_seq >= projection.state.seq, "no snapshot covers the folded commits");
        for commit in &commits {
            projection.apply(commit, self.schema)?;
            if commit.seq > snapshot_seq {
                writer.apply(commit, self.schema)?;
            }
        }
        let head =
            self.select::<(i64, Option<i64>)>("seq, highest_fence", "partition_heads")?.pop();
        let head = head.map_or((0, None), |(seq, fence)| (seq as u64, fence.map(|it| it as u64)));
        let ends = (writer.seq, writer.highest_fence);
        ensure!(head == ends && head.0 == projection.state.seq, "the head {head:?} is not the end");
        writer.check_covers(&projection.state)?;
        seen.highest_fence = seen.highest_fence.max(writer.highest_fence.unwrap_or(0));

        let Some(model) = &self.model else { return Ok(()) };
        for name in projection.state.names.keys() {
            within(format_args!("{name:?}"), || self.check_name(model, name, &projection, seen))?;
        }
        Ok(())
    }

    fn base(&self) -> Verdict<Projection> {
        let folded = self.select::<(i64,)>("seq", "compacted_partitions")?.pop();
        let state = State::at(folded.map_or(0, |(seq,)| seq as u64));
        let mut base = Projection { state, ..Projection::default() };
        type Record = (String, String, Option<String>, Option<String>);
        for (key, digest, inline, blob) in
            self.select::<Record>("record_key, sha256, inline, blob", "base_records")?
        {
            let blob = blob.map(|text| json::parse(text.as_bytes())).transpose()?;
            let content = Content::parse(inline.as_deref(), blob.as_ref())?;
            ensure!(content.sha256 == digest, "the base record {key} has another digest");
            base.state.records.insert(key.clone(), digest);
            base.contents.insert(key, content);
        }
        for (name, version, text) in
            self.select::<(String, i64, String)>("name, version, metadata", "base_versions")?
        {
            let (version, metadata) = (version as u64, json::parse(text.as_bytes())?);
            ensure!(
                commit::metadata(&metadata)? == (&*name, version),
                "{text} is in another's row"
            );
            base.state.names.entry(name.clone()).or_default().live.insert(version);
            base.metadata.insert((name, version), metadata);
        }
        Ok(base)
    }

    fn commits(&self) -> Verdict<Vec<Commit>> {
        let columns = "cursor, json_array(namespace, partition, seq, txn_id, fence, at), body";
        let parse = |(cursor, row, body): (i64, String, String)| {
            within(format_args!("the commit at cursor {cursor}"), || {
                let commit = Commit::parse(&body, self.model.as_ref(), self.schema)?;
                let named = ["namespace", "partition", "seq", "txnId", "fence", "at"];
                let row: [Value; 6] = serde_json::from_str(&row)?;
                ensure!(row == named.map(|it| commit.body[it].clone()), "its row names another");
                Ok(commit)
            })
        };
        self.select(columns, "commits")?.into_iter().map(parse).collect()
    }

    fn snapshot(&self) -> Verdict<State> {
        let row = self.select::<(i64, String)>("seq, body", "partition_snapshots")?.pop();
        let Some((seq, body)) = row else { return Ok(State::default()) };
        let state = within("the snapshot", || State::of_snapshot(&body, &self.key, self.schema))?;
        ensure!(state.seq as i64 == seq, "the snapshot's row has another seq");
        Ok(state)
    }

    /// The name's files agree with its versions, and its owner can still save it.
    fn check_name(
        &self,
        model: &Model,
        name: &str,
        shown: &Projection,
        seen: &mut Seen,
    ) -> Verdict {
        let live = &shown.state.names[name].live;
        let record = |file: &str| shown.contents.get(&model.record_key(name, file));
        let read = |content: &Content| -> Verdict<String> {
            Ok(String::from_utf8(content.read(&self.namespace, self.objects)?.concat())?)
        };
        for &version in live {
            let metadata = &shown.metadata[&(name.to_owned(), version)];
            let files = ["raw", "metadata.yaml"].map(|file| format!("{version}/{file}"));
            let [Some(raw), Some(yaml)] = files.each_ref().map(|file| record(file)) else {
                return Err(format!("version {version} lacks a record").into());
            };
            let is_true = metadata.get("size").is_none_or(|size| *size == raw.size)
                && metadata.get("checksum").is_none_or(|checksum| *checksum == raw.sha256);
            ensure!(is_true, "version {version} has a wrong size or checksum");
            let yaml: serde_json::Map<String, Value> = serde_saphyr::from_str(&read(yaml)?)?;
            let agrees = yaml.iter().all(|(field, value)| metadata[field] == *value);
            ensure!(agrees, "the metadata.yaml of version {version} contradicts its commit");
            seen.versions.insert(model.record_key(name, &files[1]), yaml.into());
        }
        // Without this record, the name has expired.
        if let Some(latest) = record("latest").map(read).transpose()? {
            ensure!(live.last().is_some_and(|it| it.to_string() == latest), "latest is {latest}");
        }
        ensure!(live.is_empty() || !name.eq_ignore_ascii_case("latest"), "swamp cannot save it");

        let mut owners = live.iter().rev().map(|&version| shown.owner(name, version));
        let Some(owner) = owners.next() else { return Ok(()) };
        let is_a_models = owner.0 == "workflow-step" || owner == ("model-method", &*model.id);
        ensure!(is_a_models, "its owner is {owner:?}, which locks the model out");
        let earlier = owners.find(|earlier| earlier.0 != "manual").unwrap_or(owner);
        ensure!(earlier == owner, "its owner is {owner:?}, which locks {earlier:?} out");
        Ok(())
    }
}

impl Projection {
    fn apply(&mut self, commit: &Commit, schema: u32) -> Verdict {
        self.state.apply(commit, schema)?;
        for op in &commit.ops {
            match op {
                Op::Record { key, content: Some(content), .. } => {
                    self.contents.insert(key.clone(), content.clone());
                }
                Op::Record { key, .. } => _ = self.contents.remove(key),
                Op::DataVersion(metadata) => {
                    let (name, version) = commit::metadata(metadata)?;
                    self.metadata.insert((name.into(), version), metadata.clone());
                }
                Op::Lease { .. } => {}
            }
        }
        Ok(())
    }

    /// Who may save after this version. A rename is followed.
    fn owner(&self, name: &str, version: u64) -> (&str, &str) {
        let (mut metadata, mut passed) =
            (&self.metadata[&(name.into(), version)], BTreeSet::from([name]));
        while let Some(to) = metadata["renamedTo"].as_str().filter(|to| passed.insert(*to)) {
            let latest = self.state.names.get(to).and_then(|it| it.live.last());
            let Some(&latest) = latest else { break };
            metadata = &self.metadata[&(to.into(), latest)];
        }
        let field = |field: &str| metadata["ownerDefinition"][field].as_str().unwrap_or_default();
        (field("ownerType"), field("ownerRef"))
    }
}
