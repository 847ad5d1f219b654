//! `ltx`.

use std::path::PathBuf;
use std::process::ExitCode;

use base::Result;
use replica::{FileInfo, Level};
use serde_json::json;

use crate::cli::{ConfigArgs, missing_argument, note_empty};
use crate::output::{self, whole_seconds};

/// List the files of a replica
///
/// Level 0 holds what was captured, levels 1 to 8 what was compacted, and level 9 snapshots.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar ltx /path/to/db
  swamp-sidecar ltx -level all s3://bucket/app")]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,

    /// The level to list: 0 to 9, or all
    #[arg(long, default_value = "0", value_parser = levels)]
    level: Levels,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// A database in the config, or a replica
    #[arg(value_name = "DB_PATH|REPLICA_URL")]
    source: Option<PathBuf>,
}

#[derive(Clone, Copy)]
enum Levels {
    All,
    One(Level),
}

fn levels(text: &str) -> Result<Levels, &'static str> {
    if text == "all" {
        return Ok(Levels::All);
    }
    let number: i64 = text.parse().map_err(|_| "invalid level: must be 0-9 or \"all\"")?;
    let level = u8::try_from(number).ok().and_then(Level::new);
    level.map(Levels::One).ok_or("level must be between 0 and 9")
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let source = args.source.ok_or_else(|| {
        missing_argument("database path or replica URL required", "ltx /path/to/db")
    })?;
    let source = args.config.resolve(source)?;
    let catalog = source.replica.list().await?;
    if catalog.is_empty() {
        note_empty(&source.location).await;
    }
    let mut files: Vec<_> = match args.level {
        Levels::All => catalog.iter().collect(),
        Levels::One(level) => catalog.files(level).collect(),
    };
    files.sort_by_key(|file| file.id);

    if args.json {
        let item = |&FileInfo { id, size, time }| {
            json!({
                "level": id.level.get(),
                "min_txid": id.min.to_string(),
                "max_txid": id.max.to_string(),
                "size": size,
                "timestamp": whole_seconds(time),
            })
        };
        output::json(&files.into_iter().map(item).collect::<Vec<_>>())?;
    } else {
        let row = |&FileInfo { id, size, time }| {
            let (level, min, max) = (id.level.to_string(), id.min.to_string(), id.max.to_string());
            [level, min, max, size.to_string(), whole_seconds(time)]
        };
        let columns = ["level", "min_txid", "max_txid", "size", "created"];
        output::table(columns, files.into_iter().map(row))?;
    }
    Ok(ExitCode::SUCCESS)
}
