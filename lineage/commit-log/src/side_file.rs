//! A file of ours in a copy's `.NAME-replication/` folder, under a name that swamp ignores.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use base::{Context, Result};

use datastore::copy::LocalCopy;

pub struct SideFile {
    copy: LocalCopy,
    pub path: PathBuf,
}

impl SideFile {
    pub fn beside(db_path: &Path, name: &str) -> Result<Self> {
        let copy = LocalCopy::locate(db_path)?;
        copy.check_dir()?;
        Ok(Self { path: copy.shared_dir().join(name), copy })
    }

    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some).during(|| format!("read {}", self.path.display())),
        }
    }

    /// After a power cut the file may be the old one, or torn.
    pub fn replace(&self, bytes: &[u8]) -> Result<()> {
        self.copy.prepare_dir()?;
        base::files::replace(&self.path, bytes)
    }

    pub fn replace_durably(&self, bytes: &[u8]) -> Result<()> {
        self.copy.prepare_dir()?;
        base::files::replace_durably(&self.path, bytes)
    }
}
