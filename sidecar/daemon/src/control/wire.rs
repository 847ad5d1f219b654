//! The JSON bodies of the control socket. A TXID is a number here, and 0 is none.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use base::{Code, Error, Kind, Txid};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::status::DatabaseStatus;

/// The body of every `POST`. Each route reads the fields that it needs. It has no `Debug`,
/// since `replica_url` may hold a secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub path: PathBuf,
    pub wait: bool,
    /// In seconds. Anything below 1 means the default.
    pub timeout: Option<i64>,
    pub replica_url: String,
    /// The name of the one replica to sync.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub replica: String,
}

impl Request {
    pub(super) fn limit(&self) -> Duration {
        let seconds = self.timeout.filter(|&seconds| seconds > 0);
        Duration::from_secs(seconds.map_or(30, i64::unsigned_abs))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    pub version: String,
    pub pid: u32,
    pub uptime_seconds: u64,
    pub started_at: Timestamp,
    pub database_count: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Databases<T> {
    pub databases: Vec<T>,
}

/// An item of `GET /list`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    pub path: String,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_sync_at: Option<Timestamp>,
    /// The lag and its cause, when the status is `stalled`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall: Option<String>,
    /// Each, if there are several. The other fields are then those of the worst.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ListedReplica>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedReplica {
    pub name: String,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_sync_at: Option<Timestamp>,
}

/// The reply to every `POST`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub status: String,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub txid: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicated_txid: Option<u64>,
    /// The TXID of each replica that was synced, by its name, if the database has several.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replicas: BTreeMap<String, u64>,
}

/// An item of `GET /state`, a route that Litestream lacks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DatabaseState {
    pub path: String,
    /// The replica's name. A database with several has an item for each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    /// False after `stop`.
    pub running: bool,
    /// The lag and its cause, if commits are not getting through.
    pub stall: Option<String>,
    pub attached: bool,
    pub txid: u64,
    pub snapshot_txid: u64,
    pub behind_since: Option<Timestamp>,
    pub last_sync: Option<Timestamp>,
    pub last_ack: Option<Timestamp>,
    pub error: Option<(Timestamp, Failure)>,
    pub maintenance_error: Option<(Timestamp, Failure)>,
    pub uploading: Option<(u64, u64)>,
    pub db_bytes: u64,
    pub wal_bytes: u64,
    /// When `validation.interval` last found the replica sound.
    pub verified_at: Option<Timestamp>,
    /// Why the latest validation did not.
    pub verify_error: Option<(Timestamp, Failure)>,
}

pub(crate) fn number(txid: Option<Txid>) -> u64 {
    txid.map_or(0, Txid::get)
}

impl DatabaseState {
    pub fn last_error(&self) -> Option<Error> {
        self.error.clone().map(|(_, failure)| failure.into())
    }

    pub(crate) fn of(database: DatabaseStatus, now: Timestamp) -> Self {
        let stall = database.stall(now);
        let DatabaseStatus { path, replica, running, state, validation, .. } = database;
        let failure = |(at, error): (Timestamp, Error)| (at, error.into());
        Self {
            path: path.display().to_string(),
            replica,
            running,
            stall,
            attached: state.attached,
            txid: number(state.txid),
            snapshot_txid: number(state.snapshot),
            behind_since: state.behind_since,
            last_sync: state.last_sync,
            last_ack: state.last_ack,
            error: state.error.map(failure),
            maintenance_error: state.maintenance_error.map(failure),
            uploading: state.uploading,
            db_bytes: state.db_bytes,
            wal_bytes: state.wal_bytes,
            verified_at: validation.passed_at,
            verify_error: validation.error.map(failure),
        }
    }
}

/// An [`Error`] on the wire. Litestream's clients read only `error` and `details`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub error: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

const KINDS: [(Kind, &str); 6] = [
    (Kind::Usage, "usage"),
    (Kind::Unavailable, "unavailable"),
    (Kind::NotFound, "not_found"),
    (Kind::Damaged, "damaged"),
    (Kind::Refused, "refused"),
    (Kind::Failed, "failed"),
];

impl From<Error> for Failure {
    fn from(Error { kind, code, message, hint, .. }: Error) -> Self {
        let kind = KINDS.iter().find(|known| known.0 == kind).map(|known| known.1.into());
        Self {
            error: message,
            details: None,
            kind,
            code: code.map(|code| code.name().into()),
            hint,
        }
    }
}

impl From<Failure> for Error {
    fn from(Failure { error, kind, code, hint, .. }: Failure) -> Self {
        let known = KINDS.iter().find(|known| Some(known.1) == kind.as_deref());
        let kind = known.map_or(Kind::Failed, |known| known.0);
        Self { code: code.as_deref().and_then(Code::named), hint, ..Self::new(kind, error) }
    }
}
