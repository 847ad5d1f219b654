//! What a sidecar says of itself, so that a caller can tell whether it is the one it would start.

use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use store::Connections;

pub const ABOUT_ROUTE: &str = "/supervisor";
/// Answers `true` if the bucket has a later lineage than the sidecar's, else `false`.
pub const SUPERSEDED_ROUTE: &str = "/supervisor/superseded";
/// Has the sidecar delete the lineages below its own, and answers before it has.
pub const COLLECT_ROUTE: &str = "/supervisor/collect";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    pub pid: u32,
    pub build: String,
    /// A hash of the environment variables that choose a service.
    pub route: String,
    /// By [`network_of`]. `None` if it carries no requests.
    pub network: Option<String>,
}

/// Equal for two processes whose requests may go over each other's connections.
pub fn network_of(connections: &Connections) -> String {
    hex::encode(Sha256::digest(connections.terms()))
}

/// Changes when a binary is replaced, with or without a new version number.
pub fn build_of(program: &Path) -> Option<String> {
    let file = fs::metadata(program).ok()?;
    let time = file.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    Some(format!("{} bytes, modified {}.{:09}", file.len(), time.as_secs(), time.subsec_nanos()))
}
