//! What a caller may name. It only ever chooses among what the server was started with.
//!
//! A URL or a config of the caller's own could send the server's credentials to any endpoint, and
//! opening a file of its choice could drop the locks that SQLite holds in this process.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::paths::{companion, parent};
use base::{Code, Error, Result};
use daemon::config::{Config, Database, Entry, Replication, expand_path, is_url, real_path};
use store::Location;

use crate::cli::ConfigArgs;
use crate::timeline::parse_location;

/// Nothing runs or obeys a file with such a name, and it is no part of a database or a replica.
const OUTPUT_ENDINGS: [&str; 4] = ["db", "db3", "sqlite", "sqlite3"];

pub enum Scope {
    Config { config: Arc<Config>, path: PathBuf },
    Url { url: String, location: Box<Location> },
}

/// What a call is about.
pub enum Subject<'a> {
    /// With the name of one of its replicas, if one was chosen.
    Database(Box<Database>, Option<String>),
    Url(&'a str, &'a Location),
}

impl Scope {
    pub fn of_config(config: Config, path: PathBuf) -> Self {
        Self::Config { config: Arc::new(config), path }
    }

    pub fn of_url(text: &str) -> Result<Self> {
        let location = Box::new(parse_location(text)?);
        location.validate()?;
        let url = if is_url(text.trim()) { text.trim().into() } else { location.url() };
        Ok(Self::Url { url, location })
    }

    /// What the commands get in place of `-config`.
    pub fn config(&self) -> ConfigArgs {
        let loaded = match self {
            Self::Config { config, .. } => config.clone(),
            Self::Url { .. } => Arc::default(),
        };
        ConfigArgs { loaded: Some(loaded), ..ConfigArgs::default() }
    }

    pub fn check_config(&self, given: Option<&str>) -> Result<()> {
        let resolve = |path: &Path| expand_path(path).map(|path| real_path(&path));
        match (given, self) {
            (None, _) => Ok(()),
            (Some(given), Self::Config { path, .. })
                if resolve(given.as_ref())? == resolve(path)? =>
            {
                Ok(())
            }
            _ => Err(Error::refused("a tool reads no config but the server's own")
                .with_hint("leave out `config`")),
        }
    }

    pub fn subject(&self, path: Option<&str>, replica: Option<&str>) -> Result<Subject<'_>> {
        let config = match (self, path) {
            (Self::Config { config, .. }, _) => config,
            (Self::Url { location, .. }, Some(path))
                if !names(&parse_location(path)?, location) =>
            {
                return Err(Error::refused(format!("the server has only {location}")));
            }
            (Self::Url { url, location }, _) => return Ok(Subject::Url(url, location)),
        };
        let (database, name) = match path {
            Some(url) if is_url(url) => {
                let named = parse_location(url)?;
                let all = config.databases().into_iter().flat_map(|it| it.replications());
                let Replication { settings, name, .. } =
                    only(all.filter(|it| names(&named, &it.location)), "replica at that URL")?;
                (config.database(&settings.db)?, name)
            }
            Some(path) => (config.database(path.as_ref())?, None),
            None => (only(config.databases(), "database")?, None),
        };
        Ok(Subject::Database(Box::new(database), name.or(replica.map(String::from))))
    }

    /// Refuses a path at which a new database could replace or disturb anything.
    pub fn check_output(&self, output: &Path, subject: &Subject) -> Result<()> {
        // SQLite would take a leftover journal or WAL for the new database's.
        for path in ["", "-wal", "-shm", "-journal"].map(|suffix| companion(output, suffix)) {
            if path.symlink_metadata().is_ok() {
                let message =
                    format!("{} already exists, and no tool replaces a file", path.display());
                return Err(Error::of(Code::OutputExists, message)
                    .with_hint("give `o` a path that is free"));
            }
        }
        let real = real_path(output);
        let has_ending = |it| OUTPUT_ENDINGS.iter().any(|ending| it == *ending);
        let flaw = match subject {
            // A new folder could take the name of a journal, or of the replica's next file.
            _ if !parent(output).is_dir() => "must be in a folder that exists".into(),
            Subject::Database(it, _) if real_path(&it.settings.db) == real => return Ok(()),
            _ if !output.extension().is_some_and(has_ending) => {
                format!("must end in .{}", OUTPUT_ENDINGS.join(" or ."))
            }
            _ if self.uses(&real) => "is the place of another database, or of a replica".into(),
            _ => return Ok(()),
        };
        Err(Error::refused(format!("`o` {flaw}")))
    }

    /// Whether a real path would be replicated, or lies in a replica.
    fn uses(&self, real: &Path) -> bool {
        let holds = |location: &Location| {
            location.local_path().is_some_and(|it| real.starts_with(real_path(it)))
        };
        let config = match self {
            Self::Url { location, .. } => return holds(location),
            Self::Config { config, .. } => config,
        };
        config.entries.iter().any(|entry| {
            let is_its_database = match entry {
                Entry::Database(database) => real_path(&database.settings.db) == real,
                Entry::Directory(it) => (real.strip_prefix(real_path(&it.dir)))
                    .is_ok_and(|below| it.database(&it.dir.join(below)).is_some()),
            };
            is_its_database || entry.template().replicas.iter().any(|it| holds(&it.location))
        })
    }
}

/// Whether a caller's URL is that of a known replica. It may leave out the endpoint.
fn names(named: &Location, known: &Location) -> bool {
    let endpoint = named.text("endpoint");
    named.to_string() == known.to_string()
        && (endpoint.is_none() || endpoint == known.text("endpoint"))
}

fn only<T>(all: impl IntoIterator<Item = T>, what: &str) -> Result<T> {
    let mut all = all.into_iter();
    let count = match (all.next(), all.next()) {
        (Some(only), None) => return Ok(only),
        (None, _) => "no",
        _ => "more than one",
    };
    Err(Error::refused(format!("the config has {count} {what}"))
        .with_hint("`path` takes a database that litestream_databases lists"))
}
