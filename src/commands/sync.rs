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
/// After exit status 0 with -wait, each replica that is waited for restores every earlier commit.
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

    /// Sync only this one of the database's replicas, even if it is not waited for
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,

    /// The database
    db_path: Option<PathBuf>,
}

pub async fn run(Args { socket, wait, replica, db_path }: Args) -> Result<ExitCode> {
    let path = database_path(db_path.as_deref(), "sync")?;
    let start = Instant::now();
    let request =
        Request { path, wait, replica: replica.unwrap_or_default(), ..Request::default() };
    let outcome = socket.post("sync", request).await?;
    let mut fields = json!({ "db_path": outcome.path, "txid": outcome.txid.unwrap_or(0) });
    if wait {
        fields["replica_txid"] = outcome.replicated_txid.unwrap_or(0).into();
    }
    if !outcome.replicas.is_empty() {
        fields["replicas"] = json!(outcome.replicas);
    }
    fields["duration_ms"] = (start.elapsed().as_millis() as u64).into();
    socket.print(&fields)?;
    Ok(ExitCode::SUCCESS)
}
