//! A file on its way into a folder: written under a temporary name, then renamed into place.
//!
//! Its writer holds a lock on it, so a draft that can be locked was left by a process that died.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::{Put, Written};

const PREFIX: &str = ".swamp-sidecar-";
const SUFFIX: &str = ".tmp";
/// How often to start over because a deletion took the directory or a sweep took the draft.
const RACES_MAX: usize = 16;

pub struct Draft(NamedTempFile);

impl Draft {
    /// Starts a file in `directory`, with the mode and owner of `like` if there is one.
    pub fn new(directory: &Path, like: Option<&Path>) -> io::Result<Self> {
        let model = like.and_then(|path| fs::metadata(path).ok());
        let mode = if like.is_some() { 0o600 } else { 0o666 };
        let mut builder = tempfile::Builder::new();
        builder.prefix(PREFIX).suffix(SUFFIX).permissions(Permissions::from_mode(mode));
        for _ in 0..RACES_MAX {
            let file = match builder.tempfile_in(directory) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    create_directory(directory, like)?;
                    continue;
                }
                other => other?,
            };
            // Where the file system has no locks, no sweep can take one either.
            let swept = matches!(file.as_file().try_lock(), Err(fs::TryLockError::WouldBlock));
            if swept || file.as_file().metadata()?.nlink() == 0 {
                continue;
            }
            if let Some(model) = &model {
                imitate(file.as_file(), model)?;
            }
            return Ok(Self(file));
        }
        Err(io::Error::other("its directory keeps disappearing"))
    }

    pub fn append(&mut self, content: &[u8]) -> io::Result<()> {
        self.0.as_file_mut().write_all(content)
    }

    /// Appends a piece of a large file, and has the disk start on it while the next is made.
    pub fn append_early(&mut self, content: &[u8]) -> io::Result<()> {
        let start = self.0.as_file_mut().stream_position()?;
        self.append(content)?;
        start_writeback(self.0.as_file(), start);
        Ok(())
    }

    /// Two fsyncs: the content before it gets its name, and then the name.
    pub fn publish(self, path: &Path, how: Put) -> io::Result<Written> {
        if let Some(stamp) = how.stamp {
            self.0.as_file().set_modified(stamp.try_into().map_err(io::Error::other)?)?;
        }
        self.0.as_file().sync_all()?;
        let directory = File::open(parent(path))?;
        let renamed =
            if how.create_only { self.0.persist_noclobber(path) } else { self.0.persist(path) };
        let written = match renamed {
            Ok(_) => Written::Stored,
            Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => Written::Exists,
            Err(refusal) => return Err(refusal.error),
        };
        // A name that was taken is synced too: its writer may have died before this step.
        directory.sync_all()?;
        Ok(written)
    }
}

/// Takes the model's owner as far as this user may, and lets nobody read who cannot read the model.
fn imitate(file: &File, model: &fs::Metadata) -> io::Result<()> {
    let mut mode = model.mode() & 0o666;
    let own = file.metadata()?;
    let same_group = (own.uid(), own.gid()) == (model.uid(), model.gid())
        || fchown(file, Some(model.uid()), Some(model.gid())).is_ok()
        || fchown(file, None, Some(model.gid())).is_ok();
    if !same_group {
        mode &= 0o606 | (mode & 0o006) << 3;
    }
    // A file system without modes refuses this. The file then keeps the private mode it asked for.
    file.set_permissions(Permissions::from_mode(mode)).ok();
    Ok(())
}

/// Creates a directory and its missing parents, durably.
pub fn create_directory(directory: &Path, like: Option<&Path>) -> io::Result<()> {
    let mut created = fs::create_dir(directory);
    if created.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        && parent(directory) != directory
    {
        create_directory(parent(directory), like)?;
        created = fs::create_dir(directory);
    }
    if let (Ok(()), Some(model)) = (&created, like.and_then(|path| fs::metadata(path).ok())) {
        // Only root may give it away.
        chown(directory, Some(model.uid()), None).ok();
    }
    let synced = match created {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => sync_parent(directory),
    };
    // A deletion that took the parent meanwhile shows at the caller's next step, which starts over.
    synced.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn is_draft(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))
}

/// Removes the drafts of dead writers. One that cannot be removed harms nothing, and is left.
pub fn sweep(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if is_draft(&entry.file_name())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}

/// Linux starts writing out the pages that it is told will not be needed. It is only advice.
#[cfg(target_os = "linux")]
fn start_writeback(file: &File, from: u64) {
    use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
    posix_fadvise(file, from.cast_signed(), 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).ok();
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_file: &File, _from: u64) {}
