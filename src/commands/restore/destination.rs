//! What may be at the output path when a restore begins.

use std::fs;
use std::path::Path;

use base::paths::companion;
use base::{Code, Error, Result};
use engine::follow::position_file;
use engine::restore;

use super::args::Args;

pub fn is_needless(args: &Args, output: &Path) -> Result<bool> {
    let is_needless = args.if_db_not_exists && !args.is_piped() && !restore::is_absent(output)?;
    if is_needless {
        tracing::info!("database already exists, skipping");
    }
    Ok(is_needless)
}

pub fn check(args: &Args, output: &Path) -> Result<()> {
    let Ok(found) = fs::metadata(output) else { return Ok(()) };
    let path = output.display();
    let beside = ["-wal", "-shm", "-journal"].map(|suffix| companion(output, suffix));
    let refusal = if found.is_dir() {
        return Err(Error::refused(format!("cannot restore, output path is a directory: {path}")));
    } else if args.force || (args.follow && position_file(output).exists()) {
        return Ok(());
    } else if found.len() > 0 && args.follow {
        format!(
            "cannot resume follow mode: database exists but no -txid file found; \
                 delete the database to re-restore: {path}"
        )
    } else if found.len() > 0 {
        format!(
            "cannot restore, output path already exists and is not empty: {path}. \
                 Use -force to overwrite"
        )
    } else if let Some(other) = beside.iter().find(|it| it.exists() && !args.if_db_not_exists) {
        format!(
            "cannot restore, SQLite sidecar path already exists: {}. Use -force to overwrite",
            other.display()
        )
    } else {
        return Ok(());
    };
    Err(Error::of(Code::OutputExists, refusal))
}
