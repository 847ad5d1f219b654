//! `list`.

use std::process::ExitCode;

use base::{Result, printable};
use daemon::control::wire::{Databases, Listed, ListedReplica};

use crate::cli::SocketArgs;
use crate::output::{self, whole_seconds};

/// List the databases of a running `replicate`, and when each was last in sync
///
/// A database whose commits are not reaching its replica is `stalled`, with the lag and the cause.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar list -socket /run/app/litestream.sock -json")]
pub struct Args {
    #[command(flatten)]
    socket: SocketArgs<10>,
}

pub async fn run(Args { socket }: Args) -> Result<ExitCode> {
    let listed: Databases<Listed> = socket.get("list").await?;
    if socket.json {
        output::json(&listed)?;
    } else if listed.databases.is_empty() {
        output::line("No databases configured")?;
    } else {
        for Listed { path, status, last_sync_at, stall, replicas } in listed.databases {
            let time = last_sync_at.map_or("never".into(), whole_seconds);
            let stall = stall.map(|cause| format!(" {cause}")).unwrap_or_default();
            output::line(printable(&format!("{path} [{status}] (last sync: {time}){stall}")))?;
            for ListedReplica { name, status, last_sync_at } in replicas {
                let time = last_sync_at.map_or("never".into(), whole_seconds);
                output::line(printable(&format!(
                    "  replica {name} [{status}] (last sync: {time})"
                )))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
