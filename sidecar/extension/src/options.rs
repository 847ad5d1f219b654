//! What a database's URI and the environment ask for. The URI wins.

use std::path::PathBuf;
use std::time::Duration;

use base::{Context, Error, Result};
use daemon::config::{expand_path, parse_duration, replica_at};
use store::encryption::{IDENTITY_VAR, KeyText};
use store::{Keys, Location};

const CACHE_BYTES: u64 = 10 << 20;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Those of a URI, decoded.
pub struct Parameters(pub Vec<(String, String)>);

#[derive(Clone, PartialEq, Eq)]
pub struct Options {
    pub location: Location,
    pub poll_interval: Duration,
    /// How long to wait for an empty replica.
    pub open_timeout: Option<Duration>,
    pub cache_bytes: u64,
    pub hydration: Option<CopyPlace>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum CopyPlace {
    Temporary,
    At(PathBuf),
}

/// One that is set and not empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn switch(text: &str) -> Result<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "true" | "on" | "yes" => Ok(true),
        "0" | "false" | "off" | "no" => Ok(false),
        _ => Err(Error::usage(format!("expected true or false (got {text:?})"))),
    }
}

pub fn refuse_writing(is_asked_for: bool) -> Result<()> {
    if !is_asked_for {
        return Ok(());
    }
    Err(Error::usage(
        "write mode is not supported, since it loses commits in a crash or a conflict",
    )
    .with_hint("to write from several machines, use `swamp-sidecar write`"))
}

impl Parameters {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, value)| name == key && !value.is_empty()).map(|it| &*it.1)
    }

    fn read<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(parse).transpose().during(|| key)
    }

    /// Or else the variable of the same name, such as `LITESTREAM_REPLICA_URL` for `replica_url`.
    fn read_or_inherit<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let name = format!("LITESTREAM_{}", key.to_ascii_uppercase());
        match self.read(key, &parse)? {
            None => variable(&name).map(|text| parse(&text)).transpose().during(|| name),
            given => Ok(given),
        }
    }
}

impl Options {
    pub fn read(parameters: &Parameters) -> Result<Self> {
        parameters.read_or_inherit("write_enabled", |text| refuse_writing(switch(text)?))?;
        let path = parameters.read_or_inherit("hydration_path", |text| Ok(PathBuf::from(text)))?;
        let hydration = match (parameters.read_or_inherit("hydration_enabled", switch)?, path) {
            (Some(true), Some(path)) => Some(CopyPlace::At(std::path::absolute(path)?)),
            (Some(true), None) => Some(CopyPlace::Temporary),
            _ => None,
        };
        let interval = |text: &str| match parse_duration(text)? {
            Duration::ZERO => Err(Error::usage("must be greater than 0")),
            interval => Ok(interval),
        };
        let bytes = |text: &str| {
            let mistake = |_| Error::usage(format!("expected a number of bytes (got {text:?})"));
            text.parse().map_err(mistake)
        };
        Ok(Self {
            location: location(parameters)?,
            poll_interval: parameters.read("poll_interval", interval)?.unwrap_or(POLL_INTERVAL),
            open_timeout: parameters.read("open_timeout", parse_duration)?,
            cache_bytes: parameters.read("cache_size", bytes)?.unwrap_or(CACHE_BYTES),
            hydration,
        })
    }
}

fn location(parameters: &Parameters) -> Result<Location> {
    let location = parameters.read_or_inherit("replica_url", replica_at)?.ok_or_else(|| {
        Error::usage("no replica is named")
            .with_hint("set LITESTREAM_REPLICA_URL, or replica_url in the URI")
    })?;
    if parameters.get("cache") == Some("shared") && parameters.get("replica_url").is_some() {
        return Err(Error::usage(
            "with cache=shared, SQLite would ignore the replica_url of a later open",
        )
        .with_hint("leave it out; connections to one replica share a cache anyway"));
    }
    // Without the `endpoint` that has gone astray, the requests would go to another service.
    let is_astray =
        |(key, value): &&(String, String)| location.clone().set_parameter(key, value) != Ok(false);
    if let Some((key, _)) = parameters.0.iter().find(is_astray) {
        return Err(Error::usage(format!("{key} belongs in the replica's URL"))
            .with_hint("in replica_url, write each & as %26"));
    }
    location.validate()?;
    Ok(location.with_keys(identities().during(|| IDENTITY_VAR)?))
}

fn identities() -> Result<Keys> {
    match variable(IDENTITY_VAR) {
        None => Ok(Keys::default()),
        Some(text) if KeyText::is_inline(&text) => KeyText::Identities.parse(&text),
        Some(path) => KeyText::Identities.read(&expand_path(path.as_ref())?),
    }
}
