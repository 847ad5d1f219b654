//! Moving data out of the model types, namespaces and names that swamp refuses.
//!
//! One commit under such a type stops every swamp checkout, so the whole partition has to go. Its
//! live versions are first committed again, under the same numbers, where swamp can read them. A
//! name that is taken there gets a suffix, so no number comes to name a second content.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use base::{Code, Error, Result, printable};

use super::Data;
use super::ops::{MODEL_OWNER, Target, describing};
use super::remove::remove;
use crate::format::{Action, Content, Metadata, Op, Partition, Version, is_reserved_name};
use crate::high_water::HighWaters;
use crate::log::{Detail, Log, NEWEST, unreadable};
use crate::rules::{Name, State};
use crate::writer::Author;
use crate::{chunk_refs, lookup};

/// A restore can drop new commits but cannot bring a deleted partition back. So the copies must be
/// published before the originals go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepairStep {
    Copy,
    RemoveOriginals,
}

/// A name and its new place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Moved {
    pub from: (Partition, String),
    pub to: (Partition, String),
}

impl Display for Moved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = |(of, name): &(Partition, String)| {
            let model = of.model().map(|model| model.to_string()).unwrap_or_default();
            let namespace = if of.namespace.is_empty() { "" } else { " in namespace " };
            printable(&format!("\"{name}\" of {model}{namespace}{}", of.namespace))
        };
        write!(f, "{} to {}", place(&self.from), place(&self.to))
    }
}

/// What is to be done for one partition.
#[derive(Default)]
struct Plan {
    moves: Vec<(Moved, Name)>,
    /// The versions that are not yet in their new place, with their metadata for it.
    copies: Vec<(Metadata, Content)>,
    /// The newest cursor when the plan was made.
    cursor: Option<u64>,
}

pub async fn repair(data: &Data, author: &Author, step: RepairStep) -> Result<Vec<Moved>> {
    let partitions = data.change(author, |_, log, _| log.partitions()).await?.unwrap_or_default();
    let mut moved = Vec::new();
    for of in partitions {
        let (Some(from), Some(to)) = (data.at(&of), data.at(&of.usable())) else { continue };
        let target = to.clone();
        let plan = from.run(None, move |from, log| log.read(|| plan(from, &target, log)));
        let Plan { moves, copies, cursor } = plan.await?.unwrap_or_default();
        if moves.is_empty() && of.flaw().is_none() {
            continue;
        }
        moved.extend(moves.iter().map(|(moved, _)| moved.clone()));
        let mut commits = Vec::new();
        for (metadata, content) in copies {
            if of.namespace != to.partition.namespace {
                data.chunks.copy(&content, &of.namespace, &to.partition.namespace).await?;
            }
            let (name, yaml) = (metadata.name.clone(), to.yaml_of(&metadata).await?);
            commits.push(
                Target { model: &to.model, name: &name }.write(metadata, content, yaml, None),
            );
        }
        let writer = author.clone();
        to.append(author, move |to, appender| {
            let log = appender.cache.log;
            log.write(|| {
                writer.check(log)?;
                if newest_cursor(log)? != cursor || step != RepairStep::Copy && !commits.is_empty()
                {
                    return Err(Error::of(Code::ExpectFailed, "the log changed during the repair")
                        .with_hint("run the same command again"));
                }
                for ops in commits {
                    appender.append(|_| Ok(ops))?;
                }
                // The old spelling now leads here, so its numbers are spent under either name.
                let spent = moves.iter().flat_map(|(moved, versions)| {
                    [&moved.from.1, &moved.to.1].map(|name| (name.clone(), versions.high_water))
                });
                HighWaters::of(&to.partition, spent.filter(|it| !is_reserved_name(&it.0)))
                    .raise_in(log)?;
                match step == RepairStep::RemoveOriginals && of.flaw().is_some() {
                    true => delete_partition(log, &of, to.clock.now()),
                    false => Ok(()),
                }
            })?;
            if step == RepairStep::RemoveOriginals && of.flaw().is_none() {
                let originals = moves.iter().flat_map(|(moved, versions)| {
                    versions.live.iter().map(|version| (moved.from.1.clone(), version))
                });
                remove(to, appender, Action::Delete, &originals.collect::<Vec<_>>())?;
            }
            Ok(())
        })
        .await?;
    }
    Ok(moved)
}

fn newest_cursor(log: &Log) -> Result<Option<u64>> {
    log.number("SELECT seq FROM sqlite_sequence WHERE name = 'commits'", [])
}

fn plan(from: &Data, to: &Data, log: &Log) -> Result<Plan> {
    let (of, moves_whole) = (&from.partition, from.partition != to.partition);
    let must_move =
        |(name, of): &(String, Name)| moves_whole || is_reserved_name(name) && !of.live.is_empty();
    let here = log.current(of, Detail::Versions)?;
    let names: Vec<_> = here.names.clone().into_iter().filter(must_move).collect();
    let mut plan = Plan { cursor: newest_cursor(log)?, ..Plan::default() };
    if names.is_empty() && !moves_whole {
        return Ok(plan);
    }
    let (mut records, mut metadata) = everything_in(log, of)?;
    let mut there = log.current(&to.partition, Detail::Records)?;
    for (name, versions) in names {
        let mut live = Vec::new();
        for version in versions.live.iter() {
            let found = metadata
                .remove(&(name.clone(), version))
                .zip(records.remove(&from.model.content_key(&name, version)));
            live.push(found.ok_or_else(|| super::records_gone(of, &name, version))?);
            records.remove(&from.model.metadata_key(&name, version));
        }
        records.remove(&from.model.latest_key(&name));
        let new_name = new_name(&name, &live, (from, &here), (to, &there));
        if !there.names.contains_key(&new_name) {
            plan.copies.extend(live.into_iter().map(|(metadata, content)| {
                let mut fields = metadata.fields();
                fields["name"] = new_name.as_str().into();
                if metadata.is_taken_over(&from.model) {
                    fields["ownerDefinition"]["ownerType"] = MODEL_OWNER.into();
                }
                (describing(fields, &content), content)
            }));
            there.raise(&new_name, versions.high_water);
        }
        plan.moves.push((
            Moved { from: (of.clone(), name), to: (to.partition.clone(), new_name) },
            versions,
        ));
    }
    match records.into_keys().next().filter(|_| moves_whole) {
        Some(key) => Err(Error::refused(printable(&format!(
            "{of} cannot be moved: {key} is no data version"
        )))),
        None => Ok(plan),
    }
}

/// The first of `NAME`, `NAME-1`, `NAME-2`… that is free, or already has these very versions.
fn new_name(
    name: &str,
    live: &[(Metadata, Content)],
    (from, here): (&Data, &State),
    (to, there): (&Data, &State),
) -> String {
    let is_copy = |candidate: &str| {
        live.iter().all(|(metadata, content)| {
            let key = to.model.content_key(candidate, metadata.version);
            there.records.as_ref().and_then(|records| records.get(&key)) == Some(&content.sha256())
        })
    };
    // A name has at most 255 bytes, with its suffix.
    let stem = &name[..name.floor_char_boundary(240)];
    // Within one partition, a name that it has may be the copy that the first step made.
    let is_another = |it: &String| from.partition != to.partition && here.names.contains_key(it);
    let suffixed = (1..).map(|n| format!("{stem}-{n}")).filter(|it| !is_another(it));
    let mut candidates = std::iter::once(name.into()).chain(suffixed);
    candidates
        .find(|it: &String| !is_reserved_name(it) && (!there.names.contains_key(it) || is_copy(it)))
        .expect("the candidates never end")
}

type Everything = (BTreeMap<String, Content>, BTreeMap<(String, Version), Metadata>);

/// A partition's records, and the newest metadata of each version, live or not.
fn everything_in(log: &Log, of: &Partition) -> Result<Everything> {
    let (mut records, mut metadata) = Everything::default();
    let entry = |of: Metadata| [((of.name.clone(), of.version), of)];
    lookup::each_base_record(log, of, |key, content| records.extend([(key, content)]))?;
    lookup::each_base_version(log, of, |found| metadata.extend(entry(found)))?;
    for stored in log.commits(of, 0, NEWEST) {
        for op in stored?.parse()?.ops {
            match op {
                Op::Put { key, content, .. } => records.extend([(key, content)]),
                Op::Tombstone { key, .. } => drop(records.remove(&key)),
                Op::DataVersion { metadata: found, .. } => metadata.extend(entry(found)),
                Op::Lease { .. } => return Err(unreadable(of, "swamp has recorded a lease in it")),
            }
        }
    }
    Ok((records, metadata))
}

fn delete_partition(log: &Log, of: &Partition, now: jiff::Timestamp) -> Result<()> {
    let mut references = Vec::new();
    lookup::each_base_record(log, of, |_, content| references.push(content.chunks()))?;
    for stored in log.commits(of, 0, NEWEST) {
        references.push(stored?.parse()?.chunks());
    }
    references.iter().try_for_each(|chunks| chunk_refs::release(log, of, chunks, now))?;

    // The commit at the compaction point stays known, because a head may name it.
    let sql = "SELECT t.name, sum(c.name = 'txn_id') AND t.name != 'commits'
               FROM sqlite_schema t, pragma_table_info(t.name) c
               WHERE t.type = 'table' GROUP BY 1 HAVING sum(c.name IN ('namespace', 'partition')) = 2";
    let key = (&of.namespace, &of.key);
    for (table, has_txn_id) in log.rows(sql, [], |row| <(String, bool)>::try_from(row))? {
        let spared = if has_txn_id {
            "AND txn_id NOT IN (SELECT txn_id FROM compaction_point_commit)"
        } else {
            ""
        };
        log.execute(
            &format!("DELETE FROM \"{table}\" WHERE namespace = ?1 AND partition = ?2 {spared}"),
            key,
        )?;
    }
    log.execute("DELETE FROM base_files WHERE namespace = ?1 AND owner = ?2", key).map(drop)
}
