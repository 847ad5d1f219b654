//! `lineage export`, `lineage choose` and `lineage drop`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use base::clock::SystemClock;
use base::{Result, printable};
use commit_log::contents_of;
use datastore::operate::{self, Chosen};
use datastore::{Datastore, Events, Fence};
use supervisor::identity::ThisMachine;

use crate::checkout::{ReplicaArg, Screen};
use crate::output;

/// Recover from a fork, or adopt a datastore that was moved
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
    #[command(after_help = "Examples:
  swamp-sidecar lineage export 2 --replica s3://acme/team -o other-side.db")]
    Export {
        #[command(flatten)]
        target: Target,

        /// The file to create [default: lineage-N.db]
        #[arg(short, long, value_name = "PATH")]
        output: Option<PathBuf>,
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
        Action::Export { target, output } => export(target, output).await?,
        Action::Choose(target) => choose(target).await?,
        Action::Drop(Target { lineage, replica }) => {
            operate::drop_kept(&replica.open()?, lineage).await?;
            format!("Dropped lineage {lineage}")
        }
    };
    output::line(report)?;
    Ok(ExitCode::SUCCESS)
}

fn on_screen() -> Events {
    let screen = Screen::default();
    Arc::new(move |event| screen.show(event))
}

async fn export(Target { lineage, replica }: Target, output: Option<PathBuf>) -> Result<String> {
    let path = output.unwrap_or_else(|| format!("lineage-{lineage}.db").into());
    let txid = operate::export(&replica.open()?, contents_of, lineage, &path, &on_screen()).await?;
    Ok(printable(&format!("Exported lineage {lineage} at TXID {txid} to {}", path.display())))
}

async fn choose(Target { lineage, replica }: Target) -> Result<String> {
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
        operate::choose(&datastore, contents_of, lineage, &machine, &on_screen()).await?;
    let mut report = match current == lineage {
        true => format!("Lineage {lineage} goes on"),
        false => format!("Lineage {lineage} goes on as lineage {current}"),
    };
    for fence in kept {
        report += &format!("\nLineage {fence} is kept until `swamp-sidecar lineage drop {fence}`");
    }
    Ok(report)
}
