//! An HTTP server whose answers a test writes.

use std::path::Path;
use std::sync::{Arc, Mutex};

use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

pub struct Mock {
    pub endpoint: String,
    _server: AbortOnDropHandle<()>,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    /// The path and the query, as sent.
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Seen {
    pub async fn read(request: Request) -> Self {
        let (head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        let (method, target) = (head.method.to_string(), head.uri.to_string());
        Self { method, target, headers: head.headers, body }
    }

    /// Empty if it was not sent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

pub type Log = Arc<Mutex<Vec<Seen>>>;

impl Mock {
    pub async fn start<F>(answer: impl Fn(Request) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let routes = axum::Router::new().fallback(answer);
        let server = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { endpoint, _server: AbortOnDropHandle::new(server) }
    }

    /// `answer` gets each whole request, and how many came before it.
    pub async fn scripted(
        answer: impl Fn(&Seen, usize) -> Response + Clone + Send + Sync + 'static,
    ) -> (Self, Log) {
        let log = Log::default();
        let written = log.clone();
        let mock = Self::start(move |request| {
            let (answer, log) = (answer.clone(), written.clone());
            async move {
                let seen = Seen::read(request).await;
                let mut log = log.lock().unwrap();
                log.push(seen.clone());
                answer(&seen, log.len() - 1)
            }
        });
        (mock.await, log)
    }

    /// The same server at an `https` endpoint.
    pub async fn behind_tls(&self, certificate: &Path, key: &Path) -> Self {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
        let key = PrivateKeyDer::from_pem_file(key).unwrap();
        let config = config.unwrap().with_no_client_auth().with_single_cert(chain, key).unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("https://{}", listener.local_addr().unwrap());
        let upstream = self.endpoint.trim_start_matches("http://").to_owned();
        let server = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (client, upstream) = (acceptor.accept(client), upstream.clone());
                tokio::spawn(async move {
                    let mut upstream = TcpStream::connect(upstream).await?;
                    tokio::io::copy_bidirectional(&mut client.await?, &mut upstream).await
                });
            }
        });
        Self { endpoint, _server: AbortOnDropHandle::new(server) }
    }

    pub fn s3_url(&self) -> String {
        format!("s3://bkt/p?endpoint={}", self.endpoint)
    }
}

pub fn s3_error(status: u16, code: &str) -> Response {
    let body = format!("<Error><Code>{code}</Code><Message>said the mock</Message></Error>");
    (StatusCode::from_u16(status).unwrap(), body).into_response()
}

pub fn s3_ok(body: &str) -> Response {
    ([("etag", "\"tag\"")], body.to_owned()).into_response()
}
