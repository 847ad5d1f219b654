//! The `swamp serve` that owns a sidecar. A serve replaces any sidecar whose presence does not name it.
//!
//! It is not known how swamp spells the owner in a supervisor's arguments. So the owner is put
//! together from whatever unknown arguments look like it, and the kernel fills in the rest. A wrong
//! guess costs nothing: a serve replaces a sidecar with no owner too, and other callers ignore it.

use datastore::holder::Process;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::identity::ProcessTable;
use crate::identity::rules::{Liveness, liveness};

/// `owner` in `presence.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serve {
    pub pid: u32,
    #[serde(
        default,
        deserialize_with = "Process::if_valid",
        skip_serializing_if = "Option::is_none"
    )]
    pub process: Option<Process>,
}

impl Serve {
    /// `None` with no unknown arguments. If they name no pid, the owner is `parent`.
    pub fn from_arguments(
        unknown: &[(String, String)],
        parent: u32,
        table: &dyn ProcessTable,
    ) -> Option<Self> {
        // The fields of JSON objects count as arguments, however deep they lie.
        let mut fields: Vec<(String, Value)> = unknown
            .iter()
            .map(|(key, text)| {
                let object = serde_json::from_str(text).ok().filter(Value::is_object);
                (key.clone(), object.unwrap_or_else(|| text.as_str().into()))
            })
            .collect();
        let mut texts = Vec::new();
        while let Some((key, value)) = fields.pop() {
            match value {
                Value::Object(inner) => fields.extend(inner),
                Value::String(text) => texts.push((key, text)),
                other => texts.push((key, other.to_string())),
            }
        }
        let find = |word: &str| {
            let matches = |key: &str| key.to_lowercase().replace(['-', '_'], "").ends_with(word);
            texts.iter().find(|(key, _)| matches(key)).map(|(_, text)| text.clone())
        };
        let named = ["pid", "owner"].into_iter().find_map(|word| find(word)?.parse().ok());
        let pid = named.or((!unknown.is_empty()).then_some(parent))?;
        let mine = &table.me().process;
        let process = Process {
            host: find("host").unwrap_or_else(|| mine.host.clone()),
            boot_id: find("bootid").or_else(|| mine.boot_id.clone()),
            start_time: find("starttime").or_else(|| table.running(pid)?.start_time),
        };
        Some(Self { pid, process: Some(process) })
    }

    pub fn is_alive(&self, table: &dyn ProcessTable) -> bool {
        let running = table.running(self.pid);
        liveness(self.process.as_ref(), &table.me().process, true, running.as_ref())
            == Liveness::Alive
    }

    /// An owner that does not parse must not make the whole presence invalid.
    pub(super) fn if_valid<'de, D: serde::Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Box<Self>>, D::Error> {
        Ok(serde_json::from_value(Value::deserialize(from)?).ok())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::identity::System;

    fn owner(pairs: &[(&str, &str)]) -> Value {
        let pairs: Vec<_> = pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        json!(Serve::from_arguments(&pairs, std::process::id(), &*System::shared()))
    }

    #[test]
    fn every_likely_spelling_gives_the_same_owner() {
        let process =
            json!({ "host": "box#pid:[1]", "bootId": "boot-id:a", "startTime": "linux-ticks:5" });
        let expected = json!({ "pid": 7000, "process": process });
        assert_eq!(owner(&[("--owner", &expected.to_string())]), expected);
        assert_eq!(
            owner(&[("--owner-pid", "7000"), ("--owner-process", &process.to_string())]),
            expected
        );
        let apart = [
            ("--owner-pid", "7000"),
            ("--owner-host", "box#pid:[1]"),
            ("--owner-boot-id", "boot-id:a"),
            ("--owner-start-time", "linux-ticks:5"),
        ];
        assert_eq!(owner(&apart), expected);
    }

    #[test]
    fn the_kernel_supplies_what_the_arguments_do_not() {
        let (pid, table) = (std::process::id(), System::shared());
        let me = json!({ "pid": pid, "process": table.me().process });
        assert_eq!(owner(&[("--owner", &pid.to_string())]), me);
        assert_eq!(owner(&[("--owned-by", "b3BhcXVl")]), me);
        assert_eq!(owner(&[]), Value::Null);
    }
}
