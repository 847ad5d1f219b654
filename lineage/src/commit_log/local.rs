//! Our own files beside a copy, under names that swamp ignores.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sidecar::{Context, Result};

pub fn beside(db_path: &Path, name: &str) -> Result<PathBuf> {
    let db = db_path.file_name().unwrap_or_default().to_string_lossy();
    Ok(db_path.with_file_name(format!(".{db}-replication")).join(name))
}

pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).during(|| format!("read {}", path.display())),
    }
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes, false).during(|| format!("write {}", path.display()))
}

pub fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes, true).during(|| format!("write {}", path.display()))
}

fn replace(path: &Path, bytes: &[u8], durably: bool) -> std::io::Result<()> {
    let dir = path.parent().expect("the path is one from `beside`");
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    if durably {
        file.as_file().sync_all()?;
    }
    file.persist(path)?;
    if durably { File::open(dir)?.sync_all() } else { Ok(()) }
}
