//! The bytes of a record: in the commit itself, or in chunks that it names by digest.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize, Serializer};
use sha2::Digest;

pub const INLINE_BYTES_MAX: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Sha256(pub [u8; 32]);

impl Sha256 {
    pub fn of(bytes: &[u8]) -> Self {
        Self(sha2::Sha256::digest(bytes).into())
    }
}

impl FromStr for Sha256 {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 32];
        let valid = hex::decode_to_slice(text, &mut bytes).is_ok()
            && !text.bytes().any(|digit| digit.is_ascii_uppercase());
        valid.then_some(Self(bytes)).ok_or("a digest is 64 lowercase hex digits")
    }
}

impl TryFrom<String> for Sha256 {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = [0; 64];
        hex::encode_to_slice(self.0, &mut digits).expect("two digits for a byte");
        f.write_str(str::from_utf8(&digits).expect("ASCII"))
    }
}

impl Serialize for Sha256 {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub sha256: Sha256,
    pub size: u64,
}

impl Part {
    /// Of the chunk that these slices make up.
    pub fn of(slices: &[bytes::Bytes]) -> Self {
        let digest = slices.iter().fold(sha2::Sha256::new(), Digest::chain_update).finalize();
        Self { sha256: Sha256(digest.into()), size: slices.iter().map(|it| it.len() as u64).sum() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Blob {
    pub sha256: Sha256,
    pub size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<Vec<Part>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub legacy_key: Option<String>,
}

impl Blob {
    /// The stored objects that make up the content, in order.
    pub fn pieces(&self) -> Vec<Part> {
        self.parts.clone().unwrap_or_else(|| vec![Part { sha256: self.sha256, size: self.size }])
    }

    fn adds_up(&self) -> bool {
        self.parts.as_ref().is_none_or(|parts| {
            let total = parts.iter().try_fold(0_u64, |sum, part| sum.checked_add(part.size));
            parts.len() >= 2 && total == Some(self.size)
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    Inline(#[serde(serialize_with = "base64")] Vec<u8>),
    Blob(Blob),
}

fn base64<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&BASE64_STANDARD.encode(bytes))
}

impl Content {
    /// From the two fields of a put, or the two columns of a base record.
    pub fn from_fields(inline: Option<&str>, blob: Option<Blob>) -> Result<Self, &'static str> {
        match (inline, blob) {
            (Some(text), None) => match BASE64_STANDARD.decode(text) {
                Ok(bytes) if bytes.len() <= INLINE_BYTES_MAX => Ok(Self::Inline(bytes)),
                _ => Err("inline content is canonical base64 of at most 8192 bytes"),
            },
            (None, Some(blob)) if blob.adds_up() => Ok(Self::Blob(blob)),
            (None, Some(_)) => Err("a blob's parts are two or more, and sum to its size"),
            _ => Err("a record has exactly one of inline and blob"),
        }
    }

    /// The `inline` and `blob` columns of a base record.
    pub fn to_columns(&self) -> (Option<String>, Option<String>) {
        match self {
            Self::Inline(bytes) => (Some(BASE64_STANDARD.encode(bytes)), None),
            Self::Blob(blob) => (None, Some(serde_json::to_string(blob).expect("plain JSON"))),
        }
    }

    pub fn sha256(&self) -> Sha256 {
        match self {
            Self::Inline(bytes) => Sha256::of(bytes),
            Self::Blob(blob) => blob.sha256,
        }
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Blob(blob) => blob.size,
        }
    }

    pub fn chunks(&self) -> BTreeSet<Sha256> {
        match self {
            Self::Inline(_) => BTreeSet::new(),
            Self::Blob(blob) => blob.pieces().iter().map(|part| part.sha256).collect(),
        }
    }
}
