//! `register`.

use std::path::PathBuf;
use std::process::ExitCode;

use base::Result;
use daemon::control::wire::Request;
use serde_json::json;
use store::encryption::IDENTITY_VAR;

use crate::cli::{SocketArgs, database_path, missing_argument};
use crate::output;

const EXAMPLE: &str = "register -replica s3://bucket/prefix";

/// Add a database to a running `replicate`
///
/// It gets the default settings, and is forgotten when `replicate` exits. It is encrypted only if
/// that `replicate` has keys at the top level of its config, or in its own flags or environment.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  swamp-sidecar register -socket /run/app/litestream.sock -replica s3://bucket/new new.db")]
pub struct Args {
    #[command(flatten)]
    socket: SocketArgs<30>,

    /// Where to replicate the database
    #[arg(long, value_name = "URL")]
    replica: Option<String>,

    /// The database
    db_path: Option<PathBuf>,
}

pub async fn run(Args { socket, replica, db_path }: Args) -> Result<ExitCode> {
    let path = database_path(db_path.as_deref(), EXAMPLE)?;
    let missing = || missing_argument("-replica is required", &format!("{EXAMPLE} /path/to/db"));
    let replica = replica.ok_or_else(missing)?;
    let request = Request { path, replica_url: replica.clone(), ..Request::default() };
    let outcome = socket.post("register", request).await?;
    if std::env::var_os(IDENTITY_VAR).is_some() {
        output::note(format!(
            "Note: {IDENTITY_VAR} is not passed on; the replica gets the keys that `replicate` has, if any"
        ));
    }
    socket.print(&json!({
        "status": if socket.json { outcome.status } else { outcome.status.replace('_', " ") },
        "db_path": outcome.path,
        "replica": base::redact(&replica),
        "socket": socket.shown(),
    }))?;
    Ok(ExitCode::SUCCESS)
}
