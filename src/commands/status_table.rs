//! `status` as Litestream prints it: a row for each database of a config.
//!
//! A row says `ok` only on evidence. A running `replicate` is asked over its socket; without one,
//! the database is compared with the newest file in its replica.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use base::clock::blocking;
use base::paths::companion;
use base::{Code, Result, Txid, printable};
use daemon::LAG_TOLERANCE;
use daemon::config::{Config, Database, expand_path, real_path};
use daemon::control::Client;
use daemon::control::wire::DatabaseState;
use engine::capture::View;
use engine::replicator::recorded_node;
use futures::StreamExt;
use ltx::Header;
use replica::{Level, Replica};
use serde_json::json;
use store::Patience;
use tokio::time::Instant;

use crate::cli::ConfigArgs;
use crate::output::{self, whole_seconds};

const ANSWER_TIME_MAX: Duration = Duration::from_secs(3);
const DATABASES_AT_ONCE: usize = 16;
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// The longest that we watch a replica for the next upload, however long `sync-interval` is.
const WATCH_TIME_MAX: Duration = Duration::from_secs(15);

struct Finding {
    status: &'static str,
    txid: Option<Txid>,
    reason: Option<String>,
}

impl Finding {
    fn plain(status: &'static str, txid: Option<Txid>) -> Self {
        Self { status, txid, reason: None }
    }

    fn because(self, reason: impl ToString) -> Self {
        Self { reason: Some(reason.to_string()), ..self }
    }
}

pub async fn print(config: &ConfigArgs, filter: Option<&Path>, json: bool) -> Result<ExitCode> {
    let config = config.load()?;
    let mut databases = config.databases();
    if let Some(wanted) = filter.map(expand_path).transpose()? {
        databases.retain(|database| real_path(&database.settings.db) == real_path(&wanted));
    }
    let told = ask(&config).await;
    let rows: Vec<_> = futures::stream::iter(&databases)
        .map(async |database| row(&database.settings.db, find(database, &told).await))
        .buffered(DATABASES_AT_ONCE)
        .collect()
        .await;
    if json {
        let item = |([database, status, txid, wal], reason): &([String; 4], Option<String>)| {
            let mut item = json!({ "database": database, "status": status, "local_txid": txid, "wal_size": wal });
            reason.iter().for_each(|reason| item["reason"] = json!(reason));
            item
        };
        output::json(&rows.iter().map(item).collect::<Vec<_>>())?;
    } else {
        let header = ["database", "status", "local txid", "wal size"];
        output::table(header, rows.iter().map(|(cells, _)| cells.clone()))?;
        for ([db, ..], reason) in &rows {
            reason.iter().for_each(|why| output::note(printable(&format!("Warning: {db}: {why}"))));
        }
    }
    Ok(ExitCode::SUCCESS)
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
    if !settings.state_dir.exists() {
        return Ok(Finding::plain("not initialized", None));
    }
    let db = settings.db.clone();
    let digest = blocking(move || View::open(&db)?.table()).await?.digest();
    let replica = Replica::new(location.open(Patience::Brief), "");
    let deadline = Instant::now() + (settings.sync_interval + LAG_TOLERANCE).min(WATCH_TIME_MAX);
    let node = recorded_node(&settings.state_dir);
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
            let since = latest.map_or("never".into(), |newest| whole_seconds(newest.time));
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

fn row(db: &Path, Finding { status, txid, reason }: Finding) -> ([String; 4], Option<String>) {
    let wal = companion(&real_path(db), "-wal");
    let wal_bytes = std::fs::metadata(wal).map_or(0, |file| file.len());
    let wal_size = if db.exists() { si_bytes(wal_bytes) } else { "-".into() };
    let txid = txid.map_or("-".into(), |txid| txid.to_string());
    ([db.display().to_string(), status.into(), txid, wal_size], reason)
}

/// Two significant digits at least, as in `4.2 MB` and `16 kB`.
fn si_bytes(bytes: u64) -> String {
    let power = bytes.checked_ilog(1000).unwrap_or(0);
    let value = (bytes as f64 / 1000f64.powi(power as i32) * 10.0).round() / 10.0;
    let decimals = usize::from(power > 0 && value < 10.0);
    format!("{value:.decimals$} {}B", ["", "k", "M", "G", "T", "P", "E"][power as usize])
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_read_as_litestreams_do() {
        let sizes = [0, 32, 4152, 9990, 16_512, 4_161_232].map(super::si_bytes);
        assert_eq!(sizes, ["0 B", "32 B", "4.2 kB", "10 kB", "16 kB", "4.2 MB"]);
    }
}
