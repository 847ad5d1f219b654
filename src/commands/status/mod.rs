//! `status`.

pub mod table;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;

use base::Result;
use daemon::inspect;
use supervisor::sidecars::SidecarLocks;
use supervisor::status::{Report, copies_with_a_sidecar};

use crate::checkout::{DB_VAR, REPLICA_VAR, ReplicaArg};
use crate::cli::ConfigArgs;
use crate::output;

/// Show whether the data is safe, and what to do if it is not
///
/// It changes nothing. The exit status is 1 if there is a problem.
///
/// With none of --db, --replica and --all it prints Litestream's table if a Litestream config is
/// given or exists. Otherwise it goes by SWAMP_SIDECAR_DB and SWAMP_SIDECAR_REPLICA, or shows all.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar status --db app.db
  swamp-sidecar status --replica s3://acme/team --json
  swamp-sidecar status -config /etc/litestream.yml")]
pub struct Args {
    /// A copy, or a database that `replicate` has: its sidecar, its TXIDs and its last check
    #[arg(long, value_name = "PATH", conflicts_with_all = ["all", "config", "db_path"])]
    db: Option<PathBuf>,

    /// A replica, for its newest state, or a datastore, for its lease and its lineages
    #[arg(long, value_name = "URL", conflicts_with = "config")]
    replica: Option<String>,

    /// Every sidecar of this user
    #[arg(long, conflicts_with_all = ["config", "db_path"])]
    all: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    litestream: ConfigArgs,

    /// One database of the Litestream config; with no config, the same as --db
    db_path: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let Args { mut db, mut replica, all, json, litestream, db_path } = args;
    if db.is_none() && replica.is_none() && !all {
        if litestream.is_present() {
            return table::print(&litestream, db_path.as_deref(), json).await;
        }
        if db_path.is_none() {
            let inherited = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
            (db, replica) = (inherited(DB_VAR).map(Into::into), inherited(REPLICA_VAR));
        }
    }
    let db = db.or(db_path);
    let config = db.as_ref().and_then(|_| litestream.load_quietly().ok());
    let state_dir = db.as_ref().map(|db| inspect::state_dir_of(db, config.as_ref()));
    let copies = match db {
        Some(db) => vec![SidecarLocks::of(&db)?],
        None if all || replica.is_none() => copies_with_a_sidecar()?,
        None => Vec::new(),
    };
    let replica = replica.map(|replica| ReplicaArg { replica });
    let datastore = replica.as_ref().map(ReplicaArg::open).transpose()?;
    let mut report = Report::gather(&copies, state_dir.as_ref(), datastore.as_ref()).await;
    if let Some(replica) = replica {
        report.look_for_a_plain_replica(&replica.location()?).await?;
    }
    if json {
        output::json(&report)?;
    } else {
        output::bytes(text::render(&report).as_bytes())?;
    }
    Ok(if report.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
