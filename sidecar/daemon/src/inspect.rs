//! Whether the databases of a config are safe, as another process can tell.
//!
//! `ok` needs evidence. A running `replicate` is asked over its socket; without one, the database is
//! compared with the newest file in its replica.

use std::path::Path;
use std::time::Duration;

use base::clock::blocking;
use base::paths::companion;
use base::{Code, Result, Txid};
use engine::capture::View;
use futures::StreamExt;
use ltx::Header;
use replica::{Level, Replica};
use store::RetryPolicy;
use tokio::time::Instant;

use crate::config::{Config, Database, real_path};
use crate::control::Client;
use crate::control::wire::DatabaseState;
use crate::status::LAG_TOLERANCE;

const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);
const DATABASES_AT_ONCE: usize = 16;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// The longest that we watch a replica for the next upload, however long `sync-interval` is.
const WATCH_TIME_MAX: Duration = Duration::from_secs(15);

pub struct Finding {
    pub status: &'static str,
    pub txid: Option<Txid>,
    pub reason: Option<String>,
}

impl Finding {
    fn plain(status: &'static str, txid: Option<Txid>) -> Self {
        Self { status, txid, reason: None }
    }

    fn because(self, reason: impl ToString) -> Self {
        Self { reason: Some(reason.to_string()), ..self }
    }
}

/// One for each database, in the same order.
pub async fn findings(config: &Config, databases: &[Database]) -> Vec<Finding> {
    let told = ask(config).await;
    let findings = futures::stream::iter(databases).map(|database| find(database, &told));
    findings.buffered(DATABASES_AT_ONCE).collect().await
}

/// The size of a database's WAL file.
pub fn wal_bytes(db: &Path) -> u64 {
    companion(&real_path(db), "-wal").metadata().map_or(0, |file| file.len())
}

/// What a running `replicate` says. The one error is a daemon that is there and does not answer.
async fn ask(config: &Config) -> Result<Vec<DatabaseState>> {
    let Some(socket) = &config.socket else { return Ok(Vec::new()) };
    match Client::new(&socket.path, ANSWER_TIME_MAX).state().await {
        Err(error) if !error.has_code(Code::SidecarNoAnswer) => Ok(Vec::new()),
        answer => answer,
    }
}

async fn find(database: &Database, told: &Result<Vec<DatabaseState>>) -> Finding {
    let db = &database.settings.db;
    if !db.exists() {
        return Finding::plain("no database", None);
    }
    let failed = |error| Finding::plain("error", None).because(error);
    match told.as_ref().map(|told| told.iter().find(|state| Path::new(&state.path) == db)) {
        Ok(Some(state)) => as_told(state),
        Ok(None) => compare(database).await.unwrap_or_else(failed),
        Err(error) => failed(error.clone()),
    }
}

fn as_told(state: &DatabaseState) -> Finding {
    let txid = Txid::new(state.txid);
    match &state.stall {
        Some(reason) => Finding::plain("error", txid).because(reason),
        None if !state.running => Finding::plain("stopped", txid),
        None if txid.is_none() => Finding::plain("not initialized", txid),
        None => Finding::plain("ok", txid),
    }
}

/// The database is safe if it equals the last upload, or if its own uploads are seen to go on.
async fn compare(Database { settings, location, .. }: &Database) -> Result<Finding> {
    if !settings.state_dir.path().exists() {
        return Ok(Finding::plain("not initialized", None));
    }
    let db = settings.db.clone();
    let digest = blocking(move || View::open(&db)?.table()).await?.digest();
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
        if latest.is_some_and(|newest| newest.digest.is_none()) {
            let reason = "Litestream made the last upload, which cannot be compared; try `verify`";
            return Ok(Finding::plain("unknown", txid).because(reason));
        }
        if Instant::now() >= deadline {
            let since = latest.map_or("never".into(), |newest| format!("{:.0}", newest.time));
            let by = if is_ours || latest.is_none() { "" } else { ", by another writer" };
            let reason = format!("the replica lacks commits (last upload: {since}{by})");
            return Ok(Finding::plain("error", txid).because(reason));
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
