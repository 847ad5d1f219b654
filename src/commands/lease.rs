//! `lease release`.

use std::process::ExitCode;

use base::{Code, Result};
use supervisor::failover::place;

use crate::checkout::ReplicaArg;
use crate::output;

/// Free the lease of a datastore, or of a replica under `replicate -lease`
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
    let mut datastore = replica.open()?;
    if let Err(error) = datastore::marker::read(&datastore).await {
        let is_plain = error.has_code(Code::NotADatastore);
        let found = if is_plain { place::find(&replica.location()?).await? } else { None };
        datastore = found.ok_or(error)?;
    }
    match datastore::lease::force_release(&datastore).await? {
        Some(lease) => output::line(format!("Released the lease of {lease}"))?,
        None => output::line("Nobody holds the lease")?,
    }
    Ok(ExitCode::SUCCESS)
}
