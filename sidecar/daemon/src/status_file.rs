//! What a daemon leaves in a database's state folder: the status, for a `status` that has no socket
//! to ask, and the time of the last validation, for the next daemon.
//!
//! The file is rewritten every second while commits are on their way or uploads fail, so a reader can
//! tell a daemon that hangs. An idle database costs no write.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base::paths::companion;
use base::sys::platform;
use base::{Code, Error, Kind, Result};
use engine::state_dir::StateDir;
use engine::wal::{Index, WalPosition};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::{Replication, real_path};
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
    /// The [`WalPosition`] of the newest commit that the daemon had seen.
    seen: Option<[u8; 20]>,
    pub state: DatabaseState,
}

impl StatusFile {
    /// `None` if there is none, or it is torn.
    pub fn read(state_dir: &StateDir) -> Result<Option<Self>> {
        Ok(state_dir.status()?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// Those that the last daemon wrote, one for each of its replicas, and the records beside each.
    pub fn read_all(state_dir: &StateDir) -> Result<Vec<(Self, StateDir)>> {
        let mut all = Vec::new();
        for dir in state_dir.of_every_replica() {
            all.extend(Self::read(&dir)?.map(|file| (file, dir)));
        }
        let writer = |file: &Self| (file.pid, file.process.clone());
        let last = all.iter().max_by_key(|it| it.0.written_at).map(|it| writer(&it.0));
        all.retain(|it| Some(writer(&it.0)) == last);
        all.sort_by(|a, b| a.0.state.replica.cmp(&b.0.state.replica));
        Ok(all)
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

    /// Whether the database has a commit that the daemon had not seen. The WAL's mtime cannot tell,
    /// because SQLite publishes a commit only after it has written and flushed it.
    ///
    /// The process must not have the database open: closing `-shm` would drop SQLite's locks on it.
    pub fn has_missed_a_commit(&self, db: &Path) -> bool {
        let mut header = [0; Index::BYTES];
        let read = File::open(companion(&real_path(db), "-shm"))
            .and_then(|mut shm| shm.read_exact(&mut header));
        let index = read.ok().and_then(|()| Index::parse(&header));
        (index.filter(|it| it.committed.0 > 0).zip(self.seen))
            .is_some_and(|(index, seen)| index.position() != WalPosition(seen))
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
#[derive(Default)]
pub struct Writer(BTreeMap<(PathBuf, usize), Written>);

struct Written {
    wal: PathBuf,
    /// What the file says, if that stays true until something happens.
    summary: Option<Summary>,
}

#[derive(PartialEq)]
struct Summary {
    wal_modified: Option<SystemTime>,
    seen: Option<WalPosition>,
    running: bool,
    halted: bool,
    txid: u64,
    verified_at: Option<Timestamp>,
}

impl Writer {
    pub fn write_changes(&mut self, members: &[Arc<Member>]) {
        let mut before = std::mem::take(&mut self.0);
        for member in members {
            for index in 0..member.setups.len() {
                let key = (member.path.clone(), index);
                self.0.extend(
                    write(member, index, before.remove(&key)).map(|written| (key, written)),
                );
            }
        }
    }
}

/// Writes the file of one replica. `None` if it is not this daemon's to write.
fn write(member: &Member, index: usize, before: Option<Written>) -> Option<Written> {
    let Replication { settings, location, .. } = &member.setups[index].database;
    let is_first = before.is_none();
    let Written { wal, summary: last } =
        before.unwrap_or_else(|| Written { wal: wal_of(&member.path), summary: None });
    // Read before the state, which is then at least as new.
    let (wal_modified, written_at) = (modified(&wal), Timestamp::now());
    let status = member.statuses().swap_remove(index);
    let (seen, state) = (status.state.seen, DatabaseState::of(status, written_at));
    let is_ours = match state.last_error().and_then(|error| error.code) {
        // A state folder of the wrong user's would be in the way of the right one.
        Some(Code::DatabaseHasAnotherSidecar | Code::DatabaseNotWritable) => false,
        _ => {
            !is_first || state.attached || (member.path.exists() && !settings.state_dir.is_locked())
        }
    };
    if !is_ours {
        return None;
    }
    let (halted, DatabaseState { running, txid, verified_at, .. }) = (is_halted(&state), &state);
    let mut summary = (halted || is_at_rest(&state)).then(|| Summary {
        wal_modified: wal_modified.filter(|_| *running && !halted),
        seen: seen.filter(|_| *running && !halted),
        running: *running,
        halted,
        txid: *txid,
        verified_at: *verified_at,
    });
    if (summary.is_none() || summary != last) && member.path.exists() {
        let (pid, replica) = (std::process::id(), location.to_string());
        let process = process_identity(pid);
        let seen = seen.map(|position| position.0);
        let file = StatusFile { pid, process, replica, written_at, wal_modified, seen, state };
        if let Err(error) = settings.state_dir.save_status(&serde_json::to_vec(&file).ok()?) {
            tracing::debug!(%error, "cannot save the status");
            summary = None;
        }
    }
    Some(Written { wal, summary })
}
