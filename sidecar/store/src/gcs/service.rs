//! The client of one GCS endpoint, shared by all its buckets, and the meaning of its errors.

use std::fmt::Display;
use std::sync::Arc;

use async_trait::async_trait;
use base::{Context, Error, Result, Secret, printable};
use gcloud_storage::client::google_cloud_auth::credentials::CredentialsFile;
use gcloud_storage::client::{Client, ClientConfig};
use gcloud_storage::http::Error as ClientError;
use http::header::{AUTHORIZATION, CONTENT_RANGE, LOCATION, RANGE};
use http::{HeaderValue, StatusCode};
use http_body_util::BodyExt;
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use tokio::sync::OnceCell;

use super::credentials::{self, ACTION, Tokens};
use crate::cache::WeakCache;
use crate::failure::{self, RequestError};
use crate::http::Http;
use crate::names::endpoint_url;
use crate::{clip, tls, variable};

pub const EMULATOR: &str = "STORAGE_EMULATOR_HOST";
/// How GCS starts its message when the object is missing and the bucket is not. It has no code for that.
pub const NO_SUCH_OBJECT: &str = "No such object";

pub struct Service {
    endpoint: Option<String>,
    client: OnceCell<Client>,
}

impl Service {
    pub fn shared(endpoint: Option<String>) -> Arc<Self> {
        static SERVICES: WeakCache<Option<String>, Service> = WeakCache::new();
        SERVICES
            .get(endpoint, |endpoint| Self { endpoint: endpoint.clone(), client: OnceCell::new() })
    }

    pub async fn client(&self) -> Result<&Client> {
        self.client.get_or_try_init(|| Box::pin(self.connect())).await
    }

    /// An emulator gets no token, which also keeps a token from travelling in the clear.
    pub fn is_emulator(&self) -> bool {
        let endpoint = self.endpoint.as_deref().and_then(|spelled| endpoint_url(spelled).ok());
        variable(EMULATOR).is_some() || endpoint.is_some_and(|url| url.scheme() == "http")
    }

    /// `None` for Google's own.
    pub fn endpoint(&self) -> Option<String> {
        let with_scheme =
            |host: String| if host.contains("://") { host } else { format!("http://{host}") };
        self.endpoint.clone().or_else(|| variable(EMULATOR).map(with_scheme))
    }

    async fn connect(&self) -> Result<Client> {
        let mut config = ClientConfig::default().anonymous();
        if let Some(endpoint) = self.endpoint() {
            let url = endpoint_url(&endpoint)?;
            let base = url.as_str().trim_end_matches('/');
            config.storage_endpoint = base.trim_end_matches("/storage/v1").into();
        }
        let mut transport = Transport { http: Http::shared(false), tokens: None };
        if !self.is_emulator() {
            match credentials::account().during(|| ACTION)? {
                Some(account)
                    if account.expose()["credential_source"]["environment_id"].is_string() =>
                {
                    config = federate_with_aws(config, account).await.during(|| ACTION)?;
                }
                account => transport.tokens = Some(Tokens::new(transport.http.clone(), account)),
            }
        }
        // The library wants a client to build its requests with. The transport sends them.
        let builds_requests = transport.http.client(false, true).await?.clone();
        config.http = Some(ClientBuilder::new(builds_requests).with(transport).build());
        Ok(Client::new(config))
    }
}

/// Trading an AWS identity for a token is left to the library.
async fn federate_with_aws(
    config: ClientConfig,
    account: Secret<serde_json::Value>,
) -> Result<ClientConfig> {
    if !tls::system_has_roots() {
        return Err(Error::failed("federation with AWS needs the system's CA certificates")
            .with_hint("install them, or name a bundle in SSL_CERT_FILE"));
    }
    let file = CredentialsFile::new_from_str(&account.expose().to_string()).await;
    let file = file.map_err(credentials::rejected)?;
    config.with_credentials(file).await.map_err(|error| federation_failure(&error))
}

fn federation_failure(error: &(dyn std::error::Error + 'static)) -> Error {
    match failure::causes(error).find_map(|cause| cause.downcast_ref::<reqwest::Error>()) {
        Some(cause) if cause.is_connect() || cause.is_timeout() || cause.is_request() => {
            failure::of_transport(cause)
        }
        _ => credentials::rejected(error),
    }
}

impl From<ClientError> for RequestError {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::HttpMiddleware(error) => {
                error.downcast().unwrap_or_else(|other| Error::failed(other).into())
            }
            ClientError::TokenSource(error) => federation_failure(&*error).into(),
            ClientError::HttpClient(error) => not_gcs(error.without_url()).into(),
            other => not_gcs(other).into(),
        }
    }
}

pub fn not_gcs(sign: impl Display) -> Error {
    let sign = printable(&sign.to_string());
    Error::failed(format!("the endpoint does not answer as GCS does ({sign})"))
}

/// Sends the library's requests through our exchange, and reads error replies that are not JSON too.
struct Transport {
    http: Arc<Http>,
    tokens: Option<Tokens>,
}

impl Transport {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, RequestError> {
        let query = request.url().query().unwrap_or_default();
        let opens_session = request.method() == "POST" && query.contains("uploadType=resumable");
        // The URL of an upload session is its own credential.
        let tokens = self.tokens.as_ref().filter(|_| !query.contains("upload_id="));
        let (mut head, body) =
            http::Request::<reqwest::Body>::try_from(request).map_err(Error::failed)?.into_parts();
        let content = body.collect().await.map_err(Error::failed)?.to_bytes();
        if let Some(tokens) = tokens {
            let bearer = HeaderValue::try_from(format!("Bearer {}", tokens.get().await?.expose()));
            head.headers.insert(AUTHORIZATION, bearer.map_err(credentials::rejected)?);
        }
        let range = head.headers.get(RANGE).and_then(|range| range.to_str().ok());
        let first =
            range.and_then(|range| range.strip_prefix("bytes=")?.split('-').next()?.parse().ok());
        let mut reply =
            self.http.exchange_with_bucket(http::Request::from_parts(head, content)).await?;
        // A server may ignore the range, and send everything.
        if let Some(first) = first
            && reply.status() == StatusCode::OK
            && !reply.headers().contains_key(CONTENT_RANGE)
        {
            reply = reply.map(|content| clip(&content, &(first..u64::MAX)));
        }
        match reply.status().as_u16() {
            200..300 | 308 if opens_session && !reply.headers().contains_key(LOCATION) => {
                Err(not_gcs("an upload got no session").into())
            }
            200..300 | 308 => Ok(reply.into()),
            status => {
                let json: serde_json::Value =
                    serde_json::from_slice(reply.body()).unwrap_or_default();
                let text = String::from_utf8_lossy(reply.body());
                let said = json["error"]["message"].as_str().unwrap_or(&text);
                let code = if said.starts_with(NO_SUCH_OBJECT) { NO_SUCH_OBJECT } else { "" };
                Err(RequestError {
                    status,
                    code: code.into(),
                    error: failure::of_status(status, said),
                })
            }
        }
    }
}

#[async_trait]
impl Middleware for Transport {
    async fn handle(
        &self,
        request: reqwest::Request,
        _: &mut http::Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        self.send(request).await.map_err(reqwest_middleware::Error::middleware)
    }
}
