//! Local files as swamp keeps them: JSON that is replaced whole, and trusted folders.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use base::sys::fs::{create_private_dir, mode, owner};
use base::sys::process::user_id;
use base::{Code, Context, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::record::{decode, encode};

/// How often a taken lock is tried again.
pub const LOCK_POLL: Duration = Duration::from_millis(50);

/// `lineage.json` grows by a line's worth for each lineage that swamp has not yet collected.
const JSON_BYTES_MAX: u64 = 1 << 20;

/// `None` if the file is absent or invalid.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(JSON_BYTES_MAX).read_to_end(&mut bytes).ok()?;
    decode(&bytes)
}

/// Replaces the file in one step.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    base::files::replace(path, &encode(value))
}

/// Creates a folder with mode 0700 if it is missing, then applies [`check_trusted`].
pub fn trusted_dir(path: &Path, forbidden: u32) -> Result<()> {
    if path.symlink_metadata().is_err() {
        create_private_dir(path)?;
    }
    check_trusted(path, forbidden)
}

/// Refuses what is not a folder of this user's, or has one of the `forbidden` mode bits.
/// A missing folder holds nothing to distrust.
pub fn check_trusted(path: &Path, forbidden: u32) -> Result<()> {
    let found = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        found => found.during(|| format!("inspect {}", path.display()))?,
    };
    let flaw = if found.is_symlink() {
        "is a symlink".into()
    } else if !found.is_dir() {
        "is not a directory".into()
    } else if owner(&found) != user_id() {
        format!("belongs to uid {}", owner(&found))
    } else if mode(&found) & forbidden != 0 {
        format!("is open to other users (mode {:o})", mode(&found))
    } else {
        return Ok(());
    };
    Err(Error::refused(format!("{} {flaw}, so it is not trusted", path.display()))
        .with_code(Code::ReplicationUnavailable)
        .with_hint("remove it, or make it a directory of your own with mode 700"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_folder_that_others_can_write_or_redirect_is_not_trusted() {
        let dir = tempfile::tempdir().unwrap();
        let (ours, link) = (dir.path().join("ours"), dir.path().join("link"));
        trusted_dir(&ours, 0o077).unwrap();
        symlink(&ours, &link).unwrap();
        assert!(trusted_dir(&link, 0o022).unwrap_err().message.contains("symlink"));
        fs::set_permissions(&ours, fs::Permissions::from_mode(0o770)).unwrap();
        assert!(trusted_dir(&ours, 0o022).unwrap_err().message.contains("mode 770"));
    }
}
