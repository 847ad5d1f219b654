//! `unregister`.

use std::path::PathBuf;
use std::process::ExitCode;

use base::{Result, printable};
use daemon::control::wire::Request;
use serde_json::json;

use crate::cli::{SocketArgs, database_path};
use crate::output;

/// Remove a database from a running `replicate`, after a final upload
///
/// The database and its replica stay as they are.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  swamp-sidecar unregister -socket /run/app/litestream.sock old.db"
)]
pub struct Args {
    #[command(flatten)]
    socket: SocketArgs<30>,

    /// Show the request without sending it
    #[arg(long)]
    dry_run: bool,

    /// The database
    db_path: Option<PathBuf>,
}

pub async fn run(Args { socket, dry_run, db_path }: Args) -> Result<ExitCode> {
    let path = database_path(db_path.as_deref(), "unregister")?;
    if dry_run {
        output::line("Dry run: unregister request preview")?;
        for (label, value) in [
            ("database", path.display().to_string()),
            ("socket", socket.shown()),
            ("timeout", format!("{}s", socket.timeout)),
        ] {
            output::line(format!("  {label}: {}", printable(&value)))?;
        }
        output::line("No unregister request was sent.")?;
        return Ok(ExitCode::SUCCESS);
    }
    let outcome = socket.post("unregister", Request { path, ..Request::default() }).await?;
    socket.print(&json!({
        "status": outcome.status,
        "db_path": outcome.path,
        "final_txid": outcome.txid.unwrap_or(0),
        "socket": socket.shown(),
    }))?;
    Ok(ExitCode::SUCCESS)
}
