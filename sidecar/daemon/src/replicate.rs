//! The life of `replicate`: restore what is missing, replicate, and upload the last commits.

use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use base::clock::SystemClock;
use base::sys::process::raise_open_files_limit;
use base::sys::signal::Signals;
use base::{Code, Context, Error, Result};
use engine::restore::{self, Request};
use futures::{StreamExt, TryStreamExt};
use replica::maintain::Policy;
use tracing::info;

use crate::Daemon;
use crate::config::{Config, Database, Entry};
use crate::exec::CommandLine;
use crate::service::Service;

/// How many databases are restored, or synced under `-once`, at a time.
const DATABASES_AT_ONCE: usize = 8;

#[derive(Default)]
pub struct Ended {
    /// Why a replica may lack commits.
    pub error: Option<Error>,
    pub command_failure: Option<ExitStatus>,
}

/// What `-once` does after its upload.
#[derive(Clone, Copy)]
pub struct Once {
    pub force_snapshot: bool,
    pub enforce_retention: bool,
}

async fn restore_missing(config: &Config) -> Result<()> {
    raise_open_files_limit();
    let listed = config.entries.iter().filter_map(Entry::database);
    futures::stream::iter(listed.filter(|database| database.restore_if_missing))
        .map(restore_if_missing)
        .buffer_unordered(DATABASES_AT_ONCE)
        .try_collect()
        .await
}

async fn restore_if_missing(database: &Database) -> Result<()> {
    let (db, path) = (&database.settings.db, database.settings.db.display());
    if !restore::is_absent(db)? {
        info!(%path, "database exists, skipping restore");
        return Ok(());
    }
    let request = Request { state_dir: database.settings.state_dir.clone(), ..Request::new(db) };
    match restore::create(&database.replica(), request, &SystemClock::shared()).await {
        Ok(_) => info!(%path, "restore completed"),
        Err(error) if error.has_code(Code::ReplicaEmpty) => {
            info!(%path, "no backup found, starting fresh")
        }
        Err(error) if error.has_code(Code::OutputExists) => {
            info!(%path, "database was created meanwhile, skipping restore")
        }
        Err(error) => return Err(error.during(format!("restore {path}"))),
    }
    Ok(())
}

/// Replicates until a signal comes, or until the command ends.
pub async fn serve(
    config: Config,
    command: Option<CommandLine>,
    signals: &mut Signals,
) -> Result<Ended> {
    signals.unless_interrupted(restore_missing(&config)).await?;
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
    Ok(Ended { command_failure: ended?, error: closed.err() })
}

/// Uploads what there is, and returns.
pub async fn once(config: Config, args: Once, signals: &mut Signals) -> Result<()> {
    signals.unless_interrupted(restore_missing(&config)).await?;
    signals.unless_interrupted(upload_all(config, args)).await
}

/// One database's failure does not keep the others from being uploaded.
async fn upload_all(mut config: Config, args: Once) -> Result<()> {
    let mut policy = None;
    for database in config.entries.iter_mut().map(Entry::template_mut) {
        policy = database.settings.maintenance.take();
    }
    config.final_sync.timeout = Duration::ZERO;
    let service = Service::start(config, SystemClock::shared()).await?;
    let daemon = service.daemon();
    let outcomes: Vec<_> = futures::stream::iter(daemon.statuses())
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

async fn upload(daemon: &Daemon, db: &Path, args: Once, policy: Option<Policy>) -> Result<()> {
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
