//! One HTTP exchange, with its progress reported. Every provider's client sends through here.

use std::convert::Infallible;
use std::fmt::{self, Debug};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use base::clock::blocking;
use base::mutex::lock;
use base::{Error, Result};
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Method, Request, Response, Uri};
use http_body::{Frame, SizeHint};
use reqwest::{Client, ClientBuilder, Url};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};
use url::Host;

use crate::cache::WeakCache;
use crate::carrier::CarrierSlot;
use crate::retry::{Progress, TIMEOUT_VARIABLE};
use crate::spares::{self, Role, Spares};
use crate::{failure, tls};

/// The environment variables that choose proxies, trust roots and the timeout.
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
    TIMEOUT_VARIABLE,
];
/// How long an unused connection is kept, if the provider keeps it too.
const IDLE_TIMEOUT: Duration = Duration::from_mins(15);
const FRAME_BYTES: u64 = 64 << 10;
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

/// By whether it speaks TLS, and whether it bypasses proxies. Loading trust roots takes longer than
/// the rest of a command, so plain HTTP goes without.
type Clients = [[OnceCell<Client>; 2]; 2];

#[derive(Default)]
pub struct Http {
    skip_verify: bool,
    clients: Clients,
    /// The clients that open the spares.
    openers: Clients,
    spares: Arc<Spares>,
    /// How many spares to open once the bucket's server is known.
    spares_wanted: AtomicUsize,
    /// Where the last request for a bucket went.
    bucket: Mutex<Option<Url>>,
    pub carrier: CarrierSlot,
}

impl Debug for Http {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Http")
    }
}

impl Http {
    pub fn shared(skip_verify: bool) -> Arc<Self> {
        static POOLS: WeakCache<bool, Http> = WeakCache::new();
        POOLS.get(skip_verify, |_| Self { skip_verify, ..Self::default() })
    }

    pub async fn client(&self, secure: bool, direct: bool) -> Result<&Client> {
        self.client_for(Role::Uses(self.spares.clone()), secure, direct).await
    }

    async fn client_for(&self, role: Role, secure: bool, direct: bool) -> Result<&Client> {
        let clients = if matches!(role, Role::Opens) { &self.openers } else { &self.clients };
        let skip_verify = self.skip_verify;
        let build = move || {
            // With HTTP/2 a retry would share the dead connection, and parts one TCP window.
            let builder = builder(secure && !skip_verify, direct)?
                .http1_only()
                .no_decompression()
                .redirect(reqwest::redirect::Policy::none())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .connector_layer(role)
                .tls_danger_accept_invalid_certs(skip_verify);
            builder.build().map_err(|error| failure::of_transport(&error))
        };
        clients[usize::from(secure)][usize::from(direct)].get_or_try_init(|| blocking(build)).await
    }

    pub fn open_ahead(self: &Arc<Self>, count: usize) {
        let bucket = lock(&self.bucket);
        let Some(url) = &*bucket else { return self.spares_wanted.store(count, Relaxed) };
        let (secure, direct) = (url.scheme() == "https", is_direct(url));
        self.spares.open(&url.origin(), count, || {
            let http = self.clone();
            async move { http.client_for(Role::Opens, secure, direct).await.ok().cloned() }
        });
    }

    pub fn is_for_bucket(&self, request: &Request<Bytes>) -> bool {
        let bucket = lock(&self.bucket).as_ref().map(Url::origin);
        url_of(request.uri()).is_ok_and(|url| Some(url.origin()) == bucket)
    }

    /// As [`Self::exchange`], for a request to the bucket and not to a source of credentials.
    pub async fn exchange_with_bucket(
        self: &Arc<Self>,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>> {
        *lock(&self.bucket) = Some(url_of(request.uri())?);
        let is_quick = WORK_BYTES.try_get().unwrap_or(0) < WORK_BYTES_PER_SECOND;
        if let wanted @ 1.. = self.spares_wanted.swap(0, Relaxed) {
            self.open_ahead(wanted);
        }
        if is_quick && let Some(reply) = self.carrier.carry(&request).await? {
            return Ok(reply);
        }
        self.exchange(request).await
    }

    /// Sends a request and reads the whole reply, whatever its status.
    pub async fn exchange(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        self.exchange_content(request.map(Content::Bytes)).await
    }

    pub async fn exchange_content(&self, request: Request<Content>) -> Result<Response<Bytes>> {
        let (mut head, content) = request.into_parts();
        // Google answers 411 to a request with no body that does not say so.
        if content.length() == 0 && [Method::POST, Method::PUT].contains(&head.method) {
            head.headers.insert(CONTENT_LENGTH, 0.into());
        }
        let url = url_of(&head.uri)?;
        let client = self.client(url.scheme() == "https", is_direct(&url)).await?;
        let (progress, sending) = (Progress::current(), Progress::default());
        let grace = content.length().min(BUFFERED_BYTES_MAX) / DRAIN_BYTES_PER_SECOND
            + WORK_BYTES.try_get().unwrap_or(0) / WORK_BYTES_PER_SECOND;
        let mut request = client.request(head.method, url.clone()).headers(head.headers);
        if content.length() > 0 {
            let listeners = [progress.clone(), sending.clone()];
            request =
                request.body(reqwest::Body::wrap(Outgoing { content, listeners, began: None }));
        }
        let mut reply = tokio::select! {
            biased;
            reply = spares::sending_to(url.origin(), request.send()) => {
                reply.map_err(|error| failure::of_transport(&error))?
            }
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

/// A client for other requests to `url`, with the trust roots and the proxy rules of the stores.
pub fn client_builder(url: &Url) -> Result<ClientBuilder> {
    builder(true, is_direct(url))
}

fn builder(with_roots: bool, direct: bool) -> Result<ClientBuilder> {
    let builder = if direct { Client::builder().no_proxy() } else { Client::builder() };
    Ok(match with_roots {
        true => builder.tls_backend_preconfigured(tls::config()?),
        false => builder.tls_certs_only([]),
    })
}

/// A proxy cannot reach this machine, nor the metadata server of its cloud.
fn is_direct(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_link_local(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => matches!(name, "localhost" | "metadata.google.internal"),
        None => false,
    }
}

/// A key may have `.` or `..` for a part, as Litestream's do in `s3://bucket`. URL parsing would
/// resolve those, unless the slash after them is escaped.
fn url_of(uri: &Uri) -> Result<Url> {
    let uri = uri.to_string();
    let (path, query) = uri.split_at(uri.find('?').unwrap_or(uri.len()));
    let path = path.replace("/./", "/.%2F").replace("/../", "/..%2F");
    Url::parse(&(path + query)).map_err(Error::usage)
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

/// What is left to send of a request's body.
#[derive(Clone)]
pub enum Content {
    Bytes(Bytes),
    File(Arc<File>, Range<u64>),
}

impl Content {
    pub fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }

    fn take(&mut self, length: usize) -> io::Result<Bytes> {
        match self {
            Self::Bytes(bytes) => Ok(bytes.split_to(length)),
            Self::File(file, range) => {
                let mut piece = vec![0; length];
                file.read_exact_at(&mut piece, range.start)?;
                range.start += length as u64;
                Ok(piece.into())
            }
        }
    }
}

/// A request body that reports each piece that the connection takes.
struct Outgoing {
    content: Content,
    listeners: [Progress; 2],
    began: Option<Instant>,
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if self.began.get_or_insert_with(Instant::now).elapsed() > BUFFER_FILL_TIME {
            self.listeners.iter().for_each(Progress::report);
        }
        let length = self.content.length().min(FRAME_BYTES) as usize;
        Poll::Ready((length > 0).then(|| self.content.take(length).map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.content.length() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.content.length())
    }
}
