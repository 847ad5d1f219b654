//! The metadata of one version. Its JSON is kept as written, with the fields that we do not know.

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Model, Version};

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub struct Metadata {
    pub name: String,
    pub version: Version,
    pub created_at: Option<Timestamp>,
    /// The version holds no data: it says that the name was deleted or renamed.
    pub is_marker: bool,
    pub renamed_to: Option<String>,
    json: Box<RawValue>,
}

impl Metadata {
    pub fn json(&self) -> &str {
        self.json.get()
    }

    /// Whether version 0.1.0 wrote this. It took over every name as `manual`, whoever owned it.
    pub fn is_taken_over(&self, model: &Model) -> bool {
        self.json().contains("\"manual\"") && {
            let fields = self.fields();
            fields["ownerDefinition"]["ownerType"] == "manual"
                && fields["id"] == model.data_id(&self.name)
        }
    }

    /// The JSON object, parsed.
    pub fn fields(&self) -> serde_json::Value {
        let fields = serde_json::from_str(self.json()).ok().filter(serde_json::Value::is_object);
        fields.unwrap_or_else(|| serde_json::json!({ "name": self.name, "version": self.version }))
    }
}

impl TryFrom<Box<RawValue>> for Metadata {
    type Error = serde_json::Error;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            name: String,
            version: Version,
            created_at: Option<String>,
            lifecycle: Option<String>,
            renamed_to: Option<String>,
        }
        let Fields { name, version, created_at, lifecycle, renamed_to } =
            serde_json::from_str(json.get())?;
        let created_at = created_at.and_then(|text| text.parse().ok());
        let is_marker = lifecycle.as_deref() == Some("deleted");
        Ok(Self { name, version, created_at, is_marker, renamed_to, json })
    }
}

impl Serialize for Metadata {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(to)
    }
}
