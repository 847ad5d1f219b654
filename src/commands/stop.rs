//! `stop`.

use std::process::ExitCode;

use base::Result;

use super::start::Switch;

/// Make a running `replicate` upload a database's last commits and let go of it
///
/// The database stays listed, and `start` resumes it. If the upload fails, the database is stopped
/// all the same and the exit status is 1.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar stop -socket /run/app/litestream.sock app.db")]
pub struct Args {
    #[command(flatten)]
    switch: Switch,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    args.switch.turn("stop", "stopped").await
}
