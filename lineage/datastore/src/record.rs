//! The keys and records under `_control/`, spelled as swamp spells them.

use base::Txid;
use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Fence;
use crate::holder::Holder;
use crate::mark::Mark;

/// The most that is read of one record. Real ones are under 1 KiB.
pub const RECORD_BYTES_MAX: u64 = 64 * 1024;

/// Old heads are pruned once a fence that this divides has published.
pub(crate) const PRUNE_EVERY: u64 = 16;

pub(crate) const MARKER_KEY: &str = "_control/datastore-format";
pub(crate) const LEASES: &str = "_control/writer/";
/// Among the lineages, so that a listing of those shows it.
pub(crate) const ENCRYPTION_KEY: &str = "_control/lineage/encryption.json";
pub(crate) const LINEAGES: &str = "_control/lineage/";
pub(crate) const REPLICAS: &str = "_litestream/";

/// `None` for a record that is not valid.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    serde_json::from_slice(bytes).ok()
}

pub(crate) fn encode(record: &impl Serialize) -> Bytes {
    serde_json::to_vec(record).expect("records have only string keys").into()
}

/// A time as records hold it: UTC, in milliseconds.
pub fn stamp(time: Timestamp) -> String {
    format!("{time:.3}")
}

/// One of the keys under a lineage's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Started,
    /// The head that the writer at this fence published.
    Head(Fence),
    Confirmed,
    Kept,
}

impl Part {
    pub fn key(self, lineage: Fence) -> String {
        let name = match self {
            Self::Started => "started".into(),
            Self::Head(writer) => format!("head-{}", writer.padded()),
            Self::Confirmed => "confirmed".into(),
            Self::Kept => "kept".into(),
        };
        format!("{LINEAGES}{}/{name}.json", lineage.padded())
    }

    pub fn of_key(key: &str) -> Option<(Fence, Self)> {
        let (lineage, name) = key.strip_prefix(LINEAGES)?.split_once('/')?;
        let part = match name.strip_suffix(".json")? {
            "started" => Self::Started,
            "confirmed" => Self::Confirmed,
            "kept" => Self::Kept,
            name => Self::Head(Fence::from_padded(name.strip_prefix("head-")?)?),
        };
        Some((Fence::from_padded(lineage)?, part))
    }
}

/// The `format` field, which is valid only as 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u8", into = "u8")]
pub struct FormatOne;

impl TryFrom<u8> for FormatOne {
    type Error = &'static str;

    fn try_from(format: u8) -> Result<Self, Self::Error> {
        (format == 1).then_some(Self).ok_or("the format is not 1")
    }
}

impl From<FormatOne> for u8 {
    fn from(_: FormatOne) -> Self {
        1
    }
}

/// `started.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub format: FormatOne,
    pub fence: Fence,
    #[serde(deserialize_with = "text")]
    pub holder: String,
    #[serde(deserialize_with = "text")]
    pub replica_root: String,
    #[serde(deserialize_with = "text")]
    pub started_at: String,
    /// The lineage that was current at the start. It counts only if below `fence`.
    #[serde(default, deserialize_with = "if_valid", skip_serializing_if = "Option::is_none")]
    pub follows: Option<Fence>,
    /// False in a legacy start, whose `follows` cannot be relied on.
    #[serde(default)]
    pub chained: bool,
}

/// `head-<writer>.json`: how far a lineage's replica is published.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Head {
    pub format: FormatOne,
    /// The lineage.
    pub fence: Fence,
    #[serde(with = "txid")]
    pub txid: Txid,
    pub writer_fence: Fence,
    pub mark: Mark,
    #[serde(deserialize_with = "text")]
    pub published_at: String,
}

/// `confirmed.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Confirmation {
    pub format: FormatOne,
    pub fence: Fence,
    #[serde(with = "txid")]
    pub txid: Txid,
    #[serde(deserialize_with = "text")]
    pub confirmed_at: String,
}

/// `fence-<fence>`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseRecord {
    #[serde(flatten)]
    pub holder: Holder,
    pub fence: Fence,
    #[serde(deserialize_with = "text")]
    pub nonce: String,
    pub ttl_ms: u64,
    #[serde(serialize_with = "serialize_time")]
    pub acquired_at: Timestamp,
    /// The fence before this one, if the taker saw it as the highest, and released by its holder.
    /// swamp ignores it.
    #[serde(default, deserialize_with = "if_valid", skip_serializing_if = "Option::is_none")]
    pub after_release: Option<Fence>,
}

/// `heartbeat-<fence>`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Heartbeat {
    pub fence: Fence,
    pub nonce: String,
    #[serde(serialize_with = "serialize_time")]
    pub renewed_at: Timestamp,
    /// Only `replicate -lease` has one. It changes when a replica has.
    #[serde(default, deserialize_with = "if_valid", skip_serializing_if = "Option::is_none")]
    pub progress: Option<u64>,
}

pub fn serialize_time<S: serde::Serializer>(time: &Timestamp, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&stamp(*time))
}

fn text<'de, D: serde::Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let text = Some(String::deserialize(from)?).filter(|text| !text.is_empty());
    text.ok_or_else(|| serde::de::Error::custom("an empty string"))
}

fn if_valid<'de, D: serde::Deserializer<'de>, T: DeserializeOwned>(
    from: D,
) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(Deserialize::deserialize(from)?).ok())
}

/// For `#[serde(with)]`: written as 16 hex digits, read also from fewer or from an integer.
pub mod txid {
    use base::Txid;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};
    use serde_json::Value;

    pub fn serialize<S: Serializer>(txid: &Txid, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(txid)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Txid, D::Error> {
        match Value::deserialize(from)? {
            Value::String(digits) => format!("{digits:0>16}").parse().ok(),
            other => other.as_u64().filter(|&number| number < 1 << 53).and_then(Txid::new),
        }
        .ok_or_else(|| D::Error::custom("not a TXID"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: &str = r#"{"format":1,"fence":7,"holder":"ann@box","replicaRoot":"s3::acme:team/ds","startedAt":"2026-10-28T12:00:00.000Z","follows":3,"chained":true}"#;
    const HEAD: &str = r#"{"format":1,"fence":7,"txid":"000000000000002a","writerFence":9,"mark":{"cursor":120,"commit":{"namespace":"","partition":"p","seq":4,"txnId":"t"}},"publishedAt":"2026-10-28T12:00:00.000Z"}"#;
    const LEASE: &str = r#"{"holder":"ann@box","hostname":"box","pid":4000,"process":{"host":"box"},"fence":9,"nonce":"n","ttlMs":30000,"acquiredAt":"2026-10-28T12:00:00.000Z"}"#;

    #[test]
    fn records_are_written_as_swamp_writes_them() {
        assert_eq!(encode(&decode::<Start>(START.as_bytes()).unwrap()), START);
        assert_eq!(encode(&decode::<Head>(HEAD.as_bytes()).unwrap()), HEAD);
        assert_eq!(encode(&decode::<LeaseRecord>(LEASE.as_bytes()).unwrap()), LEASE);
    }

    #[test]
    fn a_txid_is_hex_in_a_string_and_decimal_in_a_number() {
        let read = |spelling: &str| {
            let head = HEAD.replace(r#""000000000000002a""#, spelling);
            decode::<Head>(head.as_bytes()).map(|head| head.txid.get())
        };
        assert_eq!([read(r#""42""#), read("42"), read(r#""2A""#)], [Some(66), Some(42), Some(42)]);
        for invalid in [r#""""#, r#""+2a""#, r#""10000000000000000""#, "9007199254740992", "-1"] {
            assert_eq!(read(invalid), None, "{invalid}");
        }
    }

    #[test]
    fn another_format_or_an_empty_string_is_invalid() {
        for (valid, invalid) in [(r#""format":1"#, r#""format":2"#), ("ann@box", "")] {
            assert_eq!(decode::<Start>(START.replace(valid, invalid).as_bytes()), None);
        }
    }

    proptest! {
        #[test]
        fn a_key_is_read_only_in_the_spelling_that_is_written(
            tail in r"[0-9+]{11,13}/(started|kept|confirmed|head-[0-9+]{11,13})\.json",
        ) {
            let key = format!("{LINEAGES}{tail}");
            if let Some((lineage, part)) = Part::of_key(&key) {
                prop_assert_eq!(part.key(lineage), key);
            }
        }

        #[test]
        fn a_damaged_record_is_invalid_or_still_round_trips(at in 0..HEAD.len(), byte: u8) {
            let mut bytes = HEAD.as_bytes().to_vec();
            bytes[at] = byte;
            if let Some(head) = decode::<Head>(&bytes) {
                prop_assert_eq!(decode::<Head>(&encode(&head)), Some(head));
            }
        }
    }
}
