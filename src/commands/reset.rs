//! `reset`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use base::{Context, Error, Result, printable};
use engine::state_dir::StateDir;

use crate::cli::{ConfigArgs, database_path};
use crate::output;

/// Forget what is cached locally about a database's replica
///
/// The database and the replica stay as they are. The cache is checked at every start, so this is
/// never needed to recover. A config is read only if -config names it.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  swamp-sidecar reset -dry-run app.db")]
pub struct Args {
    #[command(flatten)]
    pub config: ConfigArgs,

    /// Show what would be removed
    #[arg(long)]
    dry_run: bool,

    /// The database
    db_path: Option<PathBuf>,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let db = database_path(args.db_path.as_deref(), "reset")?;
    let is_named = args.config.config.is_some() || args.config.loaded.is_some();
    let config = is_named.then(|| args.config.load()).transpose()?;
    let listed = config.and_then(|config| config.database(&db).ok());
    let state_dir = listed.map_or_else(|| StateDir::beside(&db), |it| it.settings.state_dir);
    if !db.exists() {
        return Err(Error::not_found(format!("database does not exist: {}", db.display())));
    }
    let caches = state_dir.caches();
    if caches.is_empty() {
        say("No local state to reset for", &db)?;
        if !state_dir.path().exists() {
            say("Meta directory does not exist:", state_dir.path())?;
        }
    } else if args.dry_run {
        say("Dry run: local Litestream state would be reset for:", &db)?;
        caches.iter().try_for_each(|path| say("Would remove:", path))?;
        output::line("No files were removed.")?;
    } else {
        say("Resetting local Litestream state for:", &db)?;
        for path in &caches {
            say("Removing:", path)?;
            let remove = if path.is_dir() { fs::remove_dir_all } else { fs::remove_file };
            remove(path).during(|| format!("remove {}", path.display()))?;
        }
        output::line("Reset complete. The next start compares the database with its replica.")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn say(words: &str, path: &Path) -> Result<()> {
    output::line(format!("{words} {}", printable(&path.to_string_lossy())))
}
