//! Resolving and naming local paths.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use crate::{Context, Result};

/// The path with every symlink resolved. It need not exist yet, and nothing is created.
pub fn real_path(path: &Path) -> Result<PathBuf> {
    fn resolve(path: &Path) -> io::Result<PathBuf> {
        let missing = match fs::canonicalize(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => error,
            found => return found,
        };
        let (Some(parent), Some(Component::Normal(name))) =
            (path.parent(), path.components().next_back())
        else {
            return Err(missing);
        };
        let parent = resolve(parent)?;
        match fs::read_link(parent.join(name)) {
            Ok(target) => resolve(&parent.join(target)),
            Err(_) => Ok(parent.join(name)),
        }
    }
    std::path::absolute(path)
        .and_then(|path| resolve(&path))
        .during(|| format!("resolve {}", path.display()))
}

/// The folder that holds `path`, which is `.` for a bare file name.
pub fn parent(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent.as_os_str().is_empty() => Path::new("."),
        parent => parent.unwrap_or(path),
    }
}

/// The path with `suffix` added to its last part, as for a database's `-wal`, `-shm` or `-journal`.
pub fn companion(db: &Path, suffix: &str) -> PathBuf {
    let mut path = db.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_missing_path_resolves_to_where_it_would_be_created() {
        let dir = tempfile::tempdir().unwrap();
        let real = dir.path().canonicalize().unwrap();
        symlink("elsewhere/data", real.join("dangling")).unwrap();
        let resolved = real_path(&real.join("dangling/a/app.db")).unwrap();
        assert_eq!(resolved, real.join("elsewhere/data/a/app.db"));
        symlink("loop", real.join("loop")).unwrap();
        assert!(real_path(&real.join("loop/app.db")).is_err());
    }
}
