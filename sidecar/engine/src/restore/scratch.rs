//! The temporary folder in which a restore works, beside its output.

use std::fs::{self, File};
use std::io::{self};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use base::lock::{Access, FileLock};
use base::mutex::lock;
use base::paths::parent;
use base::sys::access::{create_group_file, give_to_folder_owner, private_dir_permissions};
use base::sys::disk;
use base::{Context, Result, files};
use tempfile::TempDir;

const PREFIX: &str = ".swamp-sidecar-restore-";
/// Created once the folder is locked, so a folder that has it and is not locked was abandoned.
const MARKER: &str = "in-use";

/// Removed when dropped, or by the next restore in the same place if its process was killed.
pub struct Scratch {
    dir: TempDir,
    _lock: Option<FileLock>,
    _parents: CreatedFolders,
    _swept: Arc<Path>,
}

impl Scratch {
    pub fn create(parent: &Path) -> Result<Self> {
        let create = || {
            let parents = CreatedFolders::up_to(parent)?;
            let swept = sweep_once(parent);
            let mut builder = tempfile::Builder::new();
            let dir =
                builder.prefix(PREFIX).permissions(private_dir_permissions()).tempdir_in(parent)?;
            // A file system that cannot lock gets no marker, so nothing is taken for abandoned.
            let lock = try_lock(dir.path());
            if lock.is_some() {
                File::create(dir.path().join(MARKER))?;
            }
            io::Result::Ok(Self { dir, _lock: lock, _parents: parents, _swept: swept })
        };
        create().during(|| format!("create a temporary folder in {}", parent.display()))
    }

    /// A free path. A thread that still writes to an earlier file of this name cannot reach it.
    pub fn path(&self, name: &str) -> Result<PathBuf> {
        let path = self.dir.path().join(name);
        files::remove(&path).map(|()| path)
    }

    pub fn file(&self, name: &str) -> Result<(PathBuf, File)> {
        let path = self.path(name)?;
        let file = create_group_file(&path).during(|| format!("create {}", path.display()))?;
        Ok((path, file))
    }
}

/// Folders that a restore had to create, outermost first. Those that stay empty are removed again.
pub(super) struct CreatedFolders(Vec<PathBuf>);

impl CreatedFolders {
    pub fn up_to(folder: &Path) -> io::Result<Self> {
        let created = disk::create_dirs(folder, 0o777)?;
        created.iter().for_each(|folder| give_to_folder_owner(folder));
        Ok(Self(created))
    }
}

impl Drop for CreatedFolders {
    fn drop(&mut self) {
        let _ = self.0.iter().rev().try_for_each(fs::remove_dir);
    }
}

/// Whether a path lies in the temporary folder of a restore.
pub fn is_scratch(path: &Path) -> bool {
    path.iter().any(|part| part.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
}

fn try_lock(dir: &Path) -> Option<FileLock> {
    FileLock::try_on(File::open(dir).ok()?, Access::Exclusive).ok()?
}

/// Restores that overlap in one folder share a sweep, or a thousand would each read all of it.
fn sweep_once(parent: &Path) -> Arc<Path> {
    static IN_USE: Mutex<Vec<Weak<Path>>> = Mutex::new(Vec::new());
    let mut in_use = lock(&IN_USE);
    in_use.retain(|folder| folder.strong_count() > 0);
    if let Some(swept) = in_use.iter().filter_map(Weak::upgrade).find(|it| **it == *parent) {
        return swept;
    }
    let swept = Arc::from(parent);
    in_use.push(Arc::downgrade(&swept));
    drop(in_use);
    remove_abandoned(parent);
    swept
}

pub(super) fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let path = entry.path();
        if is_scratch(entry.file_name().as_ref())
            && path.join(MARKER).exists()
            && try_lock(&path).is_some()
        {
            let _ = fs::remove_dir_all(&path);
        }
    }
}

/// Durably renames a file to a name that must be free.
pub(crate) fn move_to_new(from: &Path, to: &Path) -> io::Result<()> {
    disk::rename_new(from, to)?;
    disk::sync(&File::open(parent(to))?)
}
