//! A file on its way into a folder: written under a temporary name, then renamed into place.
//!
//! Its writer holds a lock on it, so one that can be locked was left by a process that died.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::Path;

use base::paths::parent;
use base::sys::disk;
use tempfile::NamedTempFile;

use crate::create_only::{CreateOnly, Support};
use crate::{Put, Written};

const PREFIX: &str = ".swamp-sidecar-";
const UNSYNCED_PREFIX: &str = ".swamp-sidecar-unsynced-";
const SUFFIX: &str = ".tmp";
/// How often to start over because a deletion took the directory or another process swept the file away.
const RACES_MAX: usize = 16;

pub struct TempFile(NamedTempFile);

impl TempFile {
    /// Starts a file in `directory`, with the mode and owner of `like` if there is one.
    pub fn new(directory: &Path, like: Option<&Path>) -> io::Result<Self> {
        Self::with_prefix(PREFIX, directory, like)
    }

    fn with_prefix(prefix: &str, directory: &Path, like: Option<&Path>) -> io::Result<Self> {
        let model = like.and_then(|path| fs::metadata(path).ok());
        let mode = if like.is_some() { 0o600 } else { 0o666 };
        for _ in 0..RACES_MAX {
            let file = match disk::temp_file(directory, prefix, SUFFIX, mode) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    create_directory(directory, like)?;
                    continue;
                }
                other => other?,
            };
            // Any other error means that the file system has no locks, and then no sweep removes it.
            let swept = matches!(file.as_file().try_lock(), Err(fs::TryLockError::WouldBlock));
            if swept || disk::is_deleted(file.as_file())? {
                continue;
            }
            if let Some(model) = &model {
                disk::restrict_like(file.as_file(), model)?;
            }
            return Ok(Self(file));
        }
        Err(io::Error::other("its directory keeps disappearing"))
    }

    pub fn append(&mut self, content: &[u8]) -> io::Result<()> {
        self.0.as_file_mut().write_all(content)
    }

    /// Appends a piece of a large file, and has the disk start on it while the next is made.
    pub fn append_and_write_back(&mut self, content: &[u8]) -> io::Result<()> {
        let start = self.0.as_file_mut().stream_position()?;
        self.append(content)?;
        disk::start_writeback(self.0.as_file(), start);
        Ok(())
    }

    /// Two fsyncs: the content before it gets its name, and then the name.
    pub fn publish(mut self, path: &Path, how: Put, known: &CreateOnly) -> io::Result<Written> {
        if let Some(stamp) = how.stamp {
            self.0.as_file().set_modified(stamp.try_into().map_err(io::Error::other)?)?;
        }
        disk::sync(self.0.as_file())?;
        // A name that was taken is synced too: its writer may have died before that step.
        name_durably(path, || self.rename(path, how, known))
    }

    fn rename(&mut self, path: &Path, how: Put, known: &CreateOnly) -> io::Result<Written> {
        let source = self.0.path();
        let mut renamed = match how.create_only {
            true => disk::rename_exclusive(source, path),
            false => fs::rename(source, path),
        };
        if how.create_only
            && renamed.as_ref().is_err_and(|why| why.kind() == ErrorKind::Unsupported)
        {
            known.set(Support::Ignored);
            known.condition(how).map_err(io::Error::other)?;
            renamed = disk::rename_new(source, path);
        }
        let written = match renamed {
            Ok(()) => Written::Stored,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Written::Exists,
            Err(error) => return Err(error),
        };
        self.0.disable_cleanup(written == Written::Stored);
        Ok(written)
    }
}

/// Creates a directory and its missing parents.
pub fn create_directory(directory: &Path, like: Option<&Path>) -> io::Result<()> {
    let mut created = disk::create_dir(directory, 0o777);
    if created.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        && parent(directory) != directory
    {
        create_directory(parent(directory), like)?;
        created = disk::create_dir(directory, 0o777);
    }
    if let (Ok(()), Some(model)) = (&created, like.and_then(|path| fs::metadata(path).ok())) {
        disk::copy_user(directory, &model);
    }
    match created {
        // If a deletion removed the parent meanwhile, the caller's next step fails and starts over.
        Err(error) if matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) => {
            Ok(())
        }
        created => created,
    }
}

/// A directory that exists may not be durable: whoever made it, or one above it, may not have synced
/// it yet, may have failed to, or may have died. So its path is synced before it gets its first file.
fn sync_path_if_unused(directory: &Path) -> io::Result<()> {
    let is_stored = |entry: fs::DirEntry| {
        !is_temp_file(&entry.file_name()) && entry.file_type().is_ok_and(|kind| kind.is_file())
    };
    match fs::read_dir(directory)?.flatten().any(is_stored) {
        true => Ok(()),
        false => disk::sync_path(directory),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    disk::sync(&File::open(parent(path))?)
}

/// Runs `name`, which gives a file the name `path`, and then syncs the directory.
///
/// If the sync fails or the process dies, others can see a name that a power cut would take back.
/// So a mark lies beside it until then, and whoever finds one calls [`settle`].
pub fn name_durably<T>(path: &Path, name: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    // The mark comes first, so that no deletion can take the directory that is opened.
    let mut mark = TempFile::with_prefix(UNSYNCED_PREFIX, parent(path), None)?.0;
    let directory = File::open(parent(path))?;
    sync_path_if_unused(parent(path))?;
    let named = name()?;
    disk::sync(&directory).inspect_err(|_| mark.disable_cleanup(true)).map(|()| named)
}

/// Syncs the directory of a file that is the mark of [`name_durably`].
pub fn settle(file: &Path) -> io::Result<()> {
    match file.file_name().is_some_and(|it| it.to_string_lossy().starts_with(UNSYNCED_PREFIX)) {
        true => sync_parent(file),
        false => Ok(()),
    }
}

pub fn is_temp_file(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))
}

/// Removes the temporary files of dead writers. One that cannot be removed harms nothing, and is left.
pub fn sweep(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if is_temp_file(&entry.file_name())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
            && settle(&entry.path()).is_ok()
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}
