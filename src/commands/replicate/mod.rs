//! `replicate`.

mod child;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use base::clock::SystemClock;
use base::{Code, Context, Error, Result};
use daemon::config::{Config, Database, Entry, expand_path, log_level};
use daemon::control::LITESTREAM_VERSION;
use daemon::{Daemon, Service};
use engine::restore::{self, Request};
use futures::{StreamExt, TryStreamExt};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use replica::maintain::Policy;
use tracing::{info, warn};

use self::child::CommandLine;
use crate::cli::{self, ConfigArgs, Dialect};
use crate::logging;
use crate::signals::Signals;

/// How many databases are restored, or synced under `-once`, at a time.
const DATABASES_AT_ONCE: usize = 8;

/// Replicate databases until stopped
///
/// The databases come from a config file, or there is one, named with its replica's URL. On SIGINT
/// or SIGTERM the last commits are uploaded; if that fails, the exit status is 1.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  swamp-sidecar replicate -config litestream.yml
  swamp-sidecar replicate app.db s3://bucket/app
  swamp-sidecar replicate -restore-if-db-not-exists -exec 'myapp serve' app.db s3://bucket/app
  swamp-sidecar replicate -once -force-snapshot app.db file:///backup/app")]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,

    /// Run a command, with no shell, and exit with its status once its last commits are uploaded
    #[arg(long, value_name = "COMMAND")]
    exec: Option<String>,

    /// trace, debug, info, warn or error; beats $LOG_LEVEL and the config
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<String>,

    /// First restore each database that is missing; an empty replica is no error
    #[arg(long)]
    restore_if_db_not_exists: bool,

    /// Upload what is there, and exit
    #[arg(long)]
    once: bool,

    /// With -once: also write a snapshot
    #[arg(long)]
    force_snapshot: bool,

    /// With -once: also compact and expire what is due
    #[arg(long)]
    enforce_retention: bool,

    /// Let an empty or much smaller database continue a replica that it did not come from
    #[arg(long)]
    allow_bury: bool,

    /// One database and its replica, in place of a config file
    #[arg(value_name = "DB_PATH REPLICA_URL")]
    arguments: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let config = args.config()?;
    let command = args.command(&config)?;
    info!(version = LITESTREAM_VERSION, "swamp-sidecar" = env!("CARGO_PKG_VERSION"), "litestream");
    config.warnings.iter().for_each(|warning| warn!("{warning}"));
    raise_descriptor_limit();
    signals.unless_interrupted(restore_missing(&config)).await?;
    let status = if args.once {
        signals.unless_interrupted(once(config, &args)).await?;
        ExitCode::SUCCESS
    } else {
        serve(config, command, &mut signals).await?
    };
    info!("litestream shut down");
    Ok(status)
}

impl Args {
    /// The config, with the flags applied to it.
    fn config(&self) -> Result<Config> {
        let mut config = match self.database()? {
            None => self.config.load_quietly()?,
            Some(one) => Config { entries: vec![Entry::Database(one)], ..Config::default() },
        };
        if config.mcp_addr.is_some() {
            return Err(Error::usage("mcp-addr: there is no MCP server; remove the setting"));
        }
        match self.log_level.as_deref().map(log_level) {
            Some(Some(level)) => logging::set_level(level),
            Some(None) => warn!("-log-level is not one of trace, debug, info, warn and error"),
            None => {}
        }
        for database in config.entries.iter_mut().map(Entry::template_mut) {
            database.settings.allow_bury |= self.allow_bury;
            database.restore_if_missing |= self.restore_if_db_not_exists;
        }
        Ok(config)
    }

    fn database(&self) -> Result<Option<Database>> {
        let Some((db, urls)) = self.arguments.split_first() else { return Ok(None) };
        if urls.is_empty() {
            let message = format!("must specify at least one replica URL for {}", db.display());
            return Err(Error::usage(message));
        }
        self.config.refuse_with_url()?;
        if let Some(flag) = urls.iter().find(|url| url.as_encoded_bytes().starts_with(b"-")) {
            return Err(Error::usage(format!(
                "flag {flag:?} must be positioned before DB_PATH and REPLICA_URL arguments"
            )));
        }
        let [url] = urls else {
            return Err(Error::usage(
                "multiple replicas on a single database are no longer supported",
            ));
        };
        let url = url.to_str().ok_or_else(|| Error::usage("the replica URL is not UTF-8"))?;
        Database::from_url(expand_path(Path::new(db))?, url).map(Some)
    }

    fn command(&self, config: &Config) -> Result<Option<CommandLine>> {
        let exec = self.exec.as_ref().or(config.exec.as_ref());
        let conflict = match (self.once, exec) {
            (true, Some(_)) => "-once flag with -exec",
            (false, _) if self.force_snapshot => "-force-snapshot flag without -once",
            (false, _) if self.enforce_retention => "-enforce-retention flag without -once",
            _ => return exec.map(|text| CommandLine::parse(text)).transpose(),
        };
        Err(Error::usage(format!("cannot specify {conflict}")))
    }
}

/// Each database takes several descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    /// macOS refuses more than its `OPEN_MAX`, whatever the hard limit says.
    const CEILING: u64 = if cfg!(target_os = "macos") { 10_240 } else { 1 << 20 };
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(CEILING).max(soft), hard);
    }
}

async fn restore_missing(config: &Config) -> Result<()> {
    let listed = config.entries.iter().filter_map(Entry::database);
    futures::stream::iter(listed.filter(|database| database.restore_if_missing))
        .map(restore_if_missing)
        .buffer_unordered(DATABASES_AT_ONCE)
        .try_collect()
        .await
}

async fn restore_if_missing(database: &Database) -> Result<()> {
    let (db, path) = (&database.settings.db, database.settings.db.display());
    if db.try_exists().during(|| &path)? {
        info!(%path, "database exists, skipping restore");
        return Ok(());
    }
    let request = Request { state_dir: database.settings.state_dir.clone(), ..Request::new(db) };
    match restore::to_file(&database.replica(), request, &SystemClock::shared()).await {
        Ok(_) => info!(%path, "restore completed"),
        Err(error) if error.has_code(Code::ReplicaEmpty) => {
            info!(%path, "no backup found, starting fresh")
        }
        Err(error) => return Err(error.during(format!("restore {path}"))),
    }
    Ok(())
}

async fn serve(
    config: Config,
    command: Option<CommandLine>,
    signals: &mut Signals,
) -> Result<ExitCode> {
    let service = Service::start(config, SystemClock::shared()).await?;
    let ended = match command {
        Some(command) => command.run(signals).await,
        None => {
            let signal = signals.next().await;
            info!(%signal, "signal received, litestream shutting down");
            Ok(None)
        }
    };
    let closed = signals.unless_repeated(service.close()).await;
    let Some(failure) = ended? else { return closed.map(|()| ExitCode::SUCCESS) };
    for error in closed.err().into_iter().chain([child::describe(failure)]) {
        cli::report(&error, Dialect::Litestream);
    }
    Ok(cli::child_status(failure))
}

/// One database's failure does not keep the others from being uploaded.
async fn once(mut config: Config, args: &Args) -> Result<()> {
    let mut policy = None;
    for database in config.entries.iter_mut().map(Entry::template_mut) {
        policy = database.settings.maintenance.take();
    }
    config.final_sync.timeout = Duration::ZERO;
    let service = Service::start(config, SystemClock::shared()).await?;
    let daemon = service.daemon();
    let outcomes: Vec<_> = futures::stream::iter(daemon.snapshots())
        .map(async |database| {
            let outcome = upload(daemon, &database.path, args, policy.clone()).await;
            outcome.during(|| format!("sync database {}", database.path.display()))
        })
        .buffered(DATABASES_AT_ONCE)
        .collect()
        .await;
    let closed = service.close().await;
    outcomes.into_iter().collect::<Result<()>>().and(closed)?;
    info!("one-shot replication complete");
    Ok(())
}

async fn upload(daemon: &Daemon, db: &Path, args: &Args, policy: Option<Policy>) -> Result<()> {
    if !db.exists() {
        return Err(Error::not_found("no position, waiting for data: the database does not exist"));
    }
    let replicator = daemon.replicator(db)?;
    replicator.sync().await?;
    if args.force_snapshot {
        replicator.snapshot().await?;
    }
    match policy {
        Some(policy) if args.enforce_retention => replicator.maintain(policy).await,
        Some(policy) => replicator.bridge_holes(policy).await,
        None => Ok(()),
    }
}
