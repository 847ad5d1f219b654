//! What a daemon leaves in a database's state folder: the status, for a `status` that has no socket
//! to ask, and the time of the last validation, for the next daemon.
//!
//! The file is rewritten every second while commits are on their way or uploads fail, so a reader can
//! tell a daemon that hangs. An idle database costs no write.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base::paths::companion;
use base::sys::platform;
use base::{Code, Error, Kind, Result};
use engine::state_dir::StateDir;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::real_path;
use crate::control::wire::DatabaseState;
use crate::member::{Member, Setup};

pub const WRITE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct StatusFile {
    pub pid: u32,
    /// Tells that process from a later one with its pid.
    process: Option<String>,
    pub replica: String,
    pub written_at: Timestamp,
    /// The WAL's mtime. A later one means writes that this status does not cover.
    wal_modified: Option<SystemTime>,
    pub state: DatabaseState,
}

impl StatusFile {
    /// `None` if there is none, or it is torn.
    pub fn read(state_dir: &StateDir) -> Result<Option<Self>> {
        Ok(state_dir.status()?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// When an earlier daemon last found this replica sound.
    pub fn last_validation(Setup { database, .. }: &Setup) -> Option<Timestamp> {
        let file = Self::read(&database.settings.state_dir).ok()??;
        file.state.verified_at.filter(|_| file.replica == database.location.to_string())
    }

    /// The lock speaks for a daemon in another container. A refused database has let go of it.
    pub fn is_served(&self, state_dir: &StateDir) -> bool {
        let is_alive = self.process.is_some() && self.process == process_identity(self.pid);
        self.state.running && (is_alive || state_dir.is_locked())
    }

    /// Whether it is still true, however old it is.
    pub fn is_current(&self, db: &Path) -> bool {
        is_halted(&self.state)
            || (is_at_rest(&self.state) && self.wal_modified == modified(&wal_of(db)))
    }
}

pub fn wal_of(db: &Path) -> PathBuf {
    companion(&real_path(db), "-wal")
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}

fn process_identity(pid: u32) -> Option<String> {
    let process = platform::process_entry(pid).filter(|process| !process.zombie)?;
    Some(format!("{} {}", platform::boot_id()?, process.start_time))
}

fn is_at_rest(state: &DatabaseState) -> bool {
    !state.running
        || (state.last_sync.is_some() && state.stall.is_none() && state.behind_since.is_none())
}

/// Whether it stays unreplicated until somebody acts.
fn is_halted(state: &DatabaseState) -> bool {
    let is_final = |it: Error| it.kind == Kind::Refused || it.has_code(Code::TooManyDatabases);
    state.last_error().is_some_and(is_final)
}

/// Keeps the files of a daemon's databases up to date.
pub struct Writer {
    process: Option<String>,
    /// For each database that has a file of ours: its WAL, and what the file says.
    written: BTreeMap<PathBuf, (PathBuf, Option<Summary>)>,
}

#[derive(PartialEq)]
struct Summary {
    wal_modified: Option<SystemTime>,
    running: bool,
    halted: bool,
    txid: u64,
    verified_at: Option<Timestamp>,
}

impl Writer {
    pub fn new() -> Self {
        Self { process: process_identity(std::process::id()), written: BTreeMap::new() }
    }

    pub fn write_changes(&mut self, members: &[Arc<Member>]) {
        let mut before = std::mem::take(&mut self.written);
        for member in members {
            if let Some(written) = self.write(member, before.remove(&member.path)) {
                self.written.insert(member.path.clone(), written);
            }
        }
    }

    fn write(
        &self,
        member: &Member,
        before: Option<(PathBuf, Option<Summary>)>,
    ) -> Option<(PathBuf, Option<Summary>)> {
        let database = &member.setup().ok()?.database;
        // Read before the state, which is then at least as new.
        let wal_modified = before.as_ref().map(|(wal, _)| modified(wal));
        let written_at = Timestamp::now();
        let state = DatabaseState::of(member.status(), written_at);
        let is_anothers =
            state.last_error().is_some_and(|it| it.has_code(Code::DatabaseHasAnotherSidecar));
        // A daemon that never had the database must not overwrite the file of one that has it.
        let has_had_it = before.is_some() || state.attached || state.txid > 0 || is_halted(&state);
        if is_anothers || !has_had_it {
            return None;
        }
        let (wal, last) = before.unwrap_or_else(|| (wal_of(&member.path), None));
        let wal_modified = wal_modified.unwrap_or_else(|| modified(&wal));
        let DatabaseState { running, txid, verified_at, .. } = state;
        let halted = is_halted(&state);
        let summary = Summary {
            wal_modified: wal_modified.filter(|_| running && !halted),
            running,
            halted,
            txid,
            verified_at,
        };
        let mut summary = (halted || is_at_rest(&state)).then_some(summary);
        if (summary.is_none() || summary != last) && member.path.exists() {
            let (pid, process) = (std::process::id(), self.process.clone());
            let replica = database.location.to_string();
            let file = StatusFile { pid, process, replica, written_at, wal_modified, state };
            if let Err(error) =
                database.settings.state_dir.save_status(&serde_json::to_vec(&file).ok()?)
            {
                tracing::debug!(%error, "cannot save the status");
                summary = None;
            }
        }
        Some((wal, summary))
    }
}
