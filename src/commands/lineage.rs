//! `lineage export`, `lineage choose`, `lineage drop` and `lineage retention`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use base::clock::SystemClock;
use base::{Code, Error, Result, printable};
use commit_log::contents_of;
use daemon::config::{format_duration, parse_duration};
use datastore::history::{Retention, set_retention};
use datastore::operate::{Chosen, Operator};
use datastore::{Datastore, Fence, marker};
use supervisor::identity::ThisMachine;

use crate::checkout::{ReplicaArg, Screen};
use crate::interruption::Interruption;
use crate::output;

const DAY: Duration = Duration::from_hours(24);

/// Recover from a fork, adopt a datastore that was moved, or set how long its history stays
///
/// A lineage is one unbroken history. `status --replica URL` lists them by number.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar lineage export 2 --replica s3://acme/team -o other-side.db
  swamp-sidecar lineage choose 5 --replica s3://acme/team
  swamp-sidecar lineage drop 2 --replica s3://acme/team")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Restore a lineage's head to a new file; the datastore is not changed
    ///
    /// A lineage that has no head, or was kept for uploads that were never published, is restored
    /// to its newest upload.
    #[command(after_help = "Examples:
  swamp-sidecar lineage export 2 --replica s3://acme/team -o other-side.db")]
    Export {
        #[command(flatten)]
        target: Target,

        /// The file to create [default: lineage-N.db]
        #[arg(short, long, value_name = "PATH")]
        output: Option<PathBuf>,

        /// Restore the newest upload, also if no head covers it
        #[arg(long)]
        unpublished: bool,
    },
    /// Go on from a lineage, and mark the others kept
    ///
    /// Every checkout moves to it at its next read or write. A kept lineage stays until it is
    /// dropped. This also adopts a datastore that was moved to another folder or bucket.
    #[command(after_help = "Examples:
  swamp-sidecar lineage choose 5 --replica s3://acme/team")]
    Choose(Target),
    /// Delete a kept lineage for good
    #[command(after_help = "Examples:
  swamp-sidecar lineage drop 2 --replica s3://acme/team")]
    Drop(Target),
    /// Show or set how long the datastore keeps its history
    ///
    /// The setting is stored in the datastore, and holds for every checkout. A shorter one deletes
    /// points at once; tags stay. With both times 0, no history is kept.
    #[command(after_help = "Examples:
  swamp-sidecar lineage retention --replica s3://acme/team
  swamp-sidecar lineage retention --all 48h --hourly 30d --replica s3://acme/team")]
    Retention {
        /// How long every published head stays [at first: 24h]
        #[arg(long, value_name = "DURATION", value_parser = parse_days)]
        all: Option<Duration>,

        /// How long the last head of each hour stays [at first: 7d]
        #[arg(long, value_name = "DURATION", value_parser = parse_days)]
        hourly: Option<Duration>,

        #[command(flatten)]
        replica: ReplicaArg,
    },
}

#[derive(clap::Args)]
struct Target {
    /// The lineage's number
    #[arg(value_name = "N")]
    lineage: Fence,

    #[command(flatten)]
    replica: ReplicaArg,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let report = match args.action {
        Action::Export { target: Target { lineage, replica }, output, unpublished } => {
            let path = output.unwrap_or_else(|| format!("lineage-{lineage}.db").into());
            let txid = operator(replica.open()?).export(lineage, unpublished, &path).await?;
            printable(&format!("Exported lineage {lineage} at TXID {txid} to {}", path.display()))
        }
        Action::Choose(target) => {
            let mut interruption = Interruption::listen()?;
            let outcome = choose(target, &mut interruption).await.and_then(output::line);
            return interruption.conclude(outcome.map(|()| ExitCode::SUCCESS));
        }
        Action::Drop(Target { lineage, replica }) => {
            operator(replica.open()?).drop_kept(lineage).await?;
            format!("Dropped lineage {lineage}")
        }
        Action::Retention { all, hourly, replica } => {
            retention(&replica.open()?, all, hourly).await?
        }
    };
    output::line(report).map(|()| ExitCode::SUCCESS)
}

async fn retention(
    datastore: &Datastore,
    all: Option<Duration>,
    hourly: Option<Duration>,
) -> Result<String> {
    if marker::read(datastore).await?.is_none() {
        let message = format!("there is no datastore at {}", datastore.root());
        return Err(Error::of(Code::DatastoreMissing, message).with_hint("check --replica"));
    }
    // Giving both mends a setting that cannot be read.
    let old = match all.and(hourly) {
        Some(_) => Retention::default(),
        None => Retention::read(datastore).await?,
    };
    let new = Retention { all: all.unwrap_or(old.all), hourly: hourly.unwrap_or(old.hourly) };
    if all.or(hourly).is_some() {
        set_retention(datastore, new).await?;
    }
    let [all, hourly] = [new.all, new.hourly].map(format_days);
    Ok(match new {
        _ if new.is_off() => "No history is kept".into(),
        _ if new.hourly <= new.all => format!("Every head stays for {all}"),
        _ => format!("Every head stays for {all}, and the last of each hour for {hourly}"),
    })
}

/// A duration that may begin with whole days, as `7d` or `1d12h`.
fn parse_days(text: &str) -> Result<Duration> {
    let (days, rest) = text.trim().split_once('d').unwrap_or(("0", text.trim()));
    let rest = if rest.is_empty() && text.contains('d') { "0" } else { rest };
    match (days.parse::<u16>(), parse_duration(rest)) {
        (Ok(days), Ok(rest)) => Ok(DAY * days.into() + rest),
        _ => Err(Error::usage("expected a duration such as 90m, 48h or 7d")),
    }
}

fn format_days(duration: Duration) -> String {
    let hours = duration.as_secs() / 3600;
    match hours {
        _ if hours == 0 || duration != Duration::from_hours(hours) => format_duration(duration),
        48.. if hours.is_multiple_of(24) => format!("{}d", hours / 24),
        _ => format!("{hours}h"),
    }
}

fn operator(datastore: Datastore) -> Operator {
    let screen = Screen::default();
    Operator { datastore, contents_of, events: Arc::new(move |event| screen.show(event)) }
}

async fn choose(
    Target { lineage, replica }: Target,
    interruption: &mut Interruption,
) -> Result<String> {
    let mut location = replica.location()?;
    if location.local_path().is_some() {
        // New files get the mode that the lineage's own have.
        let source = replica.open()?.replica(lineage);
        let files = source.store.list(&source.prefix).await?;
        if let Some(model) = files.first().map(|file| location.path().join(&file.key)) {
            location = location.like(model);
        }
    }
    let datastore = Datastore::open(&location, SystemClock::shared())?;
    // No checkout is involved, so there is no record of a writer to find.
    let machine = ThisMachine::new(Path::new("/"));
    let Chosen { current, kept } =
        operator(datastore).choose(lineage, &machine, interruption.cancelled()).await?;
    let mut report = match current == lineage {
        true => format!("Lineage {lineage} goes on"),
        false => format!("Lineage {lineage} goes on as lineage {current}"),
    };
    for fence in kept {
        report += &format!("\nLineage {fence} is kept until `swamp-sidecar lineage drop {fence}`");
    }
    Ok(report)
}
