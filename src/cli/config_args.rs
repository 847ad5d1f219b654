//! The flags that name a config file, and finding a replica through them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use base::{Error, Result, printable};
use daemon::config::{self, Config, Database, Replication, Variables};
use replica::Replica;
use store::Location;

use crate::{logging, output};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct ConfigArgs {
    /// The config file [default: $LITESTREAM_CONFIG, or else /etc/litestream.yml]
    #[arg(long, value_name = "PATH")]
    pub config: Option<PathBuf>,

    /// Leave $NAME in the config file as it is
    #[arg(long)]
    pub no_expand_env: bool,

    /// In place of a file, for a command that runs inside a server.
    #[arg(skip)]
    pub loaded: Option<Arc<Config>>,
}

/// What a `DB_PATH` or `REPLICA_URL` argument stands for.
pub struct Source {
    pub replica: Replica,
    pub location: Location,
    /// The config's entry; `None` for a URL.
    pub database: Option<Replication>,
}

impl From<Replication> for Source {
    fn from(database: Replication) -> Self {
        Self {
            replica: database.replica(),
            location: database.location.clone(),
            database: Some(database),
        }
    }
}

/// The same before one of a database's replicas is chosen.
pub enum Sources {
    Url(Box<Source>),
    Database(Box<Database>),
}

impl Sources {
    /// The replica with this name, or else the only one.
    pub fn one(self, name: Option<&str>) -> Result<Source> {
        match self {
            Self::Database(database) => database.replication(name).map(Source::from),
            Self::Url(source) if name.is_none() => Ok(*source),
            Self::Url(_) => Err(Error::usage("cannot specify a replica URL and the -replica flag")),
        }
    }

    /// The replica with this name, or else each.
    pub fn each(self, name: Option<&str>) -> Result<Vec<Source>> {
        match self {
            Self::Database(database) if name.is_none() => {
                Ok(database.replications().into_iter().map(Source::from).collect())
            }
            sources => Ok(vec![sources.one(name)?]),
        }
    }
}

/// Adds to the error of an empty replica where it was looked for, and any replica near that place.
pub async fn explain_empty(error: Error, location: &Location, advice: &str) -> Error {
    let nearby = replica::nearby::describe(location).await;
    let hint = nearby.map_or(advice.into(), |nearby| format!("{nearby}; {advice}"));
    Error { message: format!("{}: there are no LTX files at {location}", error.message), ..error }
        .with_hint(hint)
}

/// Where an empty replica is no error, says so only if the path may be mistyped.
pub async fn note_empty(location: &Location) {
    if let Some(nearby) = replica::nearby::describe(location).await {
        output::note(format!("Note: there are no LTX files at {location}, but {nearby}"));
    }
}

impl ConfigArgs {
    fn given(&self) -> Option<PathBuf> {
        let inherited = || std::env::var_os("LITESTREAM_CONFIG").filter(|path| !path.is_empty());
        self.config.clone().or_else(|| inherited().map(PathBuf::from))
    }

    pub fn path(&self) -> PathBuf {
        self.given().unwrap_or_else(|| config::DEFAULT_PATH.into())
    }

    /// Whether a config file was named, or the default one is there.
    pub fn is_present(&self) -> bool {
        self.loaded.is_some() || self.given().is_some() || Path::new(config::DEFAULT_PATH).exists()
    }

    /// Reads the config and applies its `logging`. Its warnings are left to the caller.
    pub fn load_quietly(&self) -> Result<Config> {
        if let Some(config) = &self.loaded {
            return Ok(Config { warnings: Vec::new(), ..Config::clone(config) });
        }
        let path = self.path();
        let variables = if self.no_expand_env { Variables::Keep } else { Variables::Expand };
        let config = Config::load(&path, variables).map_err(|error| match self.is_present() {
            true => error,
            false => error.with_hint("name one with -config PATH"),
        })?;
        logging::configure(&config.logging);
        Ok(config)
    }

    /// Reads the config, with its warnings on standard error, where no result is spoilt by them.
    pub fn load(&self) -> Result<Config> {
        let config = self.load_quietly()?;
        for warning in &config.warnings {
            output::note(format!("Warning: {}", printable(warning)));
        }
        Ok(config)
    }

    pub fn refuse_with_url(&self) -> Result<()> {
        match self.config {
            Some(_) => Err(Error::usage("cannot specify a replica URL and the -config flag")),
            None => Ok(()),
        }
    }

    pub fn resolve(&self, argument: impl AsRef<Path>) -> Result<Sources> {
        let argument = argument.as_ref();
        let is_folder = self.config.is_none() && is_replica_folder(argument);
        if let Some(url) = argument.to_str().filter(|text| is_folder || config::is_url(text)) {
            self.refuse_with_url()?;
            let location = if is_folder { Location::parse(url) } else { config::replica_at(url) }?;
            location.validate()?;
            let store = location.open_or_nearby(store::RetryPolicy::Long);
            let replica = Replica::new(store, "");
            return Ok(Sources::Url(Box::new(Source { replica, location, database: None })));
        }
        let config = self.load().map_err(|error| match self.is_present() {
            true => error,
            false => error.with_hint(
                "name one with -config PATH, or give the replica as a URL, such as file:///folder",
            ),
        })?;
        config.database(argument).map(Box::new).map(Sources::Database)
    }
}

/// Any other folder may stand where a configured database should be, as Docker leaves one.
pub fn is_replica_folder(path: &Path) -> bool {
    ["ltx", "generations"].iter().any(|name| path.join(name).is_dir())
}
