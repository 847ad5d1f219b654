//! `version`.

use std::env::consts::{ARCH, OS};
use std::process::ExitCode;

use base::Result;
use daemon::control::LITESTREAM_VERSION;

use crate::cli::PROGRAM;
use crate::output;

/// Print the release of Litestream that this program stands in for
///
/// With -verbose, also this program's own version, as `swamp-sidecar --version` prints it.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar version -verbose")]
pub struct Args {
    /// Also print this program's version, SQLite's, and the platform
    #[arg(long)]
    verbose: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    if !args.verbose {
        output::line(LITESTREAM_VERSION)?;
        return Ok(ExitCode::SUCCESS);
    }
    // Scripts know platforms by Go's names.
    let platform = format!("{OS}/{ARCH}")
        .replace("macos", "darwin")
        .replace("x86_64", "amd64")
        .replace("aarch64", "arm64");
    for (label, value) in [
        ("Version:", LITESTREAM_VERSION),
        ("Program:", &format!("{PROGRAM} {}", env!("CARGO_PKG_VERSION"))),
        ("SQLite:", rusqlite::version()),
        ("OS/Arch:", &platform),
    ] {
        output::line(format!("{label:13}{value}"))?;
    }
    Ok(ExitCode::SUCCESS)
}
