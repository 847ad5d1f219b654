//! A commit, field for field. swamp takes an unknown field for corruption, and so does this parser.

use std::borrow::Cow;
use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Blob, Content, Metadata, Model, Partition, Sha256, Version, is_segment};
use datastore::record::serialize_time;

const OPS_MAX: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Commit {
    v: u8,
    pub seq: u64,
    pub partition: String,
    pub namespace: String,
    pub txn_id: String,
    writer: Writer,
    #[serde(skip_serializing_if = "Option::is_none")]
    executed_at: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    clock_offset_ms: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    principal: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fence: Option<u64>,
    #[serde(serialize_with = "serialize_time")]
    pub at: Timestamp,
    pub ops: Vec<Op>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Writer {
    pub host: String,
    pub pid: u32,
    pub instance: String,
}

impl Commit {
    /// A commit with no fence and no ops yet.
    pub fn new(of: &Partition, seq: u64, txn_id: String, writer: Writer, at: Timestamp) -> Self {
        Self {
            v: 3,
            seq,
            partition: of.key.clone(),
            namespace: of.namespace.clone(),
            txn_id,
            writer,
            executed_at: None,
            clock_offset_ms: None,
            principal: None,
            fence: None,
            at,
            ops: Vec::new(),
        }
    }

    pub fn parse(json: &str) -> Result<Self, String> {
        let commit: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        commit.validate()?;
        Ok(commit)
    }

    /// Checks the limits that the types do not express, before a write and after a read.
    pub fn validate(&self) -> Result<(), &'static str> {
        let require = |holds: bool, rule| holds.then_some(()).ok_or(rule);
        require(self.v == 3, "a commit has v 3")?;
        require((1..1 << 53).contains(&self.seq), "a seq starts at 1")?;
        require(self.fence.is_none_or(|fence| fence < 1 << 53), "the fence is too large")?;
        require(
            (1..=1024).contains(&self.txn_id.chars().count()),
            "a txnId has 1 to 1024 characters",
        )?;
        // `swamp serve` may add a lease op to a commit that is already full.
        let leases = self.ops.iter().filter(|op| matches!(op, Op::Lease { .. })).count();
        require(
            (1..=OPS_MAX + leases.min(1)).contains(&self.ops.len()),
            "a commit has 1 to 10000 ops, and one lease op more",
        )?;
        let mut own_model = None;
        for op in &self.ops {
            let is_key = |key: &str| {
                key.split('/').all(is_segment) && (key.len() <= 4096 || key.chars().count() <= 4096)
            };
            require(op.key().is_none_or(is_key), "a record key is a plain relative path")?;
            // Encoding the partition key for each op would be much of the cost of parsing.
            if let Some(DataIntent { model, .. }) = op.data_intent()
                && own_model.replace(model) != Some(model)
            {
                require(
                    model.partition_key() == self.partition,
                    "an intent names its own partition",
                )?;
            }
            require(
                !matches!(op, Op::DataVersion { .. }) || self.partition.starts_with("model--"),
                "only a model has data versions",
            )?;
        }
        Ok(())
    }

    pub fn of(&self) -> Partition {
        Partition { namespace: self.namespace.clone(), key: self.partition.clone() }
    }

    /// The chunks that this commit keeps alive, each once.
    pub fn chunks(&self) -> BTreeSet<Sha256> {
        let chunks_of = |op: &Op| match op {
            Op::Put { content, .. } => content.chunks(),
            _ => BTreeSet::new(),
        };
        self.ops.iter().flat_map(chunks_of).collect()
    }

    pub fn versions(&self) -> impl Iterator<Item = &Metadata> {
        self.ops.iter().filter_map(|op| match op {
            Op::DataVersion { metadata, .. } => Some(metadata),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", try_from = "OpFields<'de>")]
pub enum Op {
    Put {
        intent: Intent,
        key: String,
        #[serde(flatten)]
        content: Content,
        #[serde(skip_serializing_if = "Option::is_none")]
        expect: Option<Expect>,
        #[serde(skip_serializing_if = "Option::is_none")]
        access: Option<String>,
    },
    Tombstone {
        intent: Intent,
        key: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        expect: Option<Expect>,
    },
    DataVersion {
        key: String,
        metadata: Metadata,
    },
    Lease {
        holder: Value,
        fence: u64,
    },
}

impl Op {
    pub fn key(&self) -> Option<&str> {
        match self {
            Self::Put { key, .. } | Self::Tombstone { key, .. } | Self::DataVersion { key, .. } => {
                Some(key)
            }
            Self::Lease { .. } => None,
        }
    }

    pub fn expect(&self) -> Option<Expect> {
        match self {
            Self::Put { expect, .. } | Self::Tombstone { expect, .. } => *expect,
            _ => None,
        }
    }

    pub fn data_intent(&self) -> Option<&DataIntent> {
        match self {
            Self::Put { intent: Intent::Data(intent), .. }
            | Self::Tombstone { intent: Intent::Data(intent), .. } => Some(intent),
            _ => None,
        }
    }

    /// The version that this op deletes, if it is live.
    pub fn deletes(&self) -> Option<(&str, Version)> {
        let intent = self.data_intent().filter(|_| matches!(self, Self::Tombstone { .. }))?;
        let version = intent.version.filter(|_| matches!(intent.kind, Action::Delete | Action::Gc));
        Some((&intent.name, version?))
    }
}

/// Every field of every kind of op. A tagged enum would buffer its input, which loses raw JSON.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OpFields<'json> {
    #[serde(borrow)]
    kind: Cow<'json, str>,
    intent: Option<Intent>,
    key: Option<String>,
    #[serde(borrow)]
    inline: Option<Text<'json>>,
    blob: Option<Blob>,
    expect: Option<Expect>,
    access: Option<String>,
    metadata: Option<Metadata>,
    holder: Option<Value>,
    fence: Option<u64>,
}

/// serde borrows for a `Cow` only where it is a field by itself.
#[derive(Deserialize)]
struct Text<'json>(#[serde(borrow)] Cow<'json, str>);

impl TryFrom<OpFields<'_>> for Op {
    type Error = String;

    fn try_from(mut op: OpFields) -> Result<Self, String> {
        fn take<T>(field: &mut Option<T>) -> Result<T, &'static str> {
            field.take().ok_or("an op lacks a field that its kind needs")
        }
        let parsed = match &*op.kind {
            "put" => Self::Put {
                intent: take(&mut op.intent)?,
                key: take(&mut op.key)?,
                content: Content::from_fields(
                    op.inline.take().as_ref().map(|it| &*it.0),
                    op.blob.take(),
                )?,
                expect: op.expect.take_if(|expect| *expect != Expect::Present),
                access: op.access.take(),
            },
            "tombstone" => Self::Tombstone {
                intent: take(&mut op.intent)?,
                key: take(&mut op.key)?,
                expect: op.expect.take_if(|expect| *expect != Expect::Absent),
            },
            "data-version" => {
                Self::DataVersion { key: take(&mut op.key)?, metadata: take(&mut op.metadata)? }
            }
            "lease" => Self::Lease { holder: take(&mut op.holder)?, fence: take(&mut op.fence)? },
            other => return Err(format!("unknown op kind `{other}`")),
        };
        match op {
            OpFields {
                kind: _,
                intent: None,
                key: None,
                inline: None,
                blob: None,
                expect: None,
                access: None,
                metadata: None,
                holder: None,
                fence: None,
            } => Ok(parsed),
            _ => Err(format!("a {} op has a field of another kind of op", op.kind)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Expect {
    Absent,
    Present,
    Sha256(Sha256),
}

/// Why a record changes. Only data intents affect versions, so the others are kept unparsed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, try_from = "&'de RawValue")]
pub enum Intent {
    Data(DataIntent),
    Other(Box<RawValue>),
}

impl TryFrom<&RawValue> for Intent {
    type Error = serde_json::Error;

    fn try_from(json: &RawValue) -> Result<Self, Self::Error> {
        #[derive(Deserialize)]
        struct Tag {
            kind: String,
        }
        match serde_json::from_str(json.get()) {
            Ok(intent) => Ok(Self::Data(intent)),
            Err(error) if serde_json::from_str::<Tag>(json.get())?.kind.starts_with("data.") => {
                Err(error)
            }
            Err(_) => Ok(Self::Other(json.to_owned())),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataIntent {
    pub kind: Action,
    pub model: Model,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Version>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    #[serde(rename = "data.save")]
    Save,
    #[serde(rename = "data.append")]
    Append,
    #[serde(rename = "data.delete")]
    Delete,
    #[serde(rename = "data.gc")]
    Gc,
    #[serde(rename = "data.rename")]
    Rename,
}
