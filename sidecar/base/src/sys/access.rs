//! Who owns a file, and who may use it.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::Path;

use nix::unistd::{AccessFlags, Gid, Group, Uid, User, access};

use super::platform;
use crate::paths::parent;

/// Creates a file that its owner and group may read and write, less the umask.
pub fn create_group_file(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o660).open(path)
}

/// The permissions of a folder that only its owner can enter.
pub fn private_dir_permissions() -> Permissions {
    Permissions::from_mode(0o700)
}

/// Gives `path` the owner and group of `model`, as far as this user may.
pub fn give_to_owner_of(model: &Metadata, path: &Path) {
    // Only root may give a file away, but any member of a group may give it to the group.
    let _ = lchown(path, Some(model.uid()), Some(model.gid()))
        .or_else(|_| lchown(path, None, Some(model.gid())));
}

/// Gives `path` the owner and group of the folder that it is in, as far as this user may.
pub fn give_to_folder_owner(path: &Path) {
    if let Ok(folder) = fs::metadata(parent(path)) {
        give_to_owner_of(&folder, path);
    }
}

/// Whether the file has more names than one.
pub fn has_other_links(file: &Metadata) -> bool {
    file.nlink() > 1
}

/// Whether this process may read and write a file, or create files in a folder. It opens nothing,
/// so it cannot drop a lock of SQLite's.
pub fn check_writable(path: &Path) -> io::Result<()> {
    let other = if path.is_dir() { AccessFlags::X_OK } else { AccessFlags::R_OK };
    Ok(access(path, AccessFlags::W_OK | other)?)
}

/// Such as `owner 1000, group 1000, mode 644`.
pub fn describe(file: &Metadata) -> String {
    format!("owner {}, group {}, mode {:o}", file.uid(), file.gid(), file.mode() & 0o7777)
}

/// Creates an empty file with the mode of `model`, unless one is there.
pub fn create_like(path: &Path, model: &Metadata) -> io::Result<()> {
    match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        file => file?.set_permissions(Permissions::from_mode(model.mode() & 0o777)),
    }
}

/// Opens a file of ours to the owner and the group of `model`. False if that owner is known to be
/// left unable to write it.
pub fn share_like(path: &Path, model: &Metadata) -> bool {
    let (uid, gid) = (model.uid(), model.gid());
    if lchown(path, Some(uid), Some(gid)).is_ok() {
        return true;
    }
    let has_group = lchown(path, None, Some(gid)).is_ok();
    uid == 0
        || platform::grant_read_write(path, uid).is_ok()
        || model.mode() & 0o006 == 0o006
        || (has_group && model.mode() & 0o060 == 0o060 && may_be_member(uid, gid))
}

/// A container's users are often not in its user database.
fn may_be_member(uid: u32, gid: u32) -> bool {
    let Ok(Some(user)) = User::from_uid(Uid::from_raw(uid)) else { return true };
    let group = Group::from_gid(Gid::from_raw(gid)).ok().flatten();
    user.gid.as_raw() == gid || group.is_some_and(|group| group.mem.contains(&user.name))
}

/// Opens a private file or folder to the group as far as `model` is open to it, and gives it to the
/// owner of the folder that it is in.
pub fn hand_over(path: &Path, model: &Metadata) {
    let Some(found) = path.symlink_metadata().ok().filter(|it| !it.is_symlink()) else { return };
    let mode = model.mode() & 0o060 | 0o600;
    let search = if found.is_dir() { (mode & 0o440) >> 2 } else { 0 };
    // A file system without modes refuses this.
    let _ = fs::set_permissions(path, Permissions::from_mode(mode | search));
    give_to_folder_owner(path);
}
