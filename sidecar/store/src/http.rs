//! One HTTP exchange, with its progress reported. Both providers' clients send through here.

use std::convert::Infallible;
use std::fmt::{self, Debug};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use base::clock::blocking;
use base::{Context, Error, Result};
use bytes::Bytes;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use reqwest::{Certificate, Client, Url};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use crate::cache::WeakCache;
use crate::retry::Progress;
use crate::{failure, variable};

/// The environment variables that choose proxies and trust roots.
pub const NETWORK_VARIABLES: &[&str] = &[
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "all_proxy",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];
/// How long an unused connection is kept, if the provider keeps it too.
const IDLE_TIMEOUT: Duration = Duration::from_mins(15);
const FRAME_BYTES: usize = 64 << 10;
/// Bytes sent within this time only fill socket buffers, even if nothing answers, so they are no
/// progress.
const BUFFER_FILL_TIME: Duration = Duration::from_millis(250);
/// The most that the buffers between us and the provider are taken to hold.
const BUFFERED_BYTES_MAX: u64 = 4 << 20;
/// The slowest rate at which those buffers are taken to drain.
const DRAIN_BYTES_PER_SECOND: u64 = 32 << 10;
/// The slowest rate at which a provider is taken to copy or assemble an object.
const WORK_BYTES_PER_SECOND: u64 = 4 << 20;
/// A reply's stated length is trusted up to this when making room for it.
const RESERVED_BYTES_MAX: u64 = 32 << 20;

tokio::task_local! {
    static WORK_BYTES: u64;
}

/// Runs requests whose answer is slow because the provider first copies or assembles `bytes`.
pub async fn with_server_work<T>(bytes: u64, requests: impl Future<Output = T>) -> T {
    WORK_BYTES.scope(bytes, requests).await
}

pub struct Http {
    skip_verify: bool,
    /// Loading trust roots takes longer than the rest of a command, so plain HTTP goes without.
    plain: OnceCell<Client>,
    secure: OnceCell<Client>,
}

impl Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Http")
    }
}

impl Http {
    pub fn shared(skip_verify: bool) -> Arc<Self> {
        static POOLS: WeakCache<bool, Http> = WeakCache::new();
        POOLS.get(skip_verify, |_| Self {
            skip_verify,
            plain: OnceCell::new(),
            secure: OnceCell::new(),
        })
    }

    pub async fn client(&self, secure: bool) -> Result<&Client> {
        let (cell, skip_verify) =
            (if secure { &self.secure } else { &self.plain }, self.skip_verify);
        cell.get_or_try_init(|| blocking(move || build_client(secure, skip_verify))).await
    }

    /// Sends a request and reads the whole reply, whatever its status.
    pub async fn exchange(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let (head, content) = request.into_parts();
        let url = Url::parse(&keep_dots(&head.uri.to_string())).map_err(Error::usage)?;
        let client = self.client(url.scheme() == "https").await?;
        let (progress, sending) = (Progress::current(), Progress::default());
        let grace = (content.len() as u64).min(BUFFERED_BYTES_MAX) / DRAIN_BYTES_PER_SECOND
            + WORK_BYTES.try_get().unwrap_or(0) / WORK_BYTES_PER_SECOND;
        let mut request = client.request(head.method, url.clone()).headers(head.headers);
        if !content.is_empty() {
            let listeners = [progress.clone(), sending.clone()];
            request =
                request.body(reqwest::Body::wrap(Outgoing { content, listeners, began: None }));
        }
        let mut reply = tokio::select! {
            biased;
            reply = request.send() => reply.map_err(|error| failure::of_transport(&error))?,
            never = report_hidden_progress(client, &url, grace, &sending, &progress) => match never {},
        };
        let room = reply.content_length().unwrap_or(0).min(RESERVED_BYTES_MAX);
        let mut content = Vec::with_capacity(room as usize);
        let broken = |error: reqwest::Error| failure::of_transport(&error.with_url(url.clone()));
        loop {
            if reply.status().is_success() {
                progress.report();
            }
            let Some(chunk) = reply.chunk().await.map_err(broken)? else { break };
            content.extend_from_slice(&chunk);
        }
        let mut response = Response::new(content.into());
        *response.status_mut() = reply.status();
        *response.headers_mut() = std::mem::take(reply.headers_mut());
        Ok(response)
    }
}

fn build_client(secure: bool, skip_verify: bool) -> Result<Client> {
    // With HTTP/2 a retry would share the dead connection, and parts would share one TCP window.
    let mut builder = Client::builder()
        .http1_only()
        .no_decompression()
        .redirect(reqwest::redirect::Policy::none())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .tls_danger_accept_invalid_certs(skip_verify);
    if !secure {
        builder = builder.tls_certs_only([]);
    } else if let Some(path) = variable("AWS_CA_BUNDLE") {
        let action = || format!("cannot read AWS_CA_BUNDLE {path}");
        let bundle = Certificate::from_pem_bundle(&std::fs::read(&path).during(action)?);
        builder = builder.tls_certs_merge(bundle.map_err(Error::failed).during(action)?);
    }
    builder.build().map_err(|error| failure::of_transport(&error))
}

/// A key may have `.` or `..` for a part, as Litestream's do in `s3://bucket`. URL parsing would
/// resolve those, unless the slash after them is escaped.
fn keep_dots(uri: &str) -> String {
    let (path, query) = uri.split_at(uri.find('?').unwrap_or(uri.len()));
    path.replace("/./", "/.%2F").replace("/../", "/..%2F") + query
}

/// Progress that we cannot see: buffers drain on a slow link, or the provider copies an object.
///
/// For `grace` seconds after the last byte left us, any answer from the same server to a trivial
/// request counts as progress. In an outage there is none, and the deadline runs as usual.
async fn report_hidden_progress(
    client: &Client,
    url: &Url,
    grace: u64,
    sending: &Progress,
    progress: &Progress,
) -> Infallible {
    let mut left = grace;
    loop {
        sleep(Duration::from_secs(1)).await;
        if sending.take() {
            left = grace;
        }
        if left > 0 {
            left -= 1;
            let probe = client.head(url.origin().ascii_serialization()).send().await;
            if probe.is_ok_and(|reply| !matches!(reply.status().as_u16(), 502..=504)) {
                progress.report();
            }
        }
    }
}

/// A request body that reports each piece that the connection takes.
struct Outgoing {
    content: Bytes,
    listeners: [Progress; 2],
    began: Option<Instant>,
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut TaskContext<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.began.get_or_insert_with(Instant::now).elapsed() > BUFFER_FILL_TIME {
            self.listeners.iter().for_each(Progress::report);
        }
        let length = self.content.len().min(FRAME_BYTES);
        Poll::Ready((length > 0).then(|| Ok(Frame::data(self.content.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.content.len() as u64)
    }
}
