//! What an instance says of itself, to its endpoints and to `status`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use base::{Txid, printable};
use datastore::Fence;
use datastore::lease::LeaseState;
use engine::state_dir::StateDir;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    #[default]
    Standby,
    Holder,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Standby => "standby",
            Self::Holder => "holder",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RoleFacts {
    pub role: Role,
    /// Who has the lease, for display. `None` while it is free.
    pub holder: Option<String>,
    pub fence: Option<Fence>,
    /// Since when a standby has been catching up, or unable to.
    pub behind_since: Option<Timestamp>,
    /// Why a standby cannot follow, or cannot see the lease.
    pub problem: Option<String>,
}

impl RoleFacts {
    pub fn lag(&self, now: Timestamp) -> Duration {
        let age = self.behind_since.map(|since| now.duration_since(since));
        age.and_then(|age| age.try_into().ok()).unwrap_or_default()
    }
}

#[derive(Clone, Default)]
pub(super) struct Posted {
    pub facts: RoleFacts,
    /// Whether a standby has had the replica's newest state since it became one.
    pub is_warm: bool,
    /// Whether its application has ever been started.
    pub has_held: bool,
    /// Whether a holder's application has been started, and has not been asked to end.
    pub is_ready: bool,
    pub databases: BTreeMap<PathBuf, Followed>,
}

#[derive(Clone)]
pub(super) struct Followed {
    /// That it was last brought to.
    pub txid: Option<Txid>,
    pub state_dir: StateDir,
    /// For display.
    pub replica: String,
}

pub(super) type Board = watch::Sender<Posted>;

pub(super) fn holder_of(lease: &LeaseState) -> String {
    let holder = lease.record.as_ref().map(|record| &record.holder);
    holder.map_or("an unknown instance".into(), |it| {
        format!("{} (pid {})", printable(&it.holder), it.pid)
    })
}
