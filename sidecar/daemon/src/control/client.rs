//! Asking a daemon, ours or Litestream's, over its socket.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base::{Code, Error, Result, Txid};
use bytes::Bytes;
use engine::replicator::Synced;
use http::{Method, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio_util::task::AbortOnDropHandle;

use super::wire::{DatabaseState, Databases, Failure, Info, Outcome, Request};

const REPLY_BYTES_MAX: usize = 64 << 20;
/// The client waits this much longer than the daemon, whose own timeout error names the cause.
const REPLY_GRACE: Duration = Duration::from_secs(1);

/// One connection for each request. The daemon's errors come back with their kind, code and hint.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    timeout: Duration,
}

impl Client {
    pub fn new(socket: impl Into<PathBuf>, timeout: Duration) -> Self {
        Self { socket: socket.into(), timeout }
    }

    pub async fn info(&self) -> Result<Info> {
        self.get("/info").await
    }

    /// The state of every database. Litestream has no such route, and gives an error.
    pub async fn state(&self) -> Result<Vec<DatabaseState>> {
        Ok(self.get::<Databases<_>>("/state").await?.databases)
    }

    /// Returns once every commit made before the call is restorable.
    pub async fn sync(&self, db: &Path) -> Result<Synced> {
        self.sync_replica(db, None).await
    }

    /// The same for one replica, whether or not it is waited for.
    pub async fn sync_replica(&self, db: &Path, name: Option<&str>) -> Result<Synced> {
        let replica = name.unwrap_or_default().into();
        let request = Request { path: db.into(), wait: true, replica, ..Request::default() };
        let Outcome { status, txid, replicated_txid, .. } = self.act("/sync", request).await?;
        match replicated_txid.and_then(Txid::new) {
            Some(stored) if replicated_txid >= txid => {
                Ok(Synced { txid: stored, changed: status != "no_change" })
            }
            _ => Err(Error::unavailable("the daemon has not uploaded the newest commits yet")),
        }
    }

    /// Posts to one of Litestream's routes, and gives the daemon this client's time limit.
    pub async fn act(&self, route: &str, request: Request) -> Result<Outcome> {
        let timeout = Some(self.timeout.as_secs_f64().ceil() as i64);
        let patient = Self::new(&self.socket, self.timeout.saturating_add(REPLY_GRACE));
        patient.post(route, &Request { timeout, ..request }).await
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.call(Method::GET, route, Vec::new()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T> {
        self.call(Method::POST, route, serde_json::to_vec(body).map_err(Error::usage)?).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: Vec<u8>,
    ) -> Result<T> {
        let request = http::Request::builder()
            .method(method)
            .uri(route)
            .header(header::HOST, "litestream")
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::CONNECTION, "close")
            .body(Full::from(body))
            .map_err(Error::usage)?;
        let reply = tokio::time::timeout(self.timeout, self.exchange(request))
            .await
            .map_err(|_| self.no_answer(format!("nothing came in {:?}", self.timeout)))??;
        if reply.status().is_success() {
            return serde_json::from_slice(reply.body())
                .map_err(|error| Error::failed(error).during("failed to parse response"));
        }
        Err(match serde_json::from_slice::<Failure>(reply.body()) {
            Ok(failure) => failure.into(),
            Err(_) => Error::failed(format!("{route} was answered with {}", reply.status())),
        })
    }

    async fn exchange(&self, request: http::Request<Full<Bytes>>) -> Result<http::Response<Bytes>> {
        let stream = UnixStream::connect(&self.socket).await.map_err(|error| {
            Error::unavailable(format!("{}: {error}", self.socket.display()))
                .during("failed to connect to control socket")
                .with_code(Code::SidecarNotListening)
        })?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
            .await
            .map_err(|error| self.no_answer(error))?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let reply = sender.send_request(request).await.map_err(|error| self.no_answer(error))?;
        let (head, body) = reply.into_parts();
        let body = Limited::new(body, REPLY_BYTES_MAX).collect().await;
        let body = body.map_err(|error| self.no_answer(error))?.to_bytes();
        Ok(http::Response::from_parts(head, body))
    }

    fn no_answer(&self, cause: impl std::fmt::Display) -> Error {
        Error::unavailable(cause)
            .during(format!("no answer on the control socket {}", self.socket.display()))
            .with_code(Code::SidecarNoAnswer)
    }
}
