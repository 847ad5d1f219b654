//! Who owns a file, and who may use it.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::Path;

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

/// Gives `path` the mode of `model`, and its owner and group as far as this user may.
pub fn copy_access(model: &Metadata, path: &Path) -> io::Result<()> {
    fs::set_permissions(path, model.permissions())?;
    give_to_owner_of(model, path);
    Ok(())
}

/// Whether the file has more names than one.
pub fn has_other_links(file: &Metadata) -> bool {
    file.nlink() > 1
}
