//! `sync`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use base::Result;
use daemon::control::wire::Request;
use serde_json::json;

use crate::cli::{SocketArgs, database_path};

/// Make a running `replicate` upload a database's commits now
///
/// After exit status 0 with -wait, the replica restores every earlier commit.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  swamp-sidecar sync -wait -socket /run/app/litestream.sock app.db"
)]
pub struct Args {
    #[command(flatten)]
    socket: SocketArgs<30>,

    /// Wait for the upload, and print the replica's TXID
    #[arg(long)]
    wait: bool,

    /// The database
    db_path: Option<PathBuf>,
}

pub async fn run(Args { socket, wait, db_path }: Args) -> Result<ExitCode> {
    let path = database_path(db_path.as_deref(), "sync")?;
    let start = Instant::now();
    let outcome = socket.post("sync", Request { path, wait, ..Request::default() }).await?;
    let mut fields = json!({ "db_path": outcome.path, "txid": outcome.txid.unwrap_or(0) });
    if wait {
        fields["replica_txid"] = outcome.replicated_txid.unwrap_or(0).into();
    }
    fields["duration_ms"] = (start.elapsed().as_millis() as u64).into();
    socket.print(&fields)?;
    Ok(ExitCode::SUCCESS)
}
