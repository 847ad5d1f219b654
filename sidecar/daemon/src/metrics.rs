//! `/metrics` and `/healthz`, worked out from the replicators' states, with no request to a store.

use std::borrow::Cow;
use std::sync::atomic::Ordering;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use base::{Txid, printable};
use engine::replicator::Tally;
use http::{StatusCode, header};
use jiff::Timestamp;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use crate::daemon::Daemon;
use crate::recovery::DELETIONS_RECORDED;
use crate::status::DatabaseStatus;

/// A name without its `litestream_`, the help, and how to read the value.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const DATABASE_GAUGES: [Metric<DatabaseStatus>; 2] = [
    ("db_size", "Size of the database in bytes", |db| db.state.db_bytes as f64),
    ("wal_size", "Bytes of the WAL that are in use", |db| db.state.wal_bytes as f64),
];

const GAUGES: [Metric<DatabaseStatus>; 5] = [
    ("txid", "Newest TXID in the replica", |db| db.state.txid.map_or(0, Txid::get) as f64),
    ("disk_full", "1 while a full disk stalls replication", |db| is_disk_full(db).into()),
    ("last_ack_timestamp_seconds", "When an upload or a forced sync last succeeded", |db| {
        unix_seconds(db.state.last_ack)
    }),
    ("last_verification_timestamp_seconds", "When the replica last passed validation", |db| {
        unix_seconds(db.validation.passed_at)
    }),
    ("last_verification_failed", "1 if the latest validation did not pass", |db| {
        db.validation.error.is_some().into()
    }),
];

const COUNTERS: [Metric<DatabaseStatus>; 4] = [
    ("sync_count", "Syncs", |db| db.state.syncs.count as f64),
    ("sync_error_count", "Syncs that failed", |db| db.state.syncs.errors as f64),
    ("sync_seconds", "Time spent in syncs", |db| db.state.syncs.time.as_secs_f64()),
    ("compaction_verify_error_count", "Validations that found the replica broken", |db| {
        db.validation.broken_count as f64
    }),
];

const CHECKPOINT_COUNTERS: [Metric<Tally>; 3] = [
    ("checkpoint_count", "Checkpoints", |tally| tally.count as f64),
    ("checkpoint_error_count", "Checkpoints that failed", |tally| tally.errors as f64),
    ("checkpoint_seconds", "Time spent in checkpoints", |tally| tally.time.as_secs_f64()),
];

pub fn routes(daemon: Daemon) -> Router {
    Router::new().route("/metrics", get(scrape)).route("/healthz", get(health)).with_state(daemon)
}

/// A daemon's figures, for a caller that serves them with its own.
#[derive(Clone)]
pub struct Observer(pub(crate) Daemon);

impl Observer {
    pub fn problems(&self) -> String {
        problems(&self.0)
    }

    pub fn metrics(&self) -> prometheus::Result<String> {
        render(&self.0.statuses(), self.0.now())
    }

    /// A number that changes when any replica does. `None` while one awaits its first upload.
    pub fn progress(&self) -> Option<u64> {
        let states = self.0.statuses().into_iter().map(|db| db.state).filter(|it| it.attached);
        let deletions = DELETIONS_RECORDED.load(Ordering::Relaxed) << 32;
        states
            .map(|it| it.txid)
            .try_fold(deletions, |sum, txid| Some(sum.wrapping_add(txid?.get())))
    }
}

/// One line for each replica that is waited for and is not being replicated to.
fn problems(daemon: &Daemon) -> String {
    let line = |db: &DatabaseStatus| {
        let reason = db.named_in(db.why_not_replicating(daemon.now()).filter(|_| !db.is_optional)?);
        Some(printable(&format!("{}: {reason}", db.path.display())) + "\n")
    };
    daemon.statuses().iter().filter_map(line).collect()
}

async fn health(State(daemon): State<Daemon>) -> (StatusCode, String) {
    match problems(&daemon) {
        reasons if reasons.is_empty() => (StatusCode::OK, "ok\n".into()),
        reasons => (StatusCode::SERVICE_UNAVAILABLE, reasons),
    }
}

async fn scrape(State(daemon): State<Daemon>) -> impl IntoResponse {
    render(&daemon.statuses(), daemon.now())
        .map(|text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

fn render(databases: &[DatabaseStatus], now: Timestamp) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("litestream".into()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let counter = |name: &str, help: &str, labels: &[&str]| {
        let counter = CounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(counter.clone())).map(|()| counter)
    };
    // What the replicas of a database share is told once, by the one that has seen the most.
    let of_each = databases.chunk_by(|a, b| a.path == b.path);
    let of_each = of_each.filter_map(|all| all.iter().max_by_key(|it| it.state.wal_bytes_total));
    let whole: Vec<_> = of_each.map(|db| (db.path.to_string_lossy(), db)).collect();
    for (name, help, read) in DATABASE_GAUGES {
        let gauge = gauge(name, help, &["db"])?;
        whole.iter().for_each(|(path, db)| gauge.with_label_values(&[path]).set(read(db)));
    }
    let captured = counter("total_wal_bytes", "Bytes of WAL captured", &["db"])?;
    for (path, db) in &whole {
        captured.with_label_values(&[path]).inc_by(db.state.wal_bytes_total as f64);
    }
    for (name, help, read) in CHECKPOINT_COUNTERS {
        let counter = counter(name, help, &["db", "mode"])?;
        for (path, DatabaseStatus { state, .. }) in &whole {
            let of_mode = |mode| counter.with_label_values(&[&**path, mode]);
            of_mode("PASSIVE").inc_by(read(&state.passive_checkpoints));
            of_mode("TRUNCATE").inc_by(read(&state.truncate_checkpoints));
        }
    }

    // To Prometheus an empty label is none, so the series of a database with one replica stay the same.
    let count = if databases.iter().any(|db| db.replica.is_some()) { 2 } else { 1 };
    let labels = &["db", "replica"][..count];
    let values = |path: Cow<str>, db: &DatabaseStatus| {
        [path.into_owned(), db.replica.clone().unwrap_or_default()][..count].to_vec()
    };
    let each: Vec<_> =
        databases.iter().map(|db| (values(db.path.to_string_lossy(), db), db)).collect();
    for (name, help, read) in GAUGES {
        let gauge = gauge(name, help, labels)?;
        each.iter().for_each(|(values, db)| gauge.with_label_values(values).set(read(db)));
    }
    for (name, help, read) in COUNTERS {
        let counter = counter(name, help, labels)?;
        each.iter().for_each(|(values, db)| counter.with_label_values(values).inc_by(read(db)));
    }
    let lag = gauge("replication_lag_seconds", "Age of the oldest commit not uploaded", labels)?;
    let stalled = gauge("replication_stalled", "1 while commits do not get through", labels)?;
    let by_status = [labels, &["status"]].concat();
    let level0 = gauge("l0_retention_files_total", "Level 0 files by status", &by_status)?;
    for (of_replica, db) in &each {
        lag.with_label_values(of_replica).set(db.lag(now).as_secs_f64());
        stalled.with_label_values(of_replica).set(db.stall(now).is_some().into());
        // Litestream labels this one with the file's name, so the counts of files with one name add up.
        let named = values(db.path.file_name().unwrap_or_default().to_string_lossy(), db);
        let add = |status: &str, count: u64| {
            level0.with_label_values(&[&named[..], &[status.into()]].concat()).add(count as f64)
        };
        add("eligible", db.state.level0.eligible);
        add("not_compacted", db.state.level0.not_compacted);
        add("too_recent", db.state.level0.too_recent);
    }
    // The stores count their requests in the default registry.
    TextEncoder::new().encode_to_string(&[registry.gather(), prometheus::gather()].concat())
}

fn unix_seconds(time: Option<Timestamp>) -> f64 {
    time.map_or(0.0, |time| time.as_duration().as_secs_f64())
}

fn is_disk_full(database: &DatabaseStatus) -> bool {
    database.state.error.as_ref().is_some_and(|(_, error)| error.is_disk_full())
}
