//! The AWS SDK's HTTP client, on top of ours.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use aws_smithy_types::body::SdkBody;
use base::{Error, Result, redact};
use http::HeaderMap;
use http_body_util::BodyExt;
use tokio::sync::RwLock;

use crate::http::Http;
use crate::{failure, variable};

#[derive(Clone, Debug)]
pub struct Adapter {
    http: Arc<Http>,
    is_for_bucket: bool,
    /// Added to every request, unsigned.
    headers: HeaderMap,
    /// The SDK's timeout. Only its clients that fetch credentials set one.
    timeout: Option<Duration>,
    /// Each request holds it for reading while it is in flight.
    in_flight: Arc<RwLock<()>>,
}

impl Adapter {
    pub fn for_bucket(skip_verify: bool, headers: HeaderMap) -> Self {
        let http = Http::shared(skip_verify);
        Self { http, is_for_bucket: true, headers, timeout: None, in_flight: Arc::default() }
    }

    pub fn for_credentials() -> Self {
        Self { is_for_bucket: false, ..Self::for_bucket(false, HeaderMap::new()) }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.try_write().is_ok()
    }

    async fn send(self, request: HttpRequest) -> Result<HttpResponse> {
        let _in_flight = self.in_flight.read().await;
        let (mut head, body) = request.try_into_http1x().map_err(Error::failed)?.into_parts();
        head.headers.extend(self.headers);
        let content = body.collect().await.map_err(Error::failed)?.to_bytes();
        let logged = variable("LITESTREAM_S3_DEBUG")
            .map(|_| redact(&format!("{} {}", head.method, head.uri)));
        let request = http::Request::from_parts(head, content);
        let exchange = async {
            match self.is_for_bucket {
                true => self.http.exchange_with_bucket(request).await,
                false => self.http.exchange(request).await,
            }
        };
        let reply = match self.timeout {
            None => exchange.await?,
            Some(timeout) => tokio::time::timeout(timeout, exchange)
                .await
                .map_err(|_| failure::unreachable("the source of credentials did not answer"))??,
        };
        if let Some(request) = logged {
            let _ = writeln!(std::io::stderr(), "S3 {request}: {}", reply.status());
        }
        reply.map(SdkBody::from).try_into().map_err(Error::failed)
    }
}

impl HttpClient for Adapter {
    fn http_connector(
        &self,
        settings: &HttpConnectorSettings,
        _: &RuntimeComponents,
    ) -> SharedHttpConnector {
        let timeout = settings.connect_timeout().max(settings.read_timeout());
        SharedHttpConnector::new(Self { timeout, ..self.clone() })
    }
}

impl HttpConnector for Adapter {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let reply = self.clone().send(request);
        HttpConnectorFuture::new(async {
            reply.await.map_err(|error| ConnectorError::io(error.into()))
        })
    }
}
