//! The directory that holds a sidecar's config, socket and log, away from the copy because the
//! path of a socket must be short.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base::sys::fs::{fits_socket_address, is_socket, owner};
use base::sys::process::user_id;
use base::{Code, Context, Error, Result};
use daemon::control::Client;
use datastore::files::{check_trusted, trusted_dir};
use sha2::{Digest, Sha256};

/// Replaces `/tmp/swamp-<uid>`.
const PRIVATE_ROOT_VAR: &str = "SWAMP_SIDECAR_PRIVATE_ROOT";
/// The mode bits that the folders must not have: all of the group's and of others'.
const UNTRUSTED_MODE: u32 = 0o077;
const CONFIG: &str = "litestream.yml";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PrivateDir {
    root: PathBuf,
    dir: PathBuf,
}

impl PrivateDir {
    /// `TMPDIR` is ignored: it differs between the shells and services of one user.
    pub fn default_root() -> PathBuf {
        let chosen = std::env::var_os(PRIVATE_ROOT_VAR);
        let chosen = chosen.and_then(|root| std::path::absolute(root).ok());
        chosen.unwrap_or_else(|| format!("/tmp/swamp-{}", user_id()).into())
    }

    pub fn new(root: PathBuf, db: &Path) -> Self {
        let hash = Sha256::digest(db.as_os_str().as_encoded_bytes());
        Self { dir: root.join(hex::encode(&hash[..8])), root }
    }

    /// The config of every sidecar that has run under `root`.
    pub fn configs(root: &Path) -> Result<Vec<PathBuf>> {
        if !root.exists() {
            return Ok(Vec::new());
        }
        check_trusted(root, UNTRUSTED_MODE)?;
        let entries = fs::read_dir(root).during(|| format!("list {}", root.display()))?;
        Ok(entries.flatten().map(|entry| entry.path().join(CONFIG)).collect())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    pub fn config(&self) -> PathBuf {
        self.dir.join(CONFIG)
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.join("ls.sock")
    }

    pub fn log(&self) -> PathBuf {
        self.dir.join("sidecar.log")
    }

    /// Creates what is missing, and refuses what somebody else could have written to.
    pub fn prepare(&self) -> Result<()> {
        let socket = self.socket();
        if !fits_socket_address(&socket) {
            return Err(Error::failed(format!("{} is too long for a socket", socket.display()))
                .with_hint(format!("set {PRIVATE_ROOT_VAR} to a shorter path")));
        }
        trusted_dir(&self.root, UNTRUSTED_MODE)?;
        trusted_dir(&self.dir, UNTRUSTED_MODE)
    }

    /// A client for one call, if only this user can have made the socket.
    pub fn client(&self, limit: Duration) -> Result<Client> {
        let socket = self.socket();
        let is_ours = fs::symlink_metadata(&socket)
            .is_ok_and(|file| is_socket(&file) && owner(&file) == user_id());
        if !is_ours {
            let cause = format!("{} is not a socket of this user", socket.display());
            return Err(Error::of(Code::SidecarNotListening, cause));
        }
        check_trusted(&self.root, UNTRUSTED_MODE)?;
        check_trusted(&self.dir, UNTRUSTED_MODE)?;
        Ok(Client::new(socket, limit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_directory_is_named_as_swamp_names_it() {
        let private = PrivateDir::new("/tmp/swamp-1000".into(), Path::new("/data/commits.db"));
        assert_eq!(private.socket(), Path::new("/tmp/swamp-1000/020eb86a01c375a6/ls.sock"));
    }
}
