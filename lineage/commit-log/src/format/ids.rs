//! How partitions, models and versions are spelled.

use std::fmt::{self, Display};
use std::str::FromStr;

use base::printable;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::content::Sha256;
use super::names::{is_segment, namespace_flaw, normalize_type, usable_namespace};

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

    pub fn model(&self) -> Option<Model> {
        let (encoded, id) = self.key.strip_prefix("model--")?.rsplit_once("--")?;
        let model =
            Model { r#type: percent_decode_str(encoded).decode_utf8().ok()?.into(), id: id.into() };
        (model.partition_key() == self.key && Uuid::try_parse(id).is_ok()).then_some(model)
    }

    /// Why swamp cannot read this model's partition, if so. Version 0.1.0 wrote such partitions.
    pub fn flaw(&self) -> Option<String> {
        let model = self.model()?;
        if model.normalized().as_ref() != Some(&model) {
            return Some(format!("swamp refuses the model type \"{}\"", printable(&model.r#type)));
        }
        Some(format!("swamp refuses the namespace: {}", namespace_flaw(&self.namespace)?))
    }

    /// The partition itself if it has no flaw, or else the one that a repair moves it to.
    pub fn usable(&self) -> Self {
        let Some(model) = self.model() else { return self.clone() };
        let model = model.normalized().unwrap_or(Model { r#type: "repaired".into(), ..model });
        Self { namespace: usable_namespace(&self.namespace), key: model.partition_key() }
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

    /// The model as swamp spells it. `None` if swamp has no spelling for its type.
    pub fn normalized(&self) -> Option<Self> {
        let model = Self { r#type: normalize_type(&self.r#type), id: self.id.clone() };
        model.is_storable().then_some(model)
    }

    fn is_storable(&self) -> bool {
        self.r#type.split('/').all(is_segment)
            && self.partition_key().len() <= PARTITION_KEY_CHARS_MAX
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

    /// The `id` of every version that we write under this name.
    pub fn data_id(&self, name: &str) -> String {
        let seed = Sha256::of(self.latest_key(name).as_bytes()).0;
        uuid::Builder::from_random_bytes(std::array::from_fn(|at| seed[at])).into_uuid().to_string()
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
        let model = Self { r#type: r#type.into(), id: id.to_string() };
        let is_valid = model.normalized().is_some() || model.is_storable();
        is_valid.then_some(model).ok_or("a model's TYPE is empty, is too long or has a \\")
    }
}

impl Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.r#type, self.id)
    }
}
