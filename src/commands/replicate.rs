//! `replicate`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use base::sys::signal::Signals;
use base::{Context, Error, Result};
use daemon::config::{
    Config, Database, Entry, expand_path, log_level, parse_address, parse_duration,
};
use daemon::control::LITESTREAM_VERSION;
use daemon::exec::CommandLine;
use daemon::replicate::{self, Ended, Once};
use supervisor::failover;
use tracing::{info, warn};

use super::mcp;
use crate::cli::{self, ConfigArgs, Dialect};
use crate::logging;

/// Replicate databases until stopped
///
/// The databases come from a config file, or there is one, named with its replicas' URLs. On SIGINT
/// or SIGTERM the last commits are uploaded; if that fails, the exit status is 1. The command of
/// -exec is not started, or is stopped, if a database is refused or this process is killed. One of a
/// `dir` that is refused stops only its own replication.
///
/// With -lease, several instances run the same command, and only the one that holds the replica's
/// lease runs -exec. The others follow the replica, and take over when it ends or dies.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  swamp-sidecar replicate -config litestream.yml
  swamp-sidecar replicate app.db s3://bucket/app
  swamp-sidecar replicate app.db s3://bucket/app file:///backup/app
  swamp-sidecar replicate -restore-if-db-not-exists -exec 'myapp serve' app.db s3://bucket/app
  swamp-sidecar replicate -lease -take-over -addr :9090 -exec 'myapp serve' app.db s3://bucket/app
  swamp-sidecar replicate -once -force-snapshot app.db file:///backup/app")]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,

    /// Run a command, with no shell, and exit with its status once its last commits are uploaded
    #[arg(long, value_name = "COMMAND")]
    exec: Option<String>,

    /// Replicate and run -exec only while holding the replica's lease, and otherwise stand by
    #[arg(long)]
    lease: bool,

    /// With -lease: how long a silent holder keeps it, from 1s to 1h [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    lease_ttl: Option<Duration>,

    /// With -lease: ask the holder to hand over, once the databases are current
    #[arg(long)]
    take_over: bool,

    /// Serve /metrics and /healthz there, and with -lease /readyz
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_address)]
    addr: Option<String>,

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

    /// Make the database the replica's newest state although it lacks commits; holds for one start
    #[arg(long)]
    allow_bury: bool,

    /// One database and its replicas, in place of a config file
    #[arg(value_name = "DB_PATH REPLICA_URL")]
    arguments: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut signals = Signals::listen()?;
    let config = args.config()?;
    let command = args.command(&config)?;
    if let Some(addr) = config.mcp_addr.as_ref().filter(|_| !args.once) {
        mcp::serve_beside(&config, args.config.path(), addr).during(|| "mcp-addr")?;
    }
    info!(version = LITESTREAM_VERSION, "swamp-sidecar" = env!("CARGO_PKG_VERSION"), "litestream");
    config.warnings.iter().for_each(|warning| warn!("{warning}"));
    let Ended { error, command_failure } = match args.once {
        true => {
            let Args { force_snapshot, enforce_retention, .. } = args;
            replicate::once(config, Once { force_snapshot, enforce_retention }, &mut signals)
                .await?;
            Ended::default()
        }
        false if config.lease.is_enabled => failover::serve(config, command, signals).await?,
        false => replicate::serve(config, command, &mut signals).await?,
    };
    let status = match (error, command_failure) {
        (Some(error), None) => return Err(error),
        (None, None) => ExitCode::SUCCESS,
        (error, Some(status)) => {
            let words = status.code().map_or(status.to_string(), |it| format!("exit status {it}"));
            for error in error.into_iter().chain([Error::failed(words)]) {
                cli::report(&error, Dialect::Litestream);
            }
            cli::child_status(status)
        }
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
        match self.log_level.as_deref().map(log_level) {
            Some(Some(level)) => logging::set_level(level),
            Some(None) => warn!("-log-level is not one of trace, debug, info, warn and error"),
            None => {}
        }
        for database in config.entries.iter_mut().map(Entry::template_mut) {
            database.settings.allow_bury |= self.allow_bury;
            database.restore_if_missing |= self.restore_if_db_not_exists;
        }
        config.addr = self.addr.clone().or(config.addr);
        let lease = &mut config.lease;
        // A config with `lease: true` serves for -once too, which is refused while the lease is held.
        lease.is_enabled = self.lease || (lease.is_enabled && !self.once);
        (lease.ttl, lease.take_over) =
            (self.lease_ttl.or(lease.ttl), self.take_over || lease.take_over);
        let replicas = config.entries.iter().flat_map(|entry| &entry.template().replicas);
        let known = replicas.map(|replica| replica.location.clone()).collect();
        Ok(Config { warden: Some(failover::place::refuse_while_held(known)), ..config })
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
        let urls: Option<Vec<_>> = urls.iter().map(|url| url.to_str()).collect();
        let urls = urls.ok_or_else(|| Error::usage("the replica URL is not UTF-8"))?;
        Database::from_urls(expand_path(Path::new(db))?, &urls).map(Some)
    }

    fn command(&self, config: &Config) -> Result<Option<CommandLine>> {
        let exec = self.exec.as_ref().or(config.exec.as_ref());
        let lacks_lease = !config.lease.is_enabled && !self.once;
        let conflict = match (self.once, exec) {
            (true, Some(_)) => "-once flag with -exec",
            (true, _) if self.lease => "-once flag with -lease",
            _ if lacks_lease && config.lease.take_over => "-take-over flag without -lease",
            _ if lacks_lease && config.lease.ttl.is_some() => "-lease-ttl flag without -lease",
            (false, _) if self.force_snapshot => "-force-snapshot flag without -once",
            (false, _) if self.enforce_retention => "-enforce-retention flag without -once",
            _ => return exec.map(|text| CommandLine::parse(text)).transpose(),
        };
        Err(Error::usage(format!("cannot specify {conflict}")))
    }
}
