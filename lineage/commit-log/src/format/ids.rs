//! How partitions, models, data names and versions are spelled.

use std::fmt::{self, Display};
use std::str::FromStr;

use base::{Error, Result, printable};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

const PARTITION_KEY_CHARS_MAX: usize = 1024;

const ESCAPED_IN_PARTITION_KEYS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'!')
    .remove(b'~')
    .remove(b'*')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')')
    .remove(b'@');

/// The number of one content of a data name, from 1 to the greatest that JavaScript counts exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Version(u64);

impl Version {
    pub const FIRST: Self = Self(1);

    pub fn get(self) -> u64 {
        self.0
    }

    pub fn next(self) -> Option<Self> {
        Self::try_from(self.0 + 1).ok()
    }

    pub fn previous(self) -> Option<Self> {
        Self::try_from(self.0 - 1).ok()
    }
}

const NOT_A_VERSION: &str = "a version is a whole number from 1 to 9007199254740991";

impl TryFrom<u64> for Version {
    type Error = &'static str;

    fn try_from(number: u64) -> Result<Self, Self::Error> {
        (1..1 << 53).contains(&number).then_some(Self(number)).ok_or(NOT_A_VERSION)
    }
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<u64>().map_err(|_| NOT_A_VERSION)?.try_into()
    }
}

impl Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One sequence of commits, with a state of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Partition {
    pub namespace: String,
    #[serde(rename = "partition")]
    pub key: String,
}

impl Partition {
    /// Only a model has data versions.
    pub fn is_model(&self) -> bool {
        self.key.starts_with("model--")
    }
}

impl Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.key))?;
        match self.namespace.as_str() {
            "" => Ok(()),
            namespace => write!(f, " in namespace {}", printable(namespace)),
        }
    }
}

/// What owns a set of data names. Written `TYPE/ID`, where the type may itself hold slashes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    r#type: String,
    id: String,
}

impl Model {
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn partition_key(&self) -> String {
        let encoded = utf8_percent_encode(&self.r#type, ESCAPED_IN_PARTITION_KEYS);
        format!("model--{encoded}--{}", self.id)
    }

    pub fn content_key(&self, name: &str, version: Version) -> String {
        format!("data/{self}/{name}/{version}/raw")
    }

    pub fn metadata_key(&self, name: &str, version: Version) -> String {
        format!("data/{self}/{name}/{version}/metadata.yaml")
    }

    pub fn latest_key(&self, name: &str) -> String {
        format!("data/{self}/{name}/latest")
    }
}

impl Default for Model {
    fn default() -> Self {
        Self {
            r#type: "swamp-sidecar/data".into(),
            id: "00000000-0000-4000-8000-000000000000".into(),
        }
    }
}

impl FromStr for Model {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (r#type, id) = text.rsplit_once('/').ok_or("a model is written TYPE/ID")?;
        let id = Uuid::try_parse(id).map_err(|_| "a model's ID, after the last /, is a UUID")?;
        if !r#type.split('/').all(is_segment) {
            return Err("a model's TYPE is a relative path with no empty, . or .. part");
        }
        let model = Self { r#type: r#type.into(), id: id.to_string() };
        let fits = model.partition_key().len() <= PARTITION_KEY_CHARS_MAX;
        fits.then_some(model).ok_or("the model's TYPE is too long")
    }
}

impl Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.r#type, self.id)
    }
}

/// Whether text can stand as one part of a record key or an object key.
pub fn is_segment(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '\\', '\0'])
}

/// Checks a name for a new version. swamp makes a directory of it in every checkout.
pub fn check_name(name: &str) -> Result<()> {
    if is_segment(name) && !name.contains("..") && name.len() <= 255 && printable(name) == name {
        return Ok(());
    }
    Err(Error::usage(format!("\"{}\" is not a data name; nothing was written", printable(name)))
        .with_hint("use 1 to 255 bytes with no /, \\, .. or control character, and not . alone"))
}
