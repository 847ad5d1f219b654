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
use engine::state_dir::{LastRestore, StateDir};
use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use ltx::Header;
use replica::{Level, Replica};
use store::RetryPolicy;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::config::{Config, Database, Replication, real_path};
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

/// One for each replica, in the same order.
pub async fn findings(config: &Config, databases: &[Replication]) -> Vec<Finding> {
    let (told, comparisons) = (ask(config).await, Semaphore::new(COMPARISONS_AT_ONCE));
    let running_pid = config
        .databases()
        .iter()
        .flat_map(Database::replications)
        .find_map(|it| served(&it))
        .map(|file| file.pid);
    let find = async |database: &Replication| {
        let Settings { db, state_dir, .. } = &database.settings;
        let is_its =
            |state: &&DatabaseState| Path::new(&state.path) == db && state.replica == database.name;
        let state = told.iter().flatten().find(is_its);
        if !db.exists() {
            if state.is_some_and(|it| it.running && it.txid > 0) || served(database).is_some() {
                return Err(deleted(&database.location.to_string()));
            }
            return Ok(Finding::plain("no database", None));
        }
        told.as_ref().map_err(Error::clone)?;
        if let Some(state) = state {
            return Ok(as_told(state, state_dir));
        }
        if let Some(pid) = running_pid {
            taken_up(state_dir, pid).await?;
        }
        match status_file(database) {
            Some(file) if file.is_served(state_dir) => {
                Ok(as_told(&renewed(file, db, state_dir).await?.state, state_dir))
            }
            last => {
                let _turn = comparisons.acquire().await;
                compare(database, last.map(|file| file.state)).await
            }
        }
    };
    let failed = |error: Error| Finding::plain("error", None).because(error);
    let findings = join_all(databases.iter().map(find)).await;
    findings.into_iter().map(|found| found.unwrap_or_else(failed)).collect()
}

/// Another user may be unable to read the file, and yet be able to compare.
fn status_file(database: &Replication) -> Option<StatusFile> {
    let file = StatusFile::read(&database.settings.state_dir).ok()??;
    (file.replica == database.location.to_string()).then_some(file)
}

fn served(database: &Replication) -> Option<StatusFile> {
    status_file(database).filter(|file| file.is_served(&database.settings.state_dir))
}

/// Waits for the state folder, which a `replicate` makes for each database that it may write.
async fn taken_up(state_dir: &StateDir, pid: u32) -> Result<()> {
    let deadline = Instant::now() + WRITE_INTERVAL + ANSWER_TIME_MAX;
    while !state_dir.path().exists() {
        if Instant::now() >= deadline {
            let cause = format!(
                "`replicate` (pid {pid}) is running, and has never replicated this database"
            );
            return Err(Error::of(Code::ReplicationStalled, cause).with_hint(
                "see its log: it must be allowed to write the database and its folder, and it reads the config only at its start",
            ));
        }
        tokio::time::sleep(WRITE_INTERVAL / 10).await;
    }
    Ok(())
}

/// One replica of a database that a `replicate` has, or had last.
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

/// One for each replica, and none if no `replicate` has left its status in the state folder. It needs
/// no network. The caller must not have the database open.
pub async fn replicated(db: &Path, state_dir: &StateDir) -> Result<Vec<Replicated>> {
    let files = StatusFile::read_all(state_dir)?;
    try_join_all(files.iter().map(|(file, dir)| replicated_to(db, file.clone(), dir))).await
}

async fn replicated_to(
    db: &Path,
    mut file: StatusFile,
    state_dir: &StateDir,
) -> Result<Replicated> {
    if !db.exists() {
        let pid = file.is_served(state_dir).then_some(file.pid);
        let StatusFile { replica, state, .. } = file;
        let problem = Some(deleted(&replica));
        return Ok(Replicated { pid, replica, state, is_ahead: false, problem });
    }
    let restore = state_dir.last_restore();
    if file.is_served(state_dir) {
        let mut problem = None;
        match renewed(file.clone(), db, state_dir).await {
            Ok(newer) => file = newer,
            Err(silent) => problem = Some(silent),
        }
        if file.is_served(state_dir) {
            let has_missed_a_commit = file.has_missed_a_commit(db);
            let StatusFile { pid, replica, state, .. } = file;
            let problem = problem.or_else(|| needs_restart(&state, restore));
            let problem = problem.or_else(|| refusal(&state)).or_else(|| stall(&state));
            let state = after(restore, state);
            let is_ahead = state.behind_since.is_some() || has_missed_a_commit;
            return Ok(Replicated { pid: Some(pid), replica, state, is_ahead, problem });
        }
    }
    let StatusFile { replica, state, .. } = file;
    let state = after(restore, state);
    let is_ahead =
        matches!(examine(db, state_dir).await?, Existing::Altered | Existing::Unreadable);
    let problem = refusal(&state).or_else(|| rollback(restore?)).or_else(|| {
        is_ahead.then(|| {
            let cause = "no `replicate` has the database, and it has changed since its last upload";
            Error::of(Code::ReplicationStalled, cause).with_hint("start `replicate`")
        })
    });
    Ok(Replicated { pid: None, replica, state, is_ahead, problem })
}

async fn examine(db: &Path, state_dir: &StateDir) -> Result<Existing> {
    let (db, state_dir) = (db.to_owned(), state_dir.clone());
    blocking(move || existing(&db, &state_dir)).await
}

/// A restore outdates the TXID that `replicate` last reported, and the errors from before it.
fn after(restore: Option<LastRestore>, mut state: DatabaseState) -> DatabaseState {
    if let Some(restore) = restore {
        state.txid = restore.txid.get();
        for error in [&mut state.error, &mut state.maintenance_error] {
            error.take_if(|(at, _)| *at < restore.at);
        }
    }
    state
}

/// A running `replicate` does not look again at a database that it has refused.
fn needs_restart(state: &DatabaseState, restore: Option<LastRestore>) -> Option<Error> {
    let is_outdated = refusal(state).is_some() && refusal(&after(restore, state.clone())).is_none();
    let cause =
        "the database has been restored since `replicate` refused it, and is not being replicated";
    let stalled = || Error::of(Code::ReplicationStalled, cause).with_hint("restart `replicate`");
    restore.filter(|_| is_outdated).map(|restore| rollback(restore).unwrap_or_else(stalled))
}

fn rollback(LastRestore { txid, is_rollback, .. }: LastRestore) -> Option<Error> {
    is_rollback.then(|| {
        let cause = format!("the database was restored to the earlier TXID {txid}, so the next start of `replicate` will refuse it");
        Error::of(Code::ReplicaWouldBeBuried, cause).with_hint(
            "to make it the newest state, start `replicate` once with -allow-bury. To go on from the replica instead, run `restore -force`",
        )
    })
}

fn deleted(replica: &str) -> Error {
    Error::of(Code::CopyMissing, "the database has been deleted or moved").with_hint(format!(
        "stop the application and `replicate`, then put the file back or `restore` it from {replica}"
    ))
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

fn as_told(state: &DatabaseState, state_dir: &StateDir) -> Finding {
    let restore = state_dir.last_restore();
    if let Some(error) = needs_restart(state, restore) {
        return Finding::plain("error", restore.map(|it| it.txid)).because(error);
    }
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
/// Otherwise the reason is a refusal in the `last` report of a `replicate`, or a rollback.
async fn compare(
    Replication { settings, location, .. }: &Replication,
    last: Option<DatabaseState>,
) -> Result<Finding> {
    if !settings.state_dir.path().exists() {
        return Ok(Finding::plain("not initialized", None));
    }
    let (db, restore) = (settings.db.clone(), settings.state_dir.last_restore());
    let refusal = last.and_then(|state| refusal(&after(restore, state)));
    let digest = match restore {
        // Installing a state may change the counters in page 1.
        Some(restore)
            if examine(&db, &settings.state_dir).await? == Existing::Restored(restore.txid) =>
        {
            restore.digest
        }
        _ => blocking(move || open_view(&db)?.table()).await?.digest(),
    };
    let replica = Replica::new(location.open(RetryPolicy::Brief), "");
    let deadline = Instant::now() + (settings.sync_interval + LAG_TOLERANCE).min(WATCH_TIME_MAX);
    let node = settings.state_dir.node();
    let first = match newest(&replica).await {
        // The state folder is Litestream 0.3's.
        Err(error) if node.is_none() && error.has_code(Code::ReplicaLayoutUnsupported) => {
            return Ok(Finding::plain("not initialized", None).because(error));
        }
        first => first?,
    };
    let mut latest = first;
    loop {
        let txid = latest.map(|newest| newest.max);
        let is_ours = latest.is_some_and(|newest| Some(newest.node) == node);
        let is_moving = is_ours && txid > first.map(|newest| newest.max);
        if is_moving || latest.is_some_and(|newest| newest.digest == Some(digest)) {
            return Ok(Finding::plain("ok", txid));
        }
        let overtaken = restore.filter(|restore| Some(restore.txid) < txid);
        let txid = restore.map(|restore| restore.txid).or(txid);
        if let Some(reason) = refusal.clone().or_else(|| rollback(overtaken?)) {
            return Ok(Finding::plain("error", txid).because(reason));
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
