//! A partition's state as one JSON value: the only place where a `highWater` outlives its commits.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::format::{Sha256, Version};
use crate::rules::{Name, Records, State, VersionSet};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Fields<R> {
    v: u8,
    partition: String,
    seq: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    highest_fence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease_fence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease_holder: Option<Value>,
    records: R,
    names: Vec<NameFields>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NameFields {
    name: String,
    live: Vec<Version>,
    high_water: Version,
    #[serde(default, skip_serializing_if = "VersionSet::is_empty")]
    removed: VersionSet,
}

/// The state without its records, and their JSON, which is most of the text and seldom needed.
pub fn parse(json: &str) -> Result<(State, &RawValue), String> {
    let fields: Fields<&RawValue> = serde_json::from_str(json).map_err(|e| e.to_string())?;
    let Fields { v, partition, seq, highest_fence, lease_fence, lease_holder, records, .. } =
        fields;
    if v != 1 {
        return Err(format!("it has v {v}, not 1"));
    }
    if lease_holder.is_some() && lease_fence.or(highest_fence).is_none() {
        return Err("it has a lease holder and no fence".into());
    }
    let mut names = BTreeMap::new();
    for NameFields { name, live: listed, high_water, removed } in fields.names {
        let live: VersionSet = listed.iter().copied().collect();
        let problem = if names.contains_key(&name) || live.len() != listed.len() as u64 {
            "is listed twice, or has a live version that is"
        } else if live.last().max(removed.last()) > Some(high_water) {
            "has a version above its highWater"
        } else if listed.iter().any(|&version| removed.contains(version)) {
            "has a version that is both live and removed"
        } else {
            names.insert(name, Name { live, removed, high_water });
            continue;
        };
        return Err(format!("\"{name}\" {problem}"));
    }
    let state =
        State { partition, seq, highest_fence, lease_fence, lease_holder, names, records: None };
    Ok((state, records))
}

pub fn parse_records(json: &RawValue) -> Result<Records, String> {
    let pairs: Vec<(String, Sha256)> =
        serde_json::from_str(json.get()).map_err(|e| e.to_string())?;
    let listed = pairs.len();
    let records = Records::from_iter(pairs);
    (records.len() == listed).then_some(records).ok_or_else(|| "a record is listed twice".into())
}

/// The snapshot of a state whose records are known.
pub fn encode(state: &State) -> String {
    let records = state.records.as_ref().expect("a snapshot is made from a whole state");
    let mut records: Vec<_> = records.iter().collect();
    records.sort_by(|a, b| javascript_order(a.0, b.0));
    encode_with(state, records)
}

/// The snapshot of a state, with records that are already in order.
pub fn encode_with(state: &State, records: impl Serialize) -> String {
    let entry = |(name, of): (&String, &Name)| NameFields {
        name: name.clone(),
        live: of.live.iter().collect(),
        high_water: of.high_water,
        removed: of.removed.clone(),
    };
    let mut names: Vec<_> = state.names.iter().map(entry).collect();
    names.sort_by(|a, b| javascript_order(&a.name, &b.name));
    let fields = Fields {
        v: 1,
        partition: state.partition.clone(),
        seq: state.seq,
        highest_fence: state.highest_fence,
        lease_fence: state.lease_fence,
        lease_holder: state.lease_holder.clone(),
        records,
        names,
    };
    serde_json::to_string(&fields).expect("plain JSON")
}

/// By UTF-16 code units, which differs from byte order only beyond ASCII.
fn javascript_order(a: &str, b: &str) -> Ordering {
    if a.is_ascii() || b.is_ascii() { a.cmp(b) } else { a.encode_utf16().cmp(b.encode_utf16()) }
}
