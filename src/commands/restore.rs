//! `restore`.

use std::process::ExitCode;

use sidecar::Result;

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_args: Args) -> Result<ExitCode> {
    todo!()
}
