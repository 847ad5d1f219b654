//! The settings of an SFTP store.

use std::path::PathBuf;

use base::{Error, Result, Secret};

use super::host_key;
use crate::names::host_and_port;
use crate::setting::{Scope, Setting, Slot};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// With any port.
    pub(super) host: Option<String>,
    pub(super) user: Option<String>,
    pub(super) password: Option<Secret>,
    pub(super) key_path: Option<PathBuf>,
    pub(super) host_key: Option<String>,
    pub(super) concurrent_writes: Option<bool>,
}

impl Settings {
    pub(super) fn all(&mut self) -> Vec<Setting<'_>> {
        vec![
            Setting::new("host", Slot::Text(&mut self.host)).only_in(Scope::Config),
            Setting::new("user", Slot::Text(&mut self.user)),
            Setting::new("password", Slot::Secret(&mut self.password)).only_in(Scope::Config),
            Setting::new("key-path", Slot::File(&mut self.key_path)),
            Setting::new("host-key", Slot::Text(&mut self.host_key)),
            Setting::new("concurrent-writes", Slot::Flag(&mut self.concurrent_writes)),
        ]
    }

    /// An IPv6 address has no brackets.
    pub(super) fn address(&self) -> Result<(String, u16)> {
        let host = self.host.as_ref().filter(|host| !host.is_empty());
        let host = host.ok_or_else(|| Error::usage("host required for sftp replica"))?;
        let (host, port) = host_and_port(host, 22)?;
        Ok((host.trim_matches(['[', ']']).into(), port))
    }

    pub(super) fn check(&self) -> Result<()> {
        self.address()?;
        if self.user.is_none() {
            return Err(Error::usage("user required for sftp replica"));
        }
        self.host_key.as_deref().map(host_key::parse).transpose().map(drop)
    }
}
