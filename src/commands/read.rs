//! `read`.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use base::sys::process::exec;
use base::{Error, Result};
use serde_json::json;

use crate::checkout::DatastoreArgs;
use crate::output;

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

    /// Print the head, and whether the copy was restored and lost commits by that
    #[arg(long, conflicts_with = "command")]
    json: bool,

    /// What to run once the copy is current
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let opened = args.datastore.open()?;
    let turn = opened.read().await?;
    if args.json {
        let (head, caught_up) = turn.map(|turn| (turn.head, turn.caught_up)).unwrap_or_default();
        output::json(&json!({
            "lineage": head.as_ref().map(|head| head.fence),
            "txid": head.map(|head| head.txid.to_string()),
            "restored": caught_up.restored,
            "dropped": caught_up.dropped,
            "epoch": opened.checkout.copy.epoch(),
        }))?;
    }
    let Some((program, arguments)) = args.command.split_first() else {
        return Ok(ExitCode::SUCCESS);
    };
    // Nothing is left to release, so the command takes over this process, signals and all.
    let cause = exec(Command::new(program).args(arguments).envs(opened.variables()));
    Err(Error::failed(cause).during(format!("cannot run {}", program.display())))
}
