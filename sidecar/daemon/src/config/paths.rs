//! Paths as people write them.

use std::path::{Component, Path, PathBuf};

use base::{Context, Error, Result};

/// Drops a leading `sqlite://`, expands `~`, and makes the path absolute without following links.
pub fn expand_path(path: &Path) -> Result<PathBuf> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let bare = bytes.strip_prefix(b"sqlite://").or_else(|| bytes.strip_prefix(b"sqlite3://"));
    let path = Path::new(base::sys::fs::os_str(bare.unwrap_or(bytes)));
    let path = match path.strip_prefix("~") {
        Ok(rest) => std::env::home_dir()
            .ok_or_else(|| Error::usage("cannot expand ~: there is no home directory"))?
            .join(rest),
        Err(_) => path.into(),
    };
    let absolute = std::path::absolute(&path).during(|| format!("resolve {path:?}"))?;
    let mut clean = PathBuf::new();
    for part in absolute.components() {
        match part {
            Component::ParentDir => drop(clean.pop()),
            part => clean.push(part),
        }
    }
    Ok(clean)
}

/// The path with its links resolved, or as it is if that fails.
pub fn real_path(path: &Path) -> PathBuf {
    base::paths::real_path(path).unwrap_or_else(|_| path.into())
}
