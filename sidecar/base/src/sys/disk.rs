//! Writing files durably, also on network and FUSE mounts that lack some of the calls for it.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown,
};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::paths::parent;

/// Opens for reading. A named pipe at the path does not block the call.
pub fn open_without_blocking(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)
}

/// A file with a random name in `dir`. The umask applies to `mode`.
pub fn temp_file(dir: &Path, prefix: &str, suffix: &str, mode: u32) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(prefix).suffix(suffix).permissions(Permissions::from_mode(mode)).tempfile_in(dir)
}

pub fn is_deleted(file: &File) -> io::Result<bool> {
    Ok(file.metadata()?.nlink() == 0)
}

/// Gives a file the model's owner as far as this user may, and a mode that lets nobody read it who
/// cannot read the model.
pub fn restrict_like(file: &File, model: &Metadata) -> io::Result<()> {
    let mut mode = model.mode() & 0o666;
    let own = file.metadata()?;
    let same_group = (own.uid(), own.gid()) == (model.uid(), model.gid())
        || fchown(file, Some(model.uid()), Some(model.gid())).is_ok()
        || fchown(file, None, Some(model.gid())).is_ok();
    if !same_group {
        // Our group gets no more than everybody else does.
        mode &= 0o606 | (mode & 0o006) << 3;
    }
    // A file system without modes refuses this, and the file keeps the mode it was created with.
    file.set_permissions(Permissions::from_mode(mode)).ok();
    Ok(())
}

/// Gives a path to the user who owns the model. Only root may, and for others it does nothing.
pub fn copy_user(path: &Path, model: &Metadata) {
    chown(path, Some(model.uid()), None).ok();
}

/// Has Linux start writing a file out from an offset, by saying that those pages are not needed.
pub fn start_writeback(_file: &File, _from: u64) {
    #[cfg(target_os = "linux")]
    {
        use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};
        posix_fadvise(_file, _from.cast_signed(), 0, POSIX_FADV_DONTNEED).ok();
    }
}

/// Flushes a file or a folder as well as its file system can.
///
/// On macOS `sync_all` is `F_FULLFSYNC`, which SMB refuses. Some mounts cannot flush a folder at all.
pub fn sync(file: &File) -> io::Result<()> {
    match file.sync_all() {
        Err(error) if is_unsupported(&error) => {
            match nix::unistd::fsync(file).map_err(Into::into) {
                Err(error) if is_unsupported(&error) && file.metadata()?.is_dir() => Ok(()),
                synced => synced,
            }
        }
        synced => synced,
    }
}

/// Creates one folder, whose name survives a power cut. The umask applies to `mode`.
pub fn create_dir(dir: &Path, mode: u32) -> io::Result<()> {
    fs::DirBuilder::new().mode(mode).create(dir)?;
    // If it stayed, the next attempt would take it for durable.
    sync_name(dir).inspect_err(|_| drop(fs::remove_dir(dir)))
}

/// Makes the names of a folder, and of those above it on its file system, survive a power cut.
pub fn sync_path(dir: &Path) -> io::Result<()> {
    let (dir, device) = (fs::canonicalize(dir)?, dir.metadata()?.dev());
    let is_on_device = |it: &Path| it.metadata().is_ok_and(|it| it.dev() == device);
    dir.ancestors().take_while(|it| it.parent().is_some_and(is_on_device)).try_for_each(sync_name)
}

fn sync_name(dir: &Path) -> io::Result<()> {
    match File::open(parent(dir)).and_then(|above| sync(&above)) {
        // A folder that can be written but not read cannot be synced.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        synced => synced,
    }
}

/// The same with any missing folders above it. Returns those that it made, outermost first.
pub fn create_dirs(dir: &Path, mode: u32) -> io::Result<Vec<PathBuf>> {
    let is_missing = |it: &&Path| !it.as_os_str().is_empty() && !it.is_dir();
    let mut created = Vec::new();
    for folder in Vec::from_iter(dir.ancestors().take_while(is_missing)).into_iter().rev() {
        match create_dir(folder, mode) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && folder.is_dir() => {}
            made => made.map(|()| created.push(folder.into()))?,
        }
    }
    Ok(created)
}

/// Renames unless `to` exists, in one atomic step. The error is `AlreadyExists` if it does, and
/// `Unsupported` on a mount that has neither no-replace renames nor hard links.
pub fn rename_exclusive(from: &Path, to: &Path) -> io::Result<()> {
    let mut source = tempfile::TempPath::try_from_path(from)?;
    source.disable_cleanup(true);
    source.persist_noclobber(to).map_err(|failed| {
        // `link` answers EPERM where the file system has no links.
        let lacks_links = failed.error.raw_os_error() == Some(nix::libc::EPERM);
        match lacks_links || is_unsupported(&failed.error) {
            true => io::Error::new(io::ErrorKind::Unsupported, failed.error),
            false => failed.error,
        }
    })
}

/// As [`rename_exclusive`], but where that is unsupported it looks first and then renames.
pub fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    match rename_exclusive(from, to) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => match to.symlink_metadata() {
            Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => fs::rename(from, to),
            Err(error) => Err(error),
        },
        renamed => renamed,
    }
}

fn is_unsupported(error: &io::Error) -> bool {
    use nix::libc::{EINVAL, ENOSYS, ENOTSUP, ENOTTY, EOPNOTSUPP};
    error.raw_os_error().is_some_and(|n| [EINVAL, ENOSYS, ENOTSUP, ENOTTY, EOPNOTSUPP].contains(&n))
}
