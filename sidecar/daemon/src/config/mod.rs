//! Litestream's config file.
//!
//! The text goes through [`environment`] expansion into a [`yaml`] tree. A [`section`] hands out
//! typed values and remembers which keys were asked for, so the rest can be warned about.

mod database;
mod duration;
mod environment;
mod keys;
mod location;
mod paths;
mod replicas;
mod scalars;
mod section;
#[cfg(test)]
mod tests;
mod top;
mod warnings;
mod yaml;

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use store::Warden;
use tracing::Level;

pub use self::database::{Database, Directory, Entry};
pub use self::duration::{format_duration, parse_duration};
pub use self::location::{is_url, replica_at};
pub use self::paths::{expand_path, real_path};
pub use self::replicas::{ReplicaConfig, Replication, about};
pub use self::section::nearest;
pub use self::top::parse_address;
use base::{Code, Context, Error, Result, Secret};

pub const DEFAULT_PATH: &str = "/etc/litestream.yml";
pub const DEFAULT_SOCKET: &str = "/var/run/litestream.sock";
/// Room for some 20,000 databases.
pub const FILE_BYTES_MAX: u64 = 8 << 20;

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub entries: Vec<Entry>,
    /// Where to serve metrics.
    pub addr: Option<String>,
    /// Where to serve MCP, and the bearer token that its callers need.
    pub mcp_addr: Option<String>,
    pub mcp_token: Option<Secret>,
    pub exec: Option<String>,
    pub socket: Option<Socket>,
    pub validation_interval: Option<Duration>,
    pub heartbeat: Option<Heartbeat>,
    pub final_sync: FinalSync,
    pub logging: Logging,
    /// Those of the top level, which a database that is registered later gets too.
    pub keys: store::Keys,
    pub lease: LeaseSettings,
    /// No key sets it. Every database gets it, also one that is registered later.
    pub warden: Option<Arc<dyn Warden>>,
    /// What is probably a mistake but does not stop us, each with its line.
    pub warnings: Vec<String>,
}

/// Only read here. It is `supervisor` that acts on them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaseSettings {
    pub is_enabled: bool,
    pub ttl: Option<Duration>,
    pub take_over: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Socket {
    pub path: PathBuf,
    pub mode: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heartbeat {
    /// Whoever has it can silence the alarm.
    pub url: Secret<url::Url>,
    pub interval: Duration,
}

/// How long, and how often, to try the last upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FinalSync {
    /// Zero is one try.
    pub timeout: Duration,
    pub interval: Duration,
}

impl Default for FinalSync {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(30), interval: Duration::from_millis(500) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Logging {
    pub level: Level,
    pub format: LogFormat,
    pub stderr: bool,
    pub source: bool,
}

impl Default for Logging {
    fn default() -> Self {
        Self { level: Level::INFO, format: LogFormat::Text, stderr: false, source: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
    Pretty,
}

pub fn log_level(name: &str) -> Option<Level> {
    match name.to_ascii_lowercase().as_str() {
        "trace" => Some(Level::TRACE),
        "debug" => Some(Level::DEBUG),
        "info" => Some(Level::INFO),
        "warn" | "warning" => Some(Level::WARN),
        "error" => Some(Level::ERROR),
        _ => None,
    }
}

/// Whether `$NAME` in the text stands for an environment variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variables {
    Expand,
    Keep,
}

impl Config {
    pub fn load(path: &Path, variables: Variables) -> Result<Self> {
        let path = expand_path(path)?;
        let file = File::open(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::of(
                Code::ConfigNotFound,
                format!("config file not found: {}", path.display()),
            ),
            _ => Error::from(error).during(format!("open {}", path.display())),
        })?;
        let mut bytes = Vec::new();
        let read = file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes);
        read.during(|| format!("read {}", path.display()))?;
        let mut config = Self::parse(&bytes, variables)?;
        for warning in &mut config.warnings {
            *warning = format!("{}: {warning}", path.display());
        }
        Ok(config)
    }

    pub fn parse(bytes: &[u8], variables: Variables) -> Result<Self> {
        Self::read(bytes, variables).map_err(|error| {
            Error { kind: base::Kind::Usage, ..error }.with_code(Code::ConfigInvalid)
        })
    }

    fn read(bytes: &[u8], variables: Variables) -> Result<Self> {
        if bytes.len() as u64 > FILE_BYTES_MAX {
            let limit = FILE_BYTES_MAX >> 20;
            return Err(Error::usage(format!("the config file is larger than {limit} MiB")));
        }
        let (mut text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed {
            let line = text.split('\n').take_while(|line| !line.contains('\u{fffd}')).count() + 1;
            return Err(Error::usage(format!("line {line} of the config file is not UTF-8"))
                .with_hint("save the file as UTF-8"));
        }
        let warnings = warnings::Warnings::default();
        if variables == Variables::Expand {
            text = environment::expand(&text, environment::lookup, &warnings)?.into();
        }
        let config =
            yaml::parse(&text, &warnings).and_then(|document| top::read(&document, &warnings));
        let config =
            config.map_err(|error| match text.lines().position(|it| it.contains('\u{a0}')) {
                // Text pasted from a web page often has them, and they look like plain spaces.
                Some(index) => error.with_hint(format!("line {} has a no-break space", index + 1)),
                None => error,
            })?;
        Ok(Self { warnings: warnings.into_lines(), ..config })
    }

    /// The database at `path`, whether it is listed or lies under a `dir` entry. It need not exist.
    pub fn database(&self, path: &Path) -> Result<Database> {
        let path = expand_path(path)?;
        let real = real_path(&path);
        let listed = || self.entries.iter().filter_map(Entry::database);
        let found = listed()
            .find(|database| database.settings.db == path)
            .or_else(|| listed().find(|database| real_path(&database.settings.db) == real));
        let in_directory =
            || self.entries.iter().filter_map(Entry::directory).find_map(|dir| dir.database(&path));
        found.cloned().or_else(in_directory).ok_or_else(|| {
            let error = Error::usage(format!("database not found in config: {}", path.display()));
            match self.entries.iter().filter_map(Entry::directory).any(|it| it.dir == path) {
                true => error.with_hint(
                    "that is a `dir`: name a database in it, or restore them all with `restore -all`",
                ),
                false => error,
            }
        })
    }

    /// Every listed database, and those that are now under a `dir` entry.
    pub fn databases(&self) -> Vec<Database> {
        let expand = |entry: &Entry| match entry {
            Entry::Database(database) => vec![database.clone()],
            Entry::Directory(directory) => directory.scan(&directory.dir),
        };
        self.entries.iter().flat_map(expand).collect()
    }
}
