//! Files: their identity and their modes.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{Context, Result};

/// Reading and writing at an offset, which several threads may do on one descriptor.
pub use std::os::unix::fs::FileExt;

/// Tells apart the files that exist at one moment. A deleted file's number is soon used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

impl Inode {
    pub fn of(file: &Metadata) -> Self {
        Self { device: file.dev(), number: file.ino() }
    }
}

/// Tells a file from those that were at its path before. It outlasts a reboot, which may renumber
/// devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileIdentity {
    pub inode: u64,
    /// Nanoseconds since 1970, or zero where the file system keeps no time of birth.
    pub born: u64,
}

impl FileIdentity {
    pub const NONE: Self = Self { inode: 0, born: 0 };

    pub fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), born: file.created().map_or(0, nanoseconds) }
    }

    pub fn existed_at(self, time: std::time::SystemTime) -> bool {
        self.born <= nanoseconds(time)
    }
}

/// All that the file system tells of a file's content without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileStatus {
    pub inode: Inode,
    pub len: u64,
    /// In nanoseconds since 1970.
    pub modified: i128,
    /// When anything about the file last changed. Unlike `modified`, no program can set it back.
    pub changed: i128,
}

impl FileStatus {
    pub fn of(file: &Metadata) -> Self {
        let time =
            |seconds: i64, nanos: i64| i128::from(seconds) * 1_000_000_000 + i128::from(nanos);
        Self {
            inode: Inode::of(file),
            len: file.len(),
            modified: time(file.mtime(), file.mtime_nsec()),
            changed: time(file.ctime(), file.ctime_nsec()),
        }
    }

    pub fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::of)
    }

    /// Whether the file may have been renamed or linked since, but not written.
    pub fn is_unwritten_since(self, earlier: Self) -> bool {
        Self { changed: earlier.changed, ..self } == earlier
    }
}

fn nanoseconds(time: std::time::SystemTime) -> u64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

/// Durably creates a folder, and any missing above it, that only this user can enter.
pub fn create_private_dir(dir: &Path) -> Result<()> {
    super::disk::create_dirs(dir, 0o700).map(drop).during(|| format!("create {}", dir.display()))
}

/// Sets a file's modification time without opening it. Closing a descriptor of a database would
/// drop every lock that SQLite holds on it in this process.
pub fn set_modified(path: &Path, time: std::time::SystemTime) -> std::io::Result<()> {
    use nix::sys::stat::{UtimensatFlags, utimensat};
    use nix::sys::time::TimeSpec;
    let time = time.duration_since(std::time::UNIX_EPOCH).map_err(std::io::Error::other)?;
    let (accessed, follow) = (TimeSpec::UTIME_OMIT, UtimensatFlags::FollowSymlink);
    Ok(utimensat(nix::fcntl::AT_FDCWD, path, &accessed, &time.into(), follow)?)
}

/// The user that owns a file.
pub fn owner(file: &Metadata) -> u32 {
    file.uid()
}

/// The permission bits.
pub fn mode(file: &Metadata) -> u32 {
    file.mode() & 0o777
}

pub fn is_socket(file: &Metadata) -> bool {
    std::os::unix::fs::FileTypeExt::is_socket(&file.file_type())
}

/// The path of a Unix socket has about 100 bytes at most.
pub fn fits_socket_address(path: &Path) -> bool {
    std::os::unix::net::SocketAddr::from_pathname(path).is_ok()
}

pub fn set_mode(path: &Path, mode: u32) -> std::io::Result<()> {
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode))
}

/// Opens a log that only this user can read, and creates it if need be.
pub fn append_privately(path: &Path) -> std::io::Result<std::fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    std::fs::File::options().append(true).create(true).mode(0o600).open(path)
}

/// Any bytes can be a path or an argument.
pub fn os_str(bytes: &[u8]) -> &std::ffi::OsStr {
    std::os::unix::ffi::OsStrExt::from_bytes(bytes)
}
