//! `__swamp_v3_replication_supervisor`.

use std::process::ExitCode;

use base::sys::signal::Signals;
use base::{Error, Kind, Result};
use supervisor::process;
use supervisor::sidecars::Arguments;
use tracing::Level;

use crate::logging;

/// The sidecar of one copy, which `write` or swamp starts
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// swamp's keys and values. A newer swamp may add some, so clap must not judge them.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    pairs: Vec<String>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let arguments = Arguments::parse(&args.pairs)?;
    let mut signals = Signals::listen()?;
    let signalled = async {
        signals.next().await;
    };
    let ended =
        process::run(arguments, |log| logging::to_writer(log, Level::INFO), signalled).await;
    // swamp expects exit status 1 for every failure.
    ended.map(|()| ExitCode::SUCCESS).map_err(|error| Error { kind: Kind::Failed, ..error })
}
