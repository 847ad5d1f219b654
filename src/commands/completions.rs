//! `completions`.

use std::process::ExitCode;

use base::Result;
use clap_complete::Shell;

use crate::{cli, output};

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar completions bash > swamp-sidecar.bash")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::public_definition(), cli::PROGRAM, &mut script);
    output::bytes(&script)?;
    Ok(ExitCode::SUCCESS)
}
