//! `databases`.

use std::process::ExitCode;

use base::Result;
use daemon::config::Database;
use serde_json::json;

use crate::cli::ConfigArgs;
use crate::output;

/// List the databases in a config file, and the type of each replica
///
/// Several replicas are listed by their names. A `dir` entry is listed as the databases that are in it now.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar databases -config litestream.yml -json")]
pub struct Args {
    #[command(flatten)]
    pub config: ConfigArgs,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let row = |Database { settings, replicas, .. }| {
        let names = match &replicas[..] {
            [only] => vec![only.location.backend().name()],
            several => several.iter().map(|it| &*it.name).collect(),
        };
        [settings.db.display().to_string(), names.join(",")]
    };
    let rows = args.config.load()?.databases().into_iter().map(row);
    if args.json {
        let items = rows.map(|[path, replica]| json!({ "path": path, "replica": replica }));
        output::json(&items.collect::<Vec<_>>())?;
    } else {
        output::table(["path", "replica"], rows)?;
    }
    Ok(ExitCode::SUCCESS)
}
