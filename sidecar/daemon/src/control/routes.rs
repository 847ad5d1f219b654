//! What each request on the control socket does.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequest, Query, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base::{Code, Error, Result};
use http::{StatusCode, header};
use serde::{Deserialize, Serialize};
use serde_json::json;
use store::Backend;

use super::LITESTREAM_VERSION;
use super::wire::{
    DatabaseState, Databases, Failure, Info, Listed, ListedReplica, Outcome, Request, number,
};
use crate::config;
use crate::daemon::Daemon;
use crate::member::{Change, Member};
use crate::status::DatabaseStatus;

/// The most that a request's body may hold.
const REQUEST_BYTES_MAX: usize = 64 << 10;

/// Litestream's routes, and `GET /state`.
pub fn routes(daemon: Daemon) -> Router {
    Router::new()
        .route("/info", get(info))
        .route("/list", get(list))
        .route("/txid", get(txid))
        .route("/state", get(state))
        .route("/debug/sync-status", get(sync_status))
        .route("/sync", post(sync))
        .route("/start", post(start))
        .route("/stop", post(stop))
        .route("/register", post(register))
        .route("/unregister", post(unregister))
        .fallback((StatusCode::NOT_FOUND, "404 page not found\n"))
        .method_not_allowed_fallback((StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed\n"))
        .with_state(daemon)
}

type Reply = Result<Response, Rejection>;

struct Rejection(StatusCode, Box<Failure>);

fn reject(status: StatusCode, error: Error) -> Rejection {
    Rejection(status, Box::new(error.into()))
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        reject(StatusCode::INTERNAL_SERVER_ERROR, error)
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        (self.0, reply(self.1)).into_response()
    }
}

fn reply(body: impl Serialize) -> Response {
    let line = serde_json::to_string(&body).expect("a reply holds only text and numbers") + "\n";
    ([(header::CONTENT_TYPE, "application/json")], line).into_response()
}

fn outcome(status: &str, path: &Path, txid: Option<u64>) -> Outcome {
    let (status, path) = (status.into(), path.display().to_string());
    Outcome { status, path, txid, replicated_txid: None, replicas: Default::default() }
}

fn resolve(path: &Path) -> Result<PathBuf, Rejection> {
    let bad = |error| reject(StatusCode::BAD_REQUEST, error);
    if path.as_os_str().is_empty() {
        return Err(bad(Error::usage("path required")));
    }
    config::expand_path(path).map_err(|error| bad(error.during("invalid path")))
}

/// Reads the body whatever its content type, since `curl -d` names a form. The path is absolute.
impl<S: Sync> FromRequest<S> for Request {
    type Rejection = Response;

    async fn from_request(request: axum::extract::Request, _: &S) -> Result<Self, Response> {
        let invalid = |status, details: String| {
            let failure = Error::usage("invalid request body").into();
            Rejection(status, Box::new(Failure { details: Some(details), ..failure }))
                .into_response()
        };
        let body = axum::body::to_bytes(request.into_body(), REQUEST_BYTES_MAX).await;
        let body = body.map_err(|error| {
            let details = format!("{error}; a body may have {REQUEST_BYTES_MAX} bytes");
            invalid(StatusCode::PAYLOAD_TOO_LARGE, details)
        })?;
        let request: Self = serde_json::from_slice(&body)
            .map_err(|error| invalid(StatusCode::BAD_REQUEST, error.to_string()))?;
        Ok(Self { path: resolve(&request.path).map_err(IntoResponse::into_response)?, ..request })
    }
}

#[derive(Deserialize)]
struct Filter {
    #[serde(default)]
    path: PathBuf,
    #[serde(default)]
    replica: String,
}

impl Filter {
    fn one(&self, daemon: &Daemon) -> Result<Arc<Member>, Rejection> {
        daemon.member(&resolve(&self.path)?).map_err(|error| {
            reject(StatusCode::NOT_FOUND, Error { message: "database not found".into(), ..error })
        })
    }

    fn one_or_all(
        &self,
        daemon: &Daemon,
    ) -> Result<impl Iterator<Item = DatabaseStatus>, Rejection> {
        let all = self.path.as_os_str().is_empty();
        Ok(if all { daemon.statuses() } else { self.one(daemon)?.statuses() }.into_iter())
    }
}

fn replica_named(member: &Member, name: &str) -> Result<Option<usize>, Rejection> {
    member.replica_named(name).map_err(|error| reject(StatusCode::NOT_FOUND, error))
}

async fn info(State(daemon): State<Daemon>) -> Response {
    reply(Info {
        version: LITESTREAM_VERSION.into(),
        pid: std::process::id(),
        uptime_seconds: daemon.uptime().as_secs(),
        started_at: daemon.started_at,
        database_count: daemon.members().len(),
    })
}

async fn list(State(daemon): State<Daemon>) -> Response {
    let now = daemon.now();
    let word = |it: &DatabaseStatus| match (it.running, it.stall(now)) {
        (false, _) => "stopped",
        (true, Some(_)) => "stalled",
        (true, None) => "replicating",
    };
    let listed = |member: Arc<Member>| {
        let all = member.statuses();
        let worst = all.iter().find(|it| it.stall(now).is_some()).unwrap_or(&all[0]);
        let describe = |it: &DatabaseStatus| {
            let (status, last_sync_at) = (word(it).into(), it.state.last_sync);
            Some(ListedReplica { name: it.replica.clone()?, status, last_sync_at })
        };
        Listed {
            path: member.path.display().to_string(),
            status: word(worst).into(),
            last_sync_at: all.iter().map(|it| it.state.last_sync).min().flatten(),
            stall: worst.stall(now).map(|stall| worst.named_in(stall)),
            replicas: all.iter().filter_map(describe).collect(),
        }
    };
    reply(Databases { databases: daemon.members().into_iter().map(listed).collect() })
}

async fn txid(State(daemon): State<Daemon>, Query(filter): Query<Filter>) -> Reply {
    let member = filter.one(&daemon)?;
    let named = replica_named(&member, &filter.replica)?;
    let status =
        named.map_or_else(|| member.status(), |index| member.statuses().swap_remove(index));
    Ok(reply(json!({ "txid": number(status.state.txid) })))
}

async fn state(State(daemon): State<Daemon>, Query(filter): Query<Filter>) -> Reply {
    let databases =
        filter.one_or_all(&daemon)?.map(|it| DatabaseState::of(it, daemon.now())).collect();
    Ok(reply(Databases { databases }))
}

async fn sync_status(State(daemon): State<Daemon>, Query(filter): Query<Filter>) -> Reply {
    let describe = |database: DatabaseStatus| {
        let stall = database.stall(daemon.now());
        let DatabaseStatus { path, replica, state, .. } = database;
        let active = state.uploading.is_some();
        let mut item = json!({ "path": path.display().to_string(), "active": active });
        let details = [
            ("replica", replica.map(|name| json!(name))),
            ("operation", active.then(|| json!("sync"))),
            ("started_at", state.behind_since.map(|time| json!(time))),
            ("updated_at", state.last_sync.map(|time| json!(time))),
            ("txid", state.txid.map(|txid| json!(txid.get()))),
            ("wal_size", (state.wal_bytes > 0).then(|| json!(state.wal_bytes))),
            ("error", stall.map(|cause| json!(cause))),
        ];
        for (key, value) in details {
            if let Some(value) = value {
                item[key] = value;
            }
        }
        item
    };
    Ok(reply(Databases { databases: filter.one_or_all(&daemon)?.map(describe).collect() }))
}

/// Nothing is staged locally, so a sync without `wait` uploads too.
async fn sync(State(daemon): State<Daemon>, request: Request) -> Reply {
    let failed = |error: Error| match error.code {
        Some(Code::DatabaseNotRegistered) => reject(StatusCode::NOT_FOUND, error),
        Some(Code::DatabaseStopped) => reject(StatusCode::CONFLICT, error),
        _ => error.during("sync database").into(),
    };
    let member = daemon.member(&request.path).map_err(failed)?;
    let (only, all) =
        (replica_named(&member, &request.replica)?, member.replicator().map_err(failed)?);
    let synced = all.sync(only, request.limit()).await.map_err(failed)?;
    let status = match (synced.iter().any(|it| it.1.changed), request.wait) {
        (false, _) => "no_change",
        (true, true) => "synced",
        (true, false) => "synced_local",
    };
    let txid = Some(synced[0].1.txid.get());
    let replicas =
        synced.into_iter().filter_map(|(name, it)| Some((name?, it.txid.get()))).collect();
    Ok(reply(Outcome { replicated_txid: txid, replicas, ..outcome(status, &request.path, txid) }))
}

async fn start(State(daemon): State<Daemon>, request: Request) -> Reply {
    let change = daemon.start(&request.path).await?;
    let status = if change.made { "started" } else { "already_running" };
    Ok(reply(outcome(status, &request.path, Some(number(change.txid)))))
}

async fn stop(State(daemon): State<Daemon>, request: Request) -> Reply {
    let (path, limit) = (request.path.clone(), request.limit());
    let change = uncancellable(async move { daemon.stop(&path, limit).await }).await?;
    let status = if change.made { "stopped" } else { "already_stopped" };
    Ok(reply(outcome(status, &request.path, Some(number(change.txid)))))
}

async fn register(State(daemon): State<Daemon>, request: Request) -> Reply {
    let bad = |error| reject(StatusCode::BAD_REQUEST, error);
    if request.replica_url.is_empty() {
        return Err(bad(Error::usage("replica_url required")));
    }
    let mut database = config::Database::from_urls(request.path.clone(), &[&request.replica_url])
        .map_err(|error| bad(error.during("invalid replica url")))?;
    let location = &mut database.replicas[0].location;
    *location = location.clone().with_keys(daemon.keys.clone());
    let fallback = std::env::var("LITESTREAM_S3_ENDPOINT").ok().filter(|it| !it.is_empty());
    if let Some(endpoint) = fallback.filter(|_| location.backend() == Backend::S3)
        && location.text("endpoint").is_none()
    {
        let scheme = if endpoint.contains("://") { "" } else { "https://" };
        location.set_parameter("endpoint", &format!("{scheme}{endpoint}")).map_err(bad)?;
    }
    let status = if daemon.register(database).await? { "registered" } else { "already_registered" };
    Ok(reply(outcome(status, &request.path, None)))
}

async fn unregister(State(daemon): State<Daemon>, request: Request) -> Reply {
    let (path, limit) = (request.path.clone(), request.limit());
    let change = uncancellable(async move { daemon.remove(&path, limit).await }).await?;
    let status = if change.made { "unregistered" } else { "already_unregistered" };
    Ok(reply(outcome(status, &request.path, Some(number(change.txid)))))
}

/// A client that hangs up cancels its handler, which must not leave a database half stopped.
async fn uncancellable(
    work: impl Future<Output = Result<Change>> + Send + 'static,
) -> Result<Change> {
    tokio::spawn(work).await.map_err(Error::failed)?
}
