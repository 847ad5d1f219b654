//! `read`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use base::sys::process::exec;
use base::{Error, Result};

use crate::checkout::DatastoreArgs;

/// Bring this checkout's copy up to date, then run a command
///
/// The copy then holds every write that was acknowledged before the read began. It takes no lease,
/// starts no sidecar and writes nothing to the datastore, so read-only credentials will do. The exit
/// status is COMMAND's.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar read --db app.db --replica s3://acme/team -- sqlite3 app.db 'select * from t'
  swamp-sidecar read --db app.db --replica /mnt/shared/team")]
pub struct Args {
    #[command(flatten)]
    datastore: DatastoreArgs,

    /// What to run once the copy is current
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let opened = args.datastore.open()?;
    opened.read().await?;
    let Some((program, arguments)) = args.command.split_first() else {
        return Ok(ExitCode::SUCCESS);
    };
    // Nothing is left to release, so the command takes over this process, signals and all.
    let cause = exec(Command::new(program).args(arguments).envs(opened.variables()));
    Err(Error::failed(cause).during(format!("cannot run {}", program.display())))
}
