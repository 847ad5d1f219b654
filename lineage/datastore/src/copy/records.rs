//! The files beside a copy that say what it is a copy of.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::time::SystemTime;

use base::Txid;
use base::sys::fs::Inode;
use engine::restore::Digest;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::Fence;
use crate::record::{FormatOne, serialize_time, txid};

/// `copy.json`: the published state that the copy holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    pub format: FormatOne,
    pub replica_root: String,
    pub lineage_fence: Fence,
    #[serde(with = "txid")]
    pub txid: Txid,
}

/// `lineage.json`: the lineage that this copy writes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OwnLineage {
    pub replica_root: String,
    pub lineage_fence: Fence,
    /// The fence of the last turn that wrote it.
    pub last_fence: Fence,
    pub previous_lineages: Vec<Previous>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Previous {
    pub replica_root: String,
    pub fence: Fence,
}

/// `replica-verify.json`: what the last check of the replica found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    pub lineage_fence: Fence,
    #[serde(with = "txid")]
    pub txid: Txid,
    #[serde(serialize_with = "serialize_time")]
    pub checked_at: Timestamp,
    pub ok: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot_txid: Option<SnapshotTxid>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The newest level 9 file at the time of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotTxid(#[serde(with = "txid")] pub Txid);

/// `litestream-state.json`: the lineage that the sidecar's state directory belongs to.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StateLineage {
    pub lineage_fence: Fence,
}

/// `ties.json`: what we record of a copy beyond swamp's own files. swamp ignores it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Provenance {
    /// The hash of `started.json`, for the lineages that [`Position`] and [`OwnLineage`] name.
    pub starts: BTreeMap<Fence, String>,
    pub covered: Option<Covered>,
    /// The state that a write may publish without asking.
    pub approved: Option<Signature>,
    /// The last [`OwnLineage::last_fence`] that we wrote. A higher one is swamp's.
    pub last_fence: Option<Fence>,
    /// The last restore dropped commits that the head's TXID holds past its mark.
    #[serde(default)]
    pub truncated: bool,
}

/// The copy after its last restore or acknowledgement, when it held exactly what a head publishes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Covered {
    pub position: Position,
    pub writer_fence: Fence,
    /// The id in the format marker.
    pub datastore: Option<String>,
    /// `None` if the sidecar was Litestream, which computes none, or the copy went past the mark.
    pub digest: Option<String>,
    pub file: Option<FileIdentity>,
    /// The `writer_fence` of a commit log. An older log that is put back has a lower one.
    pub log_fence: Option<Fence>,
}

impl Covered {
    pub(crate) fn parsed_digest(&self) -> Option<Digest> {
        u128::from_str_radix(self.digest.as_ref()?, 16).ok().map(Digest)
    }
}

/// Tells a file from a later one at its path. The inode number alone may be the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileIdentity {
    pub inode: u64,
    pub born: Option<SystemTime>,
}

impl From<&Metadata> for FileIdentity {
    fn from(file: &Metadata) -> Self {
        Self { inode: Inode::of(file).number, born: file.created().ok() }
    }
}

/// All that is known of a copy without opening it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Local {
    /// `None` if the database is missing or has no bytes.
    pub file: Option<FileIdentity>,
    pub position: Option<Position>,
    pub writing: Option<OwnLineage>,
    pub provenance: Provenance,
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;

    use super::*;
    use crate::record::{decode, encode};

    #[test]
    fn files_are_written_as_swamp_writes_them() {
        fn round_trip<T: Serialize + DeserializeOwned>(text: &'static str) {
            assert_eq!(encode(&decode::<T>(text.as_bytes()).unwrap()), text);
        }
        round_trip::<Position>(
            r#"{"format":1,"replicaRoot":"s3::acme:ds","lineageFence":7,"txid":"000000000000002a"}"#,
        );
        round_trip::<OwnLineage>(
            r#"{"replicaRoot":"s3::acme:ds","lineageFence":7,"lastFence":9,"previousLineages":[{"replicaRoot":"s3::acme:ds","fence":3}]}"#,
        );
        round_trip::<Verdict>(
            r#"{"lineageFence":7,"txid":"000000000000002a","checkedAt":"2026-10-28T12:00:00.000Z","ok":true,"snapshotTxid":"0000000000000001"}"#,
        );
    }
}
