//! The records under `_control/`: the format marker, the lease and the lineages.

use std::collections::BTreeMap;

use serde_json::Value;

use super::json::{self, has_shape, integer, one_of, optional, text, time};
use super::{Objects, Verdict, within};

/// Where swamp is configured to find the datastore. An S3 endpoint is no part of its identity.
pub enum Root {
    File(String),
    Gcs { bucket: String, prefix: String },
    S3 { bucket: String, prefix: String },
}

impl Root {
    fn matches(&self, recorded: &str) -> bool {
        match self {
            Self::File(path) => recorded == format!("file:{path}"),
            Self::Gcs { bucket, prefix } => recorded == format!("gcs:{bucket}:{prefix}"),
            Self::S3 { bucket, prefix } => (recorded.strip_prefix("s3:"))
                .and_then(|rest| rest.strip_suffix(&format!(":{bucket}:{prefix}")))
                .is_some_and(|endpoint| !endpoint.starts_with(':')),
        }
    }
}

pub struct Head {
    pub lineage: u64,
    pub txid: u64,
    pub mark: Value,
    /// The highest fence that anybody has taken.
    pub lease_fence: u64,
}

#[derive(Default)]
struct Lineage {
    /// Whether its start is under our root, if it has a start.
    is_ours: Option<bool>,
    is_confirmed: bool,
    is_kept: bool,
    /// By the writer's fence.
    heads: BTreeMap<u64, Value>,
}

/// What a new checkout restores. No turn may be running.
pub fn current_head(root: &Root, objects: &Objects) -> Verdict<Option<Head>> {
    check_marker(root, objects)?;
    let lease_fence = free_lease(objects)?;
    let mut lineages = BTreeMap::<u64, Lineage>::new();
    for (key, name, body) in under(objects, "_control/lineage/") {
        within(key, || {
            let (fence, name) = name.split_once('/').ok_or("it is in no lineage")?;
            let fence = padded(fence)?;
            lineages.entry(fence).or_default().add(root, fence, name, &json::parse(body)?)
        })?;
    }
    let used = lineages.iter().flat_map(|(fence, it)| it.heads.keys().chain([fence])).max();
    ensure!(used <= Some(&lease_fence), "the next lease would repeat a fence below {used:?}");
    let newest = lineages.values().rev().find_map(|it| it.is_ours);
    ensure!(newest != Some(false), "datastore_v3_replica_root_mismatch");

    let current = lineages.iter().rev().find_map(|(&fence, it)| {
        let head = it.heads.values().next_back()?;
        (it.is_ours == Some(true) && it.is_confirmed).then_some((fence, head))
    });
    let Some((lineage, head)) = current else { return Ok(None) };
    for (fence, other) in lineages.iter().filter(|(fence, _)| **fence != lineage) {
        let has_records = other.is_ours.is_some() || other.is_confirmed || !other.heads.is_empty();
        let kept = if other.is_kept { "kept " } else { "" };
        let stops_sweep = has_records && other.is_ours != Some(false);
        ensure!(!stops_sweep, "the {kept}lineage {fence} stops the sweep of chunks");
    }
    Ok(Some(Head { lineage, txid: txid(head)?, mark: head["mark"].clone(), lease_fence }))
}

/// Each key with the prefix, the rest of it, and its content.
fn under<'a>(
    objects: &'a Objects,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str, &'a [u8])> {
    objects.iter().filter_map(move |(key, body)| Some((&**key, key.strip_prefix(prefix)?, &**body)))
}

fn check_marker(root: &Root, objects: &Objects) -> Verdict {
    match objects.get("_control/datastore-format") {
        Some(marker) => ensure!(json::parse(marker)?["format"] == 3, "the format is not 3"),
        None => {
            let needs_one = !objects.is_empty() && !matches!(root, Root::File(_));
            ensure!(!needs_one, "a bucket without a marker is in format 2");
        }
    }
    Ok(())
}

/// Returns the highest fence, which must have been released.
fn free_lease(objects: &Objects) -> Verdict<u64> {
    let mut highest = 0;
    for (key, name, body) in under(objects, "_control/writer/") {
        // Waiting writers leave these on purpose. swamp finds no padded fence in such a name.
        if name.starts_with("queue.") && !name.contains('-') {
            continue;
        }
        within(key, || {
            let (kind, fence) = name.split_once('-').ok_or("swamp ignores this key")?;
            let (fence, record) = (padded(fence)?, json::parse(body)?);
            ensure!(record["fence"] == fence, "it names another fence");
            match kind {
                "fence" => {
                    highest = highest.max(fence);
                    check_holder(&record)
                }
                "heartbeat" => text(&record, "nonce").and(time(&record, "renewedAt")),
                "released" => {
                    time(&record, "releasedAt").and(one_of(&record, "by", "holder force"))
                }
                _ => Err("swamp ignores this key".into()),
            }
        })?;
    }
    let is_released = objects.contains_key(&format!("_control/writer/released-{highest:012}"));
    ensure!(highest == 0 || is_released, "the lease is still held, at fence {highest}");
    Ok(highest)
}

fn check_holder(record: &Value) -> Verdict {
    for field in ["holder", "hostname", "nonce"] {
        text(record, field)?;
    }
    integer(&record["pid"], 1)?;
    integer(&record["ttlMs"], 1)?;
    if let Some(process) = record.get("process") {
        let optional = ["bootId", "startTime"].into_iter().filter(|it| process.get(it).is_some());
        for field in optional.chain(["host"]) {
            ensure!(text(process, field)?.len() <= 1024, "its {field} is too long");
        }
    }
    time(record, "acquiredAt")
}

impl Lineage {
    fn add(&mut self, root: &Root, fence: u64, name: &str, record: &Value) -> Verdict {
        if name == "kept.json" {
            self.is_kept = true;
            return Ok(());
        }
        ensure!(record["format"] == 1 && record["fence"] == fence, "its format or fence is wrong");
        let writer = name.strip_prefix("head-").and_then(|it| it.strip_suffix(".json"));
        match (name, writer) {
            ("started.json", _) => {
                self.is_ours = Some(root.matches(text(record, "replicaRoot")?));
                ensure!(optional(record, "follows")? < Some(fence), "it follows a later lineage");
                ensure!(record["chained"] == true, "it is a legacy start");
                text(record, "holder").and(time(record, "startedAt"))
            }
            ("confirmed.json", _) => {
                self.is_confirmed = true;
                txid(record).and(time(record, "confirmedAt"))
            }
            (_, Some(writer)) => {
                let writer = padded(writer)?;
                ensure!(record["writerFence"] == writer && writer >= fence, "its writer is wrong");
                self.heads.insert(writer, record.clone());
                txid(record).and(check_mark(&record["mark"])).and(time(record, "publishedAt"))
            }
            _ => Err("swamp ignores this key".into()),
        }
    }
}

fn check_mark(mark: &Value) -> Verdict {
    let cursor = integer(&mark["cursor"], 0)?;
    let Some(commit) = mark.get("commit") else { return Ok(()) };
    ensure!(cursor > 0 && commit["namespace"].is_string(), "the mark {mark} is invalid");
    text(commit, "partition").and(text(commit, "txnId")).and(integer(&commit["seq"], 1)).map(drop)
}

fn txid(record: &Value) -> Verdict<u64> {
    let digits = text(record, "txid")?;
    ensure!(json::is_hex(digits, 16), "the TXID {digits} is not 16 hex digits");
    Ok(u64::from_str_radix(digits, 16)?)
}

fn padded(fence: &str) -> Verdict<u64> {
    ensure!(has_shape(fence, "999999999999") && fence != "000000000000", "{fence} is no fence");
    Ok(fence.parse()?)
}
