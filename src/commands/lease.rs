//! `lease release`.

use std::process::ExitCode;

use base::Result;

use crate::checkout::ReplicaArg;
use crate::output;

/// Free a datastore's writer lease
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

const EXAMPLE: &str = "Examples:
  swamp-sidecar lease release --replica s3://acme/team";

#[derive(clap::Subcommand)]
enum Action {
    /// Release the lease on its holder's behalf
    ///
    /// No acknowledged write is at risk. A holder that is still running acknowledges nothing more,
    /// and stops its command at its next renewal.
    #[command(after_help = EXAMPLE)]
    Release(ReplicaArg),
}

pub async fn run(Args { action: Action::Release(replica) }: Args) -> Result<ExitCode> {
    let datastore = replica.open()?;
    datastore::marker::read(&datastore).await?;
    match datastore::lease::force_release(&datastore).await? {
        Some(lease) => output::line(format!("Released the lease of {lease}"))?,
        None => output::line("Nobody holds the lease")?,
    }
    Ok(ExitCode::SUCCESS)
}
