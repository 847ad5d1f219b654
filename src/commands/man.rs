//! `man`.

use std::path::PathBuf;
use std::process::ExitCode;

use base::{Context, Result};

/// Write a man page for every command into a folder
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar man ~/.local/share/man/man1")]
pub struct Args {
    /// The folder, which is created if need be
    dir: PathBuf,
}

pub fn run(Args { dir }: Args) -> Result<ExitCode> {
    std::fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(super::public_definition(), &dir))
        .during(|| format!("write man pages to {}", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
