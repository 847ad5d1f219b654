//! Restating the records that are no data versions: swamp's runs, outputs and definitions.
//!
//! swamp refuses an op whose intent it does not know. So each intent is made from one that swamp
//! itself has used on that key.

use std::collections::BTreeMap;

use serde_json::Value;

use super::holdings::{Holdings, Record};
use crate::format::{Intent, Op, Partition};

/// The subjects of intents, each with its verbs for a new record, a changed one and a removed one.
const VERBS: [(&str, [&str; 3]); 9] = [
    ("auto-definition", ["save", "save", "delete"]),
    ("definition", ["create", "edit", "delete"]),
    ("evaluated-definition", ["save", "save", "delete"]),
    ("evaluated-workflow", ["save", "save", "delete"]),
    ("lockfile", ["write", "write", "write"]),
    ("output", ["save", "save", "delete"]),
    ("run", ["create", "update", "delete"]),
    ("run-snapshot", ["save", "save", "delete"]),
    ("run-start", ["save", "save", "delete"]),
];
/// Rolling these back would give back access that somebody has revoked.
const ACCESS: [&str; 5] = ["grant", "group", "token", "worker", "worker-token"];

fn subject(intent: &Value) -> Option<&str> {
    Some(intent["kind"].as_str()?.split_once('.')?.0)
}

pub fn grants_access(all: &Holdings) -> bool {
    all.intents.values().filter_map(subject).any(|subject| ACCESS.contains(&subject))
}

type Records = BTreeMap<String, Record>;

pub fn differing<'a>(old: &'a Records, now: &'a Records) -> impl Iterator<Item = &'a String> {
    let look = |all: &'a Records, key| all.get(key).map(|it| (it.content.sha256(), &it.access));
    let keys = old.keys().chain(now.keys().filter(|key| !old.contains_key(*key)));
    keys.filter(move |key| look(old, *key) != look(now, *key))
}

/// The ops, and the keys for which none can be made.
pub fn changes(old: &Holdings, now: &Holdings, of: &Partition) -> (Vec<Op>, Vec<String>) {
    let data = of.model().map(|model| format!("data/{model}/"));
    let is_data = |key: &str| data.as_ref().is_some_and(|folder| key.starts_with(folder));
    let (mut ops, mut left) = (Vec::new(), Vec::new());
    for key in differing(&old.records, &now.records).filter(|key| !is_data(key)).cloned() {
        let record = old.records.get(&key).cloned();
        let verb = if record.is_none() { 2 } else { usize::from(now.records.contains_key(&key)) };
        let known = now.intents.get(&key).or(old.intents.get(&key));
        match (known.and_then(|known| with_verb(known, verb)), record) {
            (Some(intent), Some(Record { content, access })) => {
                ops.push(Op::Put { intent, key, content, expect: None, access });
            }
            (Some(intent), None) => ops.push(Op::Tombstone { intent, key, expect: None }),
            (None, _) => left.push(key),
        }
    }
    (ops, left)
}

fn with_verb(known: &Value, verb: usize) -> Option<Intent> {
    let (subject, verbs) = VERBS.iter().find(|(name, _)| subject(known) == Some(name))?;
    let mut intent = known.as_object()?.clone();
    // Only a rename has these.
    intent.retain(|field, _| field != "from" && field != "to");
    intent.insert("kind".into(), format!("{subject}.{}", verbs[verb]).into());
    serde_json::value::to_raw_value(&intent).ok().map(Intent::Other)
}
