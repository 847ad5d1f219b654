//! Whether the databases of a config are safe, as another process can tell.
//!
//! `ok` needs evidence. A running `replicate` is asked over its socket, or else through its status
//! file. With none running, the database is compared with the newest file in its replica.

use std::path::Path;
use std::time::Duration;

use base::clock::blocking;
use base::{Code, Error, Kind, Result, Txid};
use engine::capture::open_view;
use engine::replicator::Settings;
use engine::restore::{Existing, existing};
use engine::state_dir::StateDir;
use futures::future::join_all;
use jiff::Timestamp;
use ltx::Header;
use replica::{Level, Replica};
use store::RetryPolicy;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::config::{Config, Database, real_path};
use crate::control::Client;
use crate::control::wire::DatabaseState;
use crate::status::LAG_TOLERANCE;
use crate::status_file::{StatusFile, WRITE_INTERVAL, wal_of};

const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);
const COMPARISONS_AT_ONCE: usize = 16;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// The longest that we watch a replica for the next upload, however long `sync-interval` is.
const WATCH_TIME_MAX: Duration = Duration::from_secs(15);

pub struct Finding {
    pub status: &'static str,
    pub txid: Option<Txid>,
    pub reason: Option<String>,
    pub hint: Option<String>,
}

impl Finding {
    /// Whether commits are known not to be reaching the replica.
    pub fn is_problem(&self) -> bool {
        matches!(self.status, "error" | "stopped")
    }

    fn plain(status: &'static str, txid: Option<Txid>) -> Self {
        Self { status, txid, reason: None, hint: None }
    }

    fn because(self, Error { message, hint, .. }: Error) -> Self {
        Self { reason: Some(message), hint, ..self }
    }
}

/// One for each database, in the same order.
pub async fn findings(config: &Config, databases: &[Database]) -> Vec<Finding> {
    let (told, comparisons) = (ask(config).await, Semaphore::new(COMPARISONS_AT_ONCE));
    let find = async |database: &Database| {
        let Settings { db, state_dir, .. } = &database.settings;
        if !db.exists() {
            return Ok(Finding::plain("no database", None));
        }
        let told = told.as_ref().map_err(Error::clone)?;
        if let Some(state) = told.iter().find(|state| Path::new(&state.path) == db) {
            return Ok(as_told(state));
        }
        // Another user may be unable to read the file, and yet be able to compare.
        let file = StatusFile::read(state_dir).unwrap_or_default();
        match file.filter(|file| file.replica == database.location.to_string()) {
            Some(file) if file.is_served(state_dir) => {
                Ok(as_told(&renewed(file, db, state_dir).await?.state))
            }
            last => {
                let _turn = comparisons.acquire().await;
                compare(database, last.and_then(|file| refusal(&file.state))).await
            }
        }
    };
    let failed = |error: Error| Finding::plain("error", None).because(error);
    let findings = join_all(databases.iter().map(find)).await;
    findings.into_iter().map(|found| found.unwrap_or_else(failed)).collect()
}

/// A database that a `replicate` has, or had last.
pub struct Replicated {
    /// `None` if it has ended or has stopped this database.
    pub pid: Option<u32>,
    pub replica: String,
    pub state: DatabaseState,
    /// Whether the database has commits that the replica lacks.
    pub is_ahead: bool,
    pub problem: Option<Error>,
}

/// The folder that a config gives the database, or else the one beside it or its link's target.
pub fn state_dir_of(db: &Path, config: Option<&Config>) -> StateDir {
    let configured = config.and_then(|config| config.database(db).ok());
    let beside = || Some(StateDir::beside(db)).filter(|dir| dir.path().exists());
    let found = configured.map(|database| database.settings.state_dir).or_else(beside);
    found.unwrap_or_else(|| StateDir::beside(&real_path(db)))
}

/// Needs no network. `None` if no `replicate` has left its status in the state folder.
pub async fn replicated(db: &Path, state_dir: &StateDir) -> Result<Option<Replicated>> {
    let Some(mut file) = StatusFile::read(state_dir)? else { return Ok(None) };
    if file.is_served(state_dir) {
        let mut problem = None;
        match renewed(file.clone(), db, state_dir).await {
            Ok(newer) => file = newer,
            Err(silent) => problem = Some(silent),
        }
        if file.is_served(state_dir) {
            let StatusFile { pid, replica, state, .. } = file;
            let problem = problem.or_else(|| refusal(&state)).or_else(|| stall(&state));
            let is_ahead = state.behind_since.is_some();
            return Ok(Some(Replicated { pid: Some(pid), replica, state, is_ahead, problem }));
        }
    }
    let StatusFile { replica, state, .. } = file;
    let (path, dir) = (db.to_owned(), state_dir.clone());
    let found = blocking(move || existing(&path, &dir)).await?;
    let is_ahead = matches!(found, Existing::Altered | Existing::Unreadable);
    let problem = match refusal(&state) {
        Some(refusal) if !matches!(found, Existing::Restored(_)) => Some(refusal),
        _ => is_ahead.then(|| {
            let cause = "no `replicate` has the database, and it has changed since its last upload";
            Error::of(Code::ReplicationStalled, cause).with_hint("start `replicate`")
        }),
    };
    Ok(Some(Replicated { pid: None, replica, state, is_ahead, problem }))
}

/// Waits for the daemon to write a status that is true of this moment or a later one.
async fn renewed(mut file: StatusFile, db: &Path, state_dir: &StateDir) -> Result<StatusFile> {
    let (asked_at, deadline) =
        (Timestamp::now(), Instant::now() + WRITE_INTERVAL + ANSWER_TIME_MAX);
    while file.written_at < asked_at && !file.is_current(db) {
        if Instant::now() >= deadline {
            let cause =
                format!("`replicate` (pid {}) has stopped reporting on the database", file.pid);
            return Err(Error::of(Code::SidecarFrozen, cause)
                .with_hint("it hangs, or its disk is full; see its log, and restart it"));
        }
        tokio::time::sleep(WRITE_INTERVAL / 10).await;
        file = StatusFile::read(state_dir)?.unwrap_or(file);
    }
    Ok(file)
}

fn refusal(state: &DatabaseState) -> Option<Error> {
    state.last_error().filter(|error| error.kind == Kind::Refused)
}

fn stall(state: &DatabaseState) -> Option<Error> {
    let cause = format!("replication is stalled: {}", state.stall.as_ref()?);
    let hint = state.last_error().and_then(|error| error.hint);
    let hint = hint.as_deref().unwrap_or("mend the cause; `replicate` keeps trying");
    Some(Error::of(Code::ReplicationStalled, cause).with_hint(hint))
}

/// The size of a database's WAL file.
pub fn wal_bytes(db: &Path) -> u64 {
    wal_of(db).metadata().map_or(0, |file| file.len())
}

/// What a running `replicate` says. The one error is a daemon that is there and does not answer.
async fn ask(config: &Config) -> Result<Vec<DatabaseState>> {
    let Some(socket) = &config.socket else { return Ok(Vec::new()) };
    match Client::new(&socket.path, ANSWER_TIME_MAX).state().await {
        Err(error) if !error.has_code(Code::SidecarNoAnswer) => Ok(Vec::new()),
        answer => answer,
    }
}

fn as_told(state: &DatabaseState) -> Finding {
    let txid = Txid::new(state.txid);
    match &state.stall {
        Some(reason) => {
            let hint = state.last_error().and_then(|error| error.hint);
            Finding { status: "error", txid, reason: Some(reason.clone()), hint }
        }
        None if !state.running => Finding::plain("stopped", txid),
        None if txid.is_none() => Finding::plain("not initialized", txid),
        None => Finding::plain("ok", txid),
    }
}

/// The database is safe if it equals the last upload, or if its own uploads are seen to go on.
/// Otherwise the `refusal` of its last `replicate` is the reason.
async fn compare(
    Database { settings, location, .. }: &Database,
    refusal: Option<Error>,
) -> Result<Finding> {
    if !settings.state_dir.path().exists() {
        return Ok(Finding::plain("not initialized", None));
    }
    let db = settings.db.clone();
    let digest = blocking(move || open_view(&db)?.table()).await?.digest();
    let replica = Replica::new(location.open(RetryPolicy::Brief), "");
    let deadline = Instant::now() + (settings.sync_interval + LAG_TOLERANCE).min(WATCH_TIME_MAX);
    let node = settings.state_dir.node();
    let first = newest(&replica).await?;
    let mut latest = first;
    loop {
        let txid = latest.map(|newest| newest.max);
        let is_ours = latest.is_some_and(|newest| Some(newest.node) == node);
        let is_moving = is_ours && txid > first.map(|newest| newest.max);
        if is_moving || latest.is_some_and(|newest| newest.digest == Some(digest)) {
            return Ok(Finding::plain("ok", txid));
        }
        if let Some(refusal) = refusal {
            return Ok(Finding::plain("error", txid).because(refusal));
        }
        if latest.is_some_and(|newest| newest.digest.is_none()) {
            let reason = "Litestream made the last upload, which cannot be compared; try `verify`";
            return Ok(Finding::plain("unknown", txid).because(Error::failed(reason)));
        }
        if Instant::now() >= deadline {
            let since = latest.map_or("never".into(), |newest| format!("{:.0}", newest.time));
            let by = if is_ours || latest.is_none() { "" } else { ", by another writer" };
            let reason = format!("the replica lacks commits (last upload: {since}{by})");
            return Ok(Finding::plain("error", txid).because(Error::failed(reason)));
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
        latest = newest(&replica).await?;
    }
}

async fn newest(replica: &Replica) -> Result<Option<Header>> {
    let catalog = replica.list().await?;
    let Some(file) = catalog.last(Level::ZERO) else { return Ok(None) };
    replica.header(file.id).await
}
