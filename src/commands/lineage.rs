//! `lineage export`, `lineage choose` and `lineage drop`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use base::clock::SystemClock;
use base::{Result, printable};
use commit_log::contents_of;
use datastore::operate::{Chosen, Operator};
use datastore::{Datastore, Fence};
use supervisor::identity::ThisMachine;

use crate::checkout::{ReplicaArg, Screen};
use crate::interruption::Interruption;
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
    };
    output::line(report).map(|()| ExitCode::SUCCESS)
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
