//! `ltx`.

use std::path::PathBuf;
use std::process::ExitCode;

use base::Result;
use daemon::config::about;
use futures::future::join_all;
use replica::{FileInfo, Level};
use serde_json::json;

use crate::cli::{ConfigArgs, Source, missing_argument, note_empty};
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
    pub config: ConfigArgs,

    /// The level to list: 0 to 9, or all
    #[arg(long, default_value = "0", value_parser = levels)]
    level: Levels,

    /// List only this one of the database's replicas [default: each]
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,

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
    let sources = args.config.resolve(source)?.each(args.replica.as_deref())?;
    let listings = join_all(sources.iter().map(|source| list(source, args.level))).await;
    let (mut files, mut failures) = (Vec::new(), Vec::new());
    for (source, listing) in sources.iter().zip(listings) {
        let name = source.database.as_ref().and_then(|it| it.name.as_deref());
        match listing {
            Ok(listed) => files.extend(listed.into_iter().map(|file| (name, file))),
            Err(error) => failures.push(about(name, error)),
        }
    }
    if failures.len() < sources.len() {
        print(&files, args.json, sources.len() > 1)?;
    }
    output::last_of(failures).map(|()| ExitCode::SUCCESS)
}

async fn list(source: &Source, levels: Levels) -> Result<Vec<FileInfo>> {
    let (catalog, generations) = source.replica.list_with_generations().await?;
    if let Some(written) = generations.written() {
        output::note(format!(
            "Note: {} has files of Litestream 0.3, the last from {written:.0}, which are not listed here. `restore -dry-run` shows which a restore takes",
            source.location
        ));
    } else if catalog.is_empty() {
        note_empty(&source.location).await;
    }
    let mut files: Vec<_> = match levels {
        Levels::All => catalog.iter().copied().collect(),
        Levels::One(level) => catalog.files(level).copied().collect(),
    };
    files.sort_by_key(|file| file.id);
    Ok(files)
}

fn print(files: &[(Option<&str>, FileInfo)], json: bool, is_of_several: bool) -> Result<()> {
    if json {
        let item = |&(name, FileInfo { id, size, time }): &(Option<&str>, _)| {
            let mut item = json!({
                "level": id.level.get(),
                "min_txid": id.min.to_string(),
                "max_txid": id.max.to_string(),
                "size": size,
                "timestamp": whole_seconds(time),
            });
            name.iter().for_each(|name| item["replica"] = json!(name));
            item
        };
        return output::json(&files.iter().map(item).collect::<Vec<_>>());
    }
    let row = |&(name, FileInfo { id, size, time }): &(Option<&str>, _)| {
        let (level, min, max) = (id.level.to_string(), id.min.to_string(), id.max.to_string());
        [name.unwrap_or_default().into(), level, min, max, size.to_string(), whole_seconds(time)]
    };
    let (columns, rows) =
        (["replica", "level", "min_txid", "max_txid", "size", "created"], files.iter().map(row));
    if is_of_several {
        return output::table(columns, rows);
    }
    let [_, columns @ ..] = columns;
    output::table(columns, rows.map(|[_, cells @ ..]| cells))
}
