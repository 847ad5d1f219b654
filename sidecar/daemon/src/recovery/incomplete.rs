//! The file that lies in a directory from the first restore into it until all its databases are back.

use std::path::{Path, PathBuf};

use base::sys::access::give_to_folder_owner;
use base::sys::disk;
use base::{Context, Result, files};

fn note_in(dir: &Path) -> PathBuf {
    dir.join(".swamp-sidecar-incomplete")
}

pub fn create_directory(dir: &Path) -> Result<()> {
    let created = disk::create_dirs(dir, 0o777).during(|| format!("create {}", dir.display()))?;
    created.iter().for_each(|folder| give_to_folder_owner(folder));
    Ok(())
}

pub fn is_incomplete(dir: &Path) -> bool {
    note_in(dir).exists()
}

/// If this fails, so do the restores, which say why.
pub fn set_incomplete(dir: &Path, incomplete: bool) {
    let outcome = match (is_incomplete(dir), incomplete) {
        (false, true) => {
            create_directory(dir).and_then(|()| files::replace_durably(&note_in(dir), b""))
        }
        (true, false) => files::remove(&note_in(dir)),
        _ => Ok(()),
    };
    if let Err(error) = outcome {
        tracing::warn!(%error, "cannot note whether the directory is half restored");
    }
}
