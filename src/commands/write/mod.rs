//! `write`: a turn around a command, or one held for a caller on standard input.

mod child;
mod stdio;

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use base::Result;

use crate::checkout::WriterArgs;
use crate::interruption::Interruption;

/// Take the datastore's lease, run a command, and replicate what it commits
///
/// The copy is brought up to date first, or created. Exit status 0 means that every commit is in the
/// datastore and that other checkouts will read it; what a failing COMMAND committed is replicated
/// too, and a long turn publishes as it goes, unless it is --all-or-nothing. The exit status is COMMAND's, unless the turn itself
/// fails: 75 then means "try again".
///
/// COMMAND gets SWAMP_SIDECAR_DB, SWAMP_SIDECAR_REPLICA and SWAMP_SIDECAR_FENCE. A swamp-sidecar
/// command that it runs on the same copy joins the turn.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar write --db app.db --replica s3://acme/team -- sqlite3 app.db 'delete from t'
  swamp-sidecar write --db app.db --replica s3://acme/team --all-or-nothing -- ./migrate
  swamp-sidecar write --db app.db --replica /mnt/shared/team --stdio")]
pub struct Args {
    #[command(flatten)]
    writer: WriterArgs,

    /// Hold the turn until standard input ends, and confirm on request, in JSON lines
    #[arg(long, conflicts_with = "command")]
    stdio: bool,

    /// With --stdio: print a notice at each new fence, and take the lease again if it is lost
    #[arg(long, requires = "stdio", conflicts_with = "command")]
    serve: bool,

    /// With --stdio: wait for the lease however long, and keep the copy current meanwhile
    #[arg(long, requires = "stdio", conflicts_with_all = ["command", "lease_wait", "new_datastore"])]
    standby: bool,

    /// Publish nothing unless COMMAND succeeds; if it fails or is killed, the copy goes back
    #[arg(long, conflicts_with = "stdio")]
    all_or_nothing: bool,

    /// What to run during the turn
    #[arg(last = true, value_name = "COMMAND", required_unless_present = "stdio")]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let mut interruption = Interruption::listen()?;
    let outcome = match args.command.split_first() {
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            child::run(command, &args.writer.open()?, args.all_or_nothing, &mut interruption).await
        }
        None => stdio::hold(&args, &mut interruption).await,
    };
    interruption.conclude(outcome)
}
