//! The client of one GCS endpoint, shared by all its buckets, and the meaning of its errors.

use std::fmt::Display;
use std::sync::Arc;

use async_trait::async_trait;
use base::{Error, Result, printable};
use gcloud_storage::client::google_cloud_auth::credentials::CredentialsFile;
use gcloud_storage::client::google_cloud_auth::error::Error as AuthError;
use gcloud_storage::client::{Client, ClientConfig};
use gcloud_storage::http::Error as ClientError;
use http::header::LOCATION;
use http_body_util::BodyExt;
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use tokio::sync::OnceCell;

use crate::cache::WeakCache;
use crate::failure::{self, RequestError};
use crate::http::Http;
use crate::names::endpoint_url;
use crate::variable;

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

    async fn connect(&self) -> Result<Client> {
        let emulator = variable(EMULATOR)
            .map(|host| if host.contains("://") { host } else { format!("http://{host}") });
        let endpoint = self.endpoint.as_ref().or(emulator.as_ref());
        let endpoint = endpoint.map(|spelled| endpoint_url(spelled)).transpose()?;
        let http = Http::shared(false);
        let unused = http.client(false).await?.clone();
        let mut config = ClientConfig {
            http: Some(ClientBuilder::new(unused).with(Transport(http)).build()),
            ..ClientConfig::default()
        };
        if let Some(url) = &endpoint {
            let base = url.as_str().trim_end_matches('/');
            config.storage_endpoint = base.trim_end_matches("/storage/v1").into();
        }
        let config =
            if self.is_emulator() { Ok(config.anonymous()) } else { sign_in(config).await };
        Ok(Client::new(config.map_err(|error| unauthenticated(&error))?))
    }
}

async fn sign_in(config: ClientConfig) -> Result<ClientConfig, AuthError> {
    // Left to itself, the library passes over a bad file and asks the metadata server.
    match variable("GOOGLE_APPLICATION_CREDENTIALS") {
        Some(path) => config.with_credentials(CredentialsFile::new_from_file(path).await?).await,
        None => config.with_auth().await,
    }
}

fn unauthenticated(error: &(dyn std::error::Error + 'static)) -> Error {
    let action = "cannot load Google credentials";
    let transport = failure::causes(error).find_map(|cause| cause.downcast_ref::<reqwest::Error>());
    match (transport, error.downcast_ref()) {
        (Some(cause), _) if cause.is_connect() || cause.is_timeout() || cause.is_request() => {
            failure::of_transport(cause).during(action)
        }
        (_, Some(AuthError::TokenErrorResponse { status: status @ (429 | 500..), error, .. })) => {
            failure::of_status(*status, error).during(action)
        }
        _ => failure::credentials(printable(&format!("{action}: {error}"))).with_hint(
            "set GOOGLE_APPLICATION_CREDENTIALS, or run gcloud auth application-default login",
        ),
    }
}

impl From<ClientError> for RequestError {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::HttpMiddleware(error) => {
                error.downcast().unwrap_or_else(|other| Error::failed(other).into())
            }
            ClientError::TokenSource(error) => unauthenticated(&*error).into(),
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
struct Transport(Arc<Http>);

impl Transport {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, RequestError> {
        let query = request.url().query().unwrap_or_default();
        let opens_session = request.method() == "POST" && query.contains("uploadType=resumable");
        let (head, body) =
            http::Request::<reqwest::Body>::try_from(request).map_err(Error::failed)?.into_parts();
        let content = body.collect().await.map_err(Error::failed)?.to_bytes();
        let reply = self.0.exchange(http::Request::from_parts(head, content)).await?;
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
