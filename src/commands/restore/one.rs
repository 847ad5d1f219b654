//! Restoring one database from one replica.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base::clock::{Clock, SystemClock, blocking};
use base::sys::signal::Signals;
use base::{Code, Error, Result};
use daemon::newest::Choice;
use datastore::history::cut_to_point;
use engine::restore::{self, Request, Restored, Target};
use replica::Replica;
use serde_json::json;

use super::args::Args;
use super::goal::{self, Goal};
use super::{destination, plan};
use crate::cli::Source;
use crate::output;
use crate::progress::Progress;

pub async fn run(args: &Args, source: &Path, from: Source, passed_over: Vec<String>) -> Result<()> {
    let Source { replica, location, database } = from;
    let (name, settings) = database.map_or((None, None), |it| (it.name, Some(it.settings)));
    let output = args.output.as_ref().or(settings.as_ref().map(|settings| &settings.db));
    let output = output.expect("a URL needs -o");
    if destination::is_needless(args, output)? {
        return Ok(());
    }
    let goal = goal::find(args, &location, replica).await?;
    if args.dry_run {
        return plan::run(args.json, source, output, &goal).await;
    }
    // For standard output, the database is built beside a name that is never created.
    let unused = std::env::temp_dir().join(SystemClock.uuid());
    let output = if args.is_piped() { &unused } else { output };
    destination::check(args, output)?;

    let progress = Progress::new("Restoring");
    let mut request = Request {
        target: goal.target,
        pick: goal.pick,
        // `full` does as much, and `none` takes a database that was damaged at its source.
        checks_generation: matches!(args.integrity_check.as_deref(), None | Some("quick")),
        is_earlier: goal.is_earlier,
        remember: args.follow,
        parallelism: args.requests(),
        progress: Some(Arc::new(move |done, total| progress.bytes(done, total))),
        ..Request::new(output)
    };
    // The config's own database will be replicated next, and its state folder saves an upload.
    if let Some(settings) = &settings
        && std::path::absolute(output)? == settings.db
    {
        (request.state_dir, request.remember) = (settings.state_dir.clone(), true);
    }
    let (started, choice) = (Instant::now(), Choice { replica: name, passed_over });
    let outcome = match args.follow {
        true => follow(args, &goal.replica, request).await,
        false => (restore_once(args, &goal, request).await)
            .and_then(|reached| report(args, &goal, output, &reached, choice, started.elapsed())),
    };
    match outcome {
        Err(error) if args.if_db_not_exists && error.has_code(Code::OutputExists) => {
            tracing::info!("database already exists, skipping");
            Ok(())
        }
        outcome => outcome,
    }
}

async fn follow(args: &Args, replica: &Replica, request: Request) -> Result<()> {
    let (clock, mut signals) = (SystemClock::shared(), Signals::listen()?);
    let interval = Some(args.follow_interval).filter(|interval| !interval.is_zero());
    let interval = interval.unwrap_or(Duration::from_secs(1));
    let stop = async {
        signals.next().await;
    };
    let integrity = args.integrity()?;
    engine::follow::follow(replica, request, interval, integrity, args.force, &clock, stop).await
}

async fn restore_once(args: &Args, goal: &Goal, request: Request) -> Result<Restored> {
    let (clock, mut signals) = (SystemClock::shared(), Signals::listen()?);
    let prepare = async {
        let mut prepared = restore::prepare(&goal.replica, request, &clock).await?;
        if let Some(depth) = args.integrity()?
            && prepared.check_integrity(depth).await?
        {
            let replica = goal.replica.store.backend().name();
            tracing::info!(replica, "post-restore integrity check passed");
        }
        if let Some(head) = goal.head {
            cut_to_point(&mut prepared, commit_log::contents_of, head, clock.now()).await?;
        }
        Result::<_>::Ok(prepared)
    };
    let prepared = tokio::select! {
        biased;
        prepared = prepare => prepared?,
        _ = signals.next() => return Err(Error::failed("interrupted")),
    };
    if args.is_piped() {
        let (reached, file) = (prepared.reached(), prepared.into_file().await?);
        signals.unless_interrupted(blocking(move || send_to_stdout(file))).await?;
        return Ok(reached);
    }
    let install = async {
        if args.replaces() { prepared.overwrite().await } else { prepared.create().await }
    };
    // An error must mean that nothing has changed, so it takes a second signal to stop this.
    signals.unless_repeated(install).await
}

fn send_to_stdout(mut file: File) -> Result<()> {
    let mut buffer = vec![0; 1 << 20];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(()),
            length => output::bytes(&buffer[..length])?,
        }
    }
}

fn report(
    args: &Args,
    goal: &Goal,
    db: &Path,
    reached: &Restored,
    choice: Choice,
    took: Duration,
) -> Result<()> {
    if let Some(kept) = &reached.kept {
        output::note(format!(
            "The old database may hold commits that the replica lacks. It is kept as {}",
            base::printable(&kept.to_string_lossy())
        ));
    }
    if let Some(place) = reached.place {
        output::note(format!(
            "Restored {place} of Litestream 0.3, uploaded at {:.0}",
            reached.time
        ));
    } else if let Target::Time(_) = goal.target {
        output::note(format!("Restored TXID {}, captured at {}", reached.txid, reached.time));
    }
    if !args.json {
        return Ok(());
    }
    let mut result = json!({
        "db_path": db.to_string_lossy(),
        "replica": goal.replica.store.backend().name(),
        "txid": if reached.place.is_some() { String::new() } else { reached.txid.to_string() },
        "duration_ms": took.as_millis() as u64,
        "integrity_check": args.integrity_check.as_deref().unwrap_or("none"),
    });
    if let Some(place) = reached.place {
        result["generation"] = place.generation.to_string().into();
        result["index"] = format!("{:08x}", place.at.index).into();
    }
    if let Some(name) = choice.replica {
        result["replica_name"] = name.into();
        result["passed_over"] = choice.passed_over.into();
    }
    if let Some(kept) = &reached.kept {
        result["kept_path"] = kept.to_string_lossy().into();
    }
    output::json(&result)
}
