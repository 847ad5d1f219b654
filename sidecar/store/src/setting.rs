//! A back end's settings, described so that URLs and config files can be read and written for it.

use std::path::PathBuf;
use std::str::FromStr;

use base::{Error, Result, Secret, printable};

use crate::names::absolute;

pub struct Setting<'a> {
    /// The key in a config file. A URL may also spell it in camel or snake case.
    pub key: &'static str,
    pub slot: Slot<'a>,
    pub scope: Scope,
    /// A config key that names a file with the value in it, and beats `key`.
    pub file_key: Option<&'static str>,
    /// Another config key, without which this one does nothing.
    pub needs: Option<&'static str>,
    /// It promises encryption, so a back end that lacks it must refuse it.
    pub encrypts: bool,
}

/// Where a setting's value is kept. `None` leaves it to the provider's default.
pub enum Slot<'a> {
    Text(&'a mut Option<String>),
    Secret(&'a mut Option<Secret>),
    Flag(&'a mut Option<bool>),
    Bytes(&'a mut Option<u64>),
    Count(&'a mut Option<usize>),
    /// A local file. The path is absolute, since a sidecar has another working directory.
    File(&'a mut Option<PathBuf>),
    Files(&'a mut Vec<PathBuf>),
    /// Litestream has the setting, and we have no use for it.
    Unused,
}

/// Where a setting may be given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Anywhere,
    /// In a URL or a `replica` section, but not at the top level of a config.
    Replica,
    Config,
    Url,
}

impl<'a> Setting<'a> {
    pub(crate) fn new(key: &'static str, slot: Slot<'a>) -> Self {
        Self { key, slot, scope: Scope::Anywhere, file_key: None, needs: None, encrypts: false }
    }

    pub(crate) fn only_in(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// Whether a URL's parameter is this setting.
    pub(crate) fn is_called(&self, name: &str) -> bool {
        let fold = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
        self.scope != Scope::Config && fold(name) == fold(self.key)
    }

    /// Sets the value from text. `name` is as the user spelled it.
    pub(crate) fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let invalid = |expected: &str| {
            Error::usage(printable(&format!("{name}: must be {expected} (got \"{text}\")")))
        };
        let no_number = |_| invalid("a whole number");
        match &mut self.slot {
            Slot::Text(slot) => **slot = Some(text.into()),
            Slot::Secret(slot) => **slot = Some(Secret::new(text)),
            Slot::File(slot) => **slot = Some(absolute(text)?),
            Slot::Files(slot) => slot.push(absolute(text)?),
            Slot::Flag(slot) => match text.to_ascii_lowercase().as_str() {
                "true" | "t" | "1" | "yes" => **slot = Some(true),
                "false" | "f" | "0" | "no" => **slot = Some(false),
                _ => return Err(invalid("true or false")),
            },
            Slot::Bytes(slot) => **slot = Some(u64::from_str(text).map_err(no_number)?),
            Slot::Count(slot) => **slot = Some(usize::from_str(text).map_err(no_number)?),
            Slot::Unused => {}
        }
        Ok(())
    }

    /// The value, unless it is unset or is part of the credentials.
    pub(crate) fn public_value(&self) -> Option<serde_json::Value> {
        match &self.slot {
            _ if self.scope == Scope::Config => None,
            Slot::Text(slot) => slot.as_deref().map(Into::into),
            Slot::Flag(slot) => slot.map(Into::into),
            Slot::Bytes(slot) => slot.map(Into::into),
            Slot::Count(slot) => slot.map(Into::into),
            Slot::File(slot) => slot.as_ref().map(|path| path.to_string_lossy().into()),
            Slot::Secret(_) | Slot::Files(_) | Slot::Unused => None,
        }
    }
}
