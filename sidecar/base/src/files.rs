//! Replacing, removing and flushing local files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::paths::parent;
use crate::{Context, Result};

/// Replaces a file in one step, with mode 0600. After a power cut it may be the old one, or torn.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_after(path, bytes, |_| Ok(()))
}

/// The same, but the new file survives a power cut.
pub fn replace_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_after(path, bytes, crate::sys::disk::sync)?;
    flush(parent(path))
}

fn replace_after(path: &Path, bytes: &[u8], settle: fn(&File) -> io::Result<()>) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let mut file = builder.suffix(".tmp").tempfile_in(parent(path))?;
        file.write_all(bytes)?;
        settle(file.as_file())?;
        file.persist(path)?;
        Ok(())
    };
    write().during(|| format!("write {}", path.display()))
}

/// A missing file is no error.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.during(|| format!("remove {}", path.display())),
    }
}

/// Flushes a file or a folder to disk, if it exists.
pub fn flush(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| crate::sys::disk::sync(&file)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        flushed => flushed.during(|| format!("flush {}", path.display())),
    }
}
