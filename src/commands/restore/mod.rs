//! `restore`.

mod all;
mod args;
mod destination;
mod goal;
mod one;
mod plan;

use std::path::Path;
use std::process::ExitCode;

use base::{Code, Error, Result};
use daemon::config::{Database, Replication};
use daemon::newest::{Choice, Stragglers, with_newest};
use store::Location;

use self::all::Reporting;
pub use self::args::Args;
use crate::cli::{Sources, explain_empty, note_empty};
use crate::logging;

pub async fn run(args: Args) -> Result<ExitCode> {
    if args.json || args.all || args.is_piped() {
        logging::to_stderr();
    }
    if args.all {
        let options = args.options_of_all()?;
        let how = Reporting { json: args.json, if_replica_exists: args.if_replica_exists };
        return all::run(args.config.load()?, options, how).await;
    }
    let source = args.source()?;
    let (places, outcome) = match args.config.resolve(source)? {
        Sources::Database(database) if args.wants_newest()? && database.replicas.len() > 1 => {
            let places = database.replicas.iter().map(|it| it.location.clone()).collect();
            (places, from_newest(&args, source, &database).await)
        }
        sources => {
            let from = sources.one(args.replica.as_deref())?;
            (vec![from.location.clone()], one::run(&args, source, from, Vec::new()).await)
        }
    };
    match outcome {
        Err(error) if error.has_code(Code::ReplicaEmpty) => on_empty(&args, &places, error).await,
        outcome => outcome,
    }
    .map(|()| ExitCode::SUCCESS)
}

async fn from_newest(args: &Args, source: &Path, database: &Database) -> Result<()> {
    let output = args.output.as_ref().unwrap_or(&database.settings.db);
    if destination::is_needless(args, output)? {
        return Ok(());
    }
    if !args.dry_run && !args.is_piped() {
        destination::check(args, output)?;
    }
    let attempt =
        |it: Replication, _, choice: Choice| one::run(args, source, it.into(), choice.passed_over);
    with_newest(database, &Stragglers::default(), Replication::replica, attempt).await
}

async fn on_empty(args: &Args, places: &[Location], error: Error) -> Result<()> {
    // As in Litestream, a dry run fails whatever the flag says.
    if args.if_replica_exists && !args.dry_run {
        tracing::info!("no matching backups found");
        for location in places {
            note_empty(location).await;
        }
        return Ok(());
    }
    let advice = "check the URL; `read` fetches what `write` has stored, and `restore -all` the databases of a `dir`";
    Err(match places {
        [only] if error.hint.is_none() => explain_empty(error, only, advice).await,
        _ => error,
    })
}
