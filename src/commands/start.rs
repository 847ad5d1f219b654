//! `start`.

use std::path::PathBuf;
use std::process::ExitCode;

use base::Result;
use daemon::control::wire::Request;
use serde_json::json;

use crate::cli::{SocketArgs, database_path};

/// Make a running `replicate` resume a database that was stopped
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar start -socket /run/app/litestream.sock app.db")]
pub struct Args {
    #[command(flatten)]
    switch: Switch,
}

/// The arguments of `start` and `stop`.
#[derive(clap::Args)]
pub struct Switch {
    #[command(flatten)]
    socket: SocketArgs<30>,

    /// The database
    db_path: Option<PathBuf>,
}

impl Switch {
    pub async fn turn(self, command: &str, state: &str) -> Result<ExitCode> {
        let path = database_path(self.db_path.as_deref(), command)?;
        let outcome = self.socket.post(command, Request { path, ..Request::default() }).await?;
        self.socket.print(&json!({
            "status": outcome.status,
            "db_path": outcome.path,
            "state": state,
            "txid": outcome.txid.unwrap_or(0),
            "socket": self.socket.shown(),
        }))?;
        Ok(ExitCode::SUCCESS)
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    args.switch.turn("start", "running").await
}
