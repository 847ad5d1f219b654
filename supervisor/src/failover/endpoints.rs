//! `/readyz`, `/healthz` and `/metrics` of an instance, in either role.

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use base::{Txid, printable};
use daemon::Observer;
use http::{StatusCode, header};
use jiff::Timestamp;
use prometheus::{GaugeVec, Opts, Registry, TextEncoder};
use tokio::sync::watch;

use super::board::{Board, Posted, Role};

#[derive(Clone, Default)]
pub(super) struct Endpoints {
    pub board: Board,
    /// The holder's replicators.
    pub observer: watch::Sender<Option<Observer>>,
}

impl Endpoints {
    pub fn routes(&self) -> Router {
        Router::new()
            .route("/readyz", get(readiness))
            .route("/healthz", get(health))
            .route("/metrics", get(scrape))
            .with_state(self.clone())
    }
}

fn answer(objections: String) -> (StatusCode, String) {
    match objections.is_empty() {
        true => (StatusCode::OK, "ok\n".into()),
        false => (StatusCode::SERVICE_UNAVAILABLE, objections),
    }
}

async fn readiness(State(Endpoints { board, .. }): State<Endpoints>) -> (StatusCode, String) {
    let posted = board.borrow();
    answer(match (posted.facts.role, &posted.facts.holder) {
        _ if posted.is_ready => String::new(),
        (Role::Holder, _) => "holder, with its application starting or ending\n".into(),
        (Role::Standby, Some(holder)) => format!("standby; the lease is held by {holder}\n"),
        (Role::Standby, None) => "standby\n".into(),
    })
}

async fn health(State(endpoints): State<Endpoints>) -> (StatusCode, String) {
    let Posted { facts, is_warm, has_held, is_ready, .. } = &*endpoints.board.borrow();
    answer(match (&facts.problem, &*endpoints.observer.borrow()) {
        (Some(problem), _) => printable(&format!("standby: {problem}")) + "\n",
        (None, Some(observer)) if *is_ready || !has_held => observer.problems(),
        (None, _) if !is_warm && !has_held => "standby: starting\n".into(),
        // Between two roles, nothing is wrong.
        (None, _) => String::new(),
    })
}

async fn scrape(State(endpoints): State<Endpoints>) -> impl IntoResponse {
    render(&endpoints)
        .map(|text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

fn render(Endpoints { board, observer }: &Endpoints) -> prometheus::Result<String> {
    let Posted { facts, databases, .. } = board.borrow().clone();
    let registry = Registry::new_custom(Some("litestream".into()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let role = gauge("lease_role", "1 for the role that this instance has", &["role"])?;
    for it in [Role::Holder, Role::Standby] {
        role.with_label_values(&[it.name()]).set((it == facts.role).into());
    }
    let fence = gauge("lease_fence", "The fence of the lease, with its holder", &["holder"])?;
    let holder = facts.holder.as_deref().unwrap_or_default();
    fence.with_label_values(&[holder]).set(facts.fence.map_or(0, |it| it.get()) as f64);
    let lag = gauge("standby_lag_seconds", "How long a standby has been behind", &[])?;
    lag.with_label_values::<&str>(&[]).set(facts.lag(Timestamp::now()).as_secs_f64());
    let txid = gauge("standby_txid", "The TXID that a standby's database has", &["db"])?;
    for (db, followed) in databases.iter().filter(|_| facts.role == Role::Standby) {
        txid.with_label_values(&[db.to_string_lossy()])
            .set(followed.txid.map_or(0, Txid::get) as f64);
    }
    let replication = match &*observer.borrow() {
        Some(observer) => observer.metrics()?,
        None => TextEncoder::new().encode_to_string(&prometheus::gather())?,
    };
    Ok(TextEncoder::new().encode_to_string(&registry.gather())? + &replication)
}
