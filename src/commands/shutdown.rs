//! `shutdown`.

use std::path::PathBuf;
use std::process::ExitCode;

use base::{Result, printable};
use supervisor::sidecars::{Shutdown, SidecarLocks, shutdown};

use crate::checkout::DB_VAR;
use crate::output;
use crate::progress::Progress;

/// Sync a copy one last time, and stop its sidecar
///
/// A sidecar exits by itself five minutes after its last use; this is for when it must go now. It
/// waits for a write that is under way. With no sidecar running it does nothing, and succeeds.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar shutdown --db app.db")]
pub struct Args {
    /// This checkout's copy of the database
    #[arg(long, env = DB_VAR, hide_env_values = true, value_name = "PATH")]
    db: PathBuf,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let locks = SidecarLocks::of(&args.db)?;
    let progress = Progress::new("Uploading");
    let outcome = shutdown(&locks, &|done, total| progress.bytes(done, total)).await;
    drop(progress);
    let db = printable(&locks.copy.db().to_string_lossy());
    output::line(match outcome? {
        Shutdown::NotRunning => format!("No sidecar is running for {db}"),
        Shutdown::Stopped { pid, txid: None } => {
            format!("Stopped the sidecar of {db} (pid {pid}); another checkout has written since")
        }
        Shutdown::Stopped { pid, txid: Some(txid) } => {
            format!("Stopped the sidecar of {db} (pid {pid}) at TXID {txid}")
        }
    })?;
    Ok(ExitCode::SUCCESS)
}
