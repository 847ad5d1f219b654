//! Our own files in the shared directory of a copy, under names that swamp ignores.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use sidecar::{Context, Result};

use crate::copy::LocalCopy;
use crate::files;

pub struct LocalFile {
    copy: LocalCopy,
    pub path: PathBuf,
}

impl LocalFile {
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
        self.replace_after(bytes, |_| Ok(()))
    }

    pub fn replace_durably(&self, bytes: &[u8]) -> Result<()> {
        self.replace_after(bytes, fs::File::sync_all)?;
        files::flush(self.copy.shared_dir())
    }

    fn replace_after(
        &self,
        bytes: &[u8],
        settle: fn(&fs::File) -> std::io::Result<()>,
    ) -> Result<()> {
        self.copy.prepare_dir()?;
        let replace = || -> std::io::Result<()> {
            let mut file = tempfile::NamedTempFile::with_suffix_in(".tmp", self.copy.shared_dir())?;
            file.write_all(bytes)?;
            settle(file.as_file())?;
            Ok(file.persist(&self.path).map(drop)?)
        };
        replace().during(|| format!("write {}", self.path.display()))
    }
}
