//! The private folder in which a restore works, and the steps that move a file out of it for good.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use base::{Context, Result};
use tempfile::{TempDir, TempPath};

const PREFIX: &str = ".swamp-sidecar-restore-";
/// Made once the folder is locked, so a folder that has it and is not locked was abandoned.
const MARKER: &str = "in-use";

/// Removed when dropped, or by the next restore in the same place if its process was killed.
pub(super) struct Scratch {
    dir: TempDir,
    _lock: File,
}

impl Scratch {
    pub fn create(parent: &Path) -> Result<Self> {
        let create = || {
            fs::create_dir_all(parent)?;
            sweep(parent);
            let private = Permissions::from_mode(0o700);
            let dir =
                tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(parent)?;
            let lock = File::open(dir.path())?;
            // Where a file system cannot lock, nothing is swept either.
            if lock.lock().is_ok() {
                File::create(dir.path().join(MARKER))?;
            }
            io::Result::Ok(Self { dir, _lock: lock })
        };
        create().during(|| format!("create a temporary folder in {}", parent.display()))
    }

    /// An empty file that only its owner can read. A thread that still writes to an earlier file of
    /// the same name cannot reach it.
    pub fn file(&self, name: &str) -> Result<(PathBuf, File)> {
        let path = self.dir.path().join(name);
        remove_if_present(&path)?;
        let file =
            OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path);
        let file = file.during(|| format!("create {}", path.display()))?;
        Ok((path, file))
    }
}

/// Whether a path lies in the temporary folder of a restore, and so is nobody's database.
pub fn is_scratch(path: &Path) -> bool {
    path.iter().any(|part| part.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
}

fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        if is_scratch(entry.file_name().as_ref())
            && path.join(MARKER).exists()
            && File::open(&path).is_ok_and(|dir| dir.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(&path);
        }
    }
}

pub(super) fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.during(|| format!("remove {}", path.display())),
    }
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

pub(super) fn sync_parent(path: &Path) -> Result<()> {
    let dir = parent(path);
    File::open(dir).and_then(|dir| dir.sync_all()).during(|| format!("sync {}", dir.display()))
}

/// Durably renames a file to a name that must be free.
pub(super) fn move_to_new(from: &Path, to: &Path) -> io::Result<()> {
    let mut file = TempPath::try_from_path(from)?;
    file.disable_cleanup(true);
    file.persist_noclobber(to)?;
    File::open(parent(to))?.sync_all()
}

/// The absolute path of the file itself, beside which SQLite keeps its WAL. It need not exist.
pub(super) fn follow_links(db: &Path) -> Result<PathBuf> {
    const LINKS_MAX: usize = 40;
    let mut path = std::path::absolute(db).during(|| format!("locate {:?}", OsString::from(db)))?;
    for _ in 0..LINKS_MAX {
        let Ok(link) = fs::read_link(&path) else { break };
        path = parent(&path).join(link);
    }
    Ok(path)
}
