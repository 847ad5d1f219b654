//! `info`.

use std::process::ExitCode;
use std::time::Duration;

use base::{Result, printable};
use daemon::config::format_duration;
use daemon::control::wire::Info;

use crate::cli::SocketArgs;
use crate::output::{self, whole_seconds};

/// Show the pid, uptime and number of databases of a running `replicate`
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar info -socket /run/app/litestream.sock")]
pub struct Args {
    #[command(flatten)]
    socket: SocketArgs<10>,
}

pub async fn run(Args { socket }: Args) -> Result<ExitCode> {
    let info: Info = socket.get("info").await?;
    if socket.json {
        output::json(&info)?;
        return Ok(ExitCode::SUCCESS);
    }
    output::line(format!("Litestream {}", printable(&info.version)))?;
    for (label, value) in [
        ("PID:", info.pid.to_string()),
        ("Uptime:", format_duration(Duration::from_secs(info.uptime_seconds))),
        ("Started at:", whole_seconds(info.started_at)),
        ("Databases:", info.database_count.to_string()),
    ] {
        output::line(format!("  {label:12}{value}"))?;
    }
    Ok(ExitCode::SUCCESS)
}
