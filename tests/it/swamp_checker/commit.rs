//! The JSON of one commit.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Verdict;
use super::chunks::Content;
use super::json::{self, digest, fields, integer, list, one_of, optional, text, time};
use super::names::{self, Model};

pub struct Commit {
    pub body: Value,
    pub seq: u64,
    pub fence: Option<u64>,
    pub ops: Vec<Op>,
}

pub enum Op {
    /// A put, or without content a tombstone.
    Record {
        key: String,
        content: Option<Content>,
        intent: Value,
        expect: Value,
    },
    DataVersion(Value),
    Lease {
        fence: u64,
    },
}

impl Commit {
    pub fn parse(body: &str, model: Option<&Model>, schema: u32) -> Verdict<Self> {
        let body = json::parse(body.as_bytes())?;
        let names = "v seq partition namespace txnId writer executedAt? clockOffsetMs? principal? \
            fence? at ops";
        fields(&body, names)?;
        ensure!(body["v"] == 3, "v is {}", body["v"]);
        ensure!(text(&body, "txnId")?.len() <= 1024, "the txnId is too long");
        fields(&body["writer"], "host pid instance")?;
        text(&body["writer"], "host")?;
        integer(&body["writer"]["pid"], 1)?;
        text(&body["writer"], "instance")?;
        time(&body, "at")?;

        let ops = list(&body, "ops")?.iter().map(|op| parse_op(op, model, schema));
        let ops = ops.collect::<Verdict<Vec<_>>>()?;
        let others = ops.iter().filter(|op| !matches!(op, Op::Lease { .. })).count();
        ensure!((1..=10_001).contains(&ops.len()) && others <= 10_000, "it has {} ops", ops.len());
        Ok(Self { seq: integer(&body["seq"], 1)?, fence: optional(&body, "fence")?, ops, body })
    }

    pub fn contents(&self) -> impl Iterator<Item = &Content> {
        self.ops.iter().filter_map(|op| match op {
            Op::Record { content, .. } => content.as_ref(),
            _ => None,
        })
    }

    pub fn chunks(&self) -> BTreeSet<String> {
        self.contents().flat_map(Content::chunks).collect()
    }
}

fn parse_op(op: &Value, model: Option<&Model>, schema: u32) -> Verdict<Op> {
    let content = match text(op, "kind")? {
        "lease" => {
            fields(op, "kind holder fence")?;
            text(op, "holder")?;
            return Ok(Op::Lease { fence: integer(&op["fence"], 1)? });
        }
        "data-version" => {
            fields(op, "kind key metadata")?;
            let (name, version) = metadata(&op["metadata"])?;
            let model = model.ok_or("only a model's partition has versions")?;
            let key = model.record_key(name, &format!("{version}/metadata.yaml"));
            ensure!(op["key"] == key, "the data-version of {key} has the key {}", op["key"]);
            return Ok(Op::DataVersion(op["metadata"].clone()));
        }
        "put" => {
            fields(op, "kind intent key blob? inline? expect? access?")?;
            if op.get("access").is_some() {
                ensure!(schema >= 7, "schema {schema} has no access");
                one_of(op, "access", "executable private private-executable")?;
            }
            Some(Content::parse(op["inline"].as_str(), op.get("blob"))?)
        }
        "tombstone" => fields(op, "kind intent key expect?").map(|()| None)?,
        other => return Err(format!("{other} is no kind of op").into()),
    };

    let expect = &op["expect"];
    if expect.is_object() {
        ensure!(content.is_some() || schema >= 11, "schema {schema} has no digest in a tombstone");
        fields(expect, "sha256")?;
        digest(expect, "sha256")?;
    } else if !expect.is_null() {
        one_of(op, "expect", if content.is_some() { "absent" } else { "present" })?;
    }
    let key = text(op, "key")?;
    names::record_key(key)?;
    check_intent(&op["intent"], key, model)?;
    Ok(Op::Record {
        key: key.into(),
        content,
        intent: op["intent"].clone(),
        expect: expect.clone(),
    })
}

/// Only data intents affect versions, and newer builds of swamp may add to the others.
fn check_intent(intent: &Value, key: &str, model: Option<&Model>) -> Verdict {
    let Some(verb) = text(intent, "kind")?.strip_prefix("data.") else { return Ok(()) };
    match verb {
        "save" | "append" => fields(intent, "kind model name version")?,
        "delete" | "gc" => fields(intent, "kind model name version?")?,
        "rename" => fields(intent, "kind model name to")?,
        _ => return Err(format!("data.{verb} is no intent").into()),
    }
    let (named, name) = (&intent["model"], text(intent, "name")?);
    fields(named, "type id")?;
    let model = model.filter(|it| named["type"] == it.r#type && named["id"] == it.id);
    let model = model.ok_or_else(|| format!("an intent names {named}, another partition"))?;
    names::data_name(name)?;

    let is_of = |name: &str, file: &str| key == model.record_key(name, file);
    let fits = match optional(intent, "version")? {
        Some(version) => {
            let files = ["raw", "metadata.yaml"].map(|file| format!("{version}/{file}"));
            is_of(name, "latest") || files.iter().any(|file| is_of(name, file))
        }
        None => verb == "rename" || is_of(name, "latest"),
    };
    ensure!(fits, "{key} is not where swamp keeps the records of {intent}");
    Ok(())
}

/// Returns the name and the version.
pub fn metadata(metadata: &Value) -> Verdict<(&str, u64)> {
    let names = "name id version contentType lifetime garbageCollection streaming tags \
        ownerDefinition createdAt size? checksum? lifecycle? renamedTo?";
    fields(metadata, names)?;
    names::data_name(text(metadata, "name")?)?;
    ensure!(json::is_uuid(text(metadata, "id")?), "the id {} is no UUID", metadata["id"]);
    text(metadata, "contentType")?;
    if !is_duration(&metadata["lifetime"]) {
        one_of(metadata, "lifetime", "infinite ephemeral job workflow")?;
    }
    if !is_duration(&metadata["garbageCollection"]) {
        integer(&metadata["garbageCollection"], 1)?;
    }
    ensure!(metadata["streaming"].is_boolean(), "streaming is {}", metadata["streaming"]);

    text(&metadata["tags"], "type")?;
    let tags = metadata["tags"].as_object().expect("it has a field");
    let are_sorted = tags.keys().is_sorted() && tags.values().all(Value::is_string);
    ensure!(are_sorted, "the tags are not strings, sorted by key");
    one_of(&metadata["ownerDefinition"], "ownerType", "model-method workflow-step manual")?;
    text(&metadata["ownerDefinition"], "ownerRef")?;
    time(metadata, "createdAt")?;
    if metadata.get("lifecycle").is_some() {
        one_of(metadata, "lifecycle", "active deleted")?;
    }
    Ok((text(metadata, "name")?, integer(&metadata["version"], 1)?))
}

/// Such as `10d`.
fn is_duration(value: &Value) -> bool {
    let text = value.as_str().unwrap_or_default();
    let count = text.trim_end_matches(|it: char| it.is_ascii_lowercase());
    count != text && count.parse::<u64>().is_ok()
}
