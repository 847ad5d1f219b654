//! The SDK client of one bucket, shared by all its prefixes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use aws_sdk_s3::Client;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    Builder, Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation,
    StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use base::{Error, Result, Secret};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue};
use md5::{Digest, Md5};
use tokio::sync::OnceCell;

use super::adapter::Adapter;
use super::environment::{self, DEFAULT_REGION, Environment};
use super::errors;
use super::provider::Provider;
use super::settings::Settings;
use crate::cache::WeakCache;
use crate::create_only::{CreateOnly, Support};
use crate::failure::RequestError;
use crate::names::endpoint_url;

pub struct Bucket {
    /// A name, or the ARN of an access point.
    pub name: String,
    pub settings: Settings,
    environment: Arc<Environment>,
    connection: Mutex<Option<Arc<Connection>>>,
    pub create_only: Arc<CreateOnly>,
    /// Whether create-only holds for multipart uploads too. The first of those finds out.
    pub multipart_is_safe: OnceCell<bool>,
    /// The provider has refused an upload that had no `Content-MD5`.
    asked_for_md5: AtomicBool,
}

pub struct Connection {
    pub client: Client,
    pub provider: Provider,
    pub customer_key: Option<CustomerKey>,
}

/// What SSE-C sends with every request for an object, in base64.
#[derive(Clone)]
pub struct CustomerKey {
    pub key: Secret,
    pub md5: String,
}

pub fn md5_base64(content: &[u8]) -> String {
    BASE64_STANDARD.encode(Md5::digest(content))
}

impl Bucket {
    pub fn shared(name: &str, settings: &Settings) -> Arc<Self> {
        static BUCKETS: WeakCache<(String, Settings), Bucket> = WeakCache::new();
        BUCKETS.get((name.into(), settings.clone()), |_| Self {
            name: name.into(),
            settings: settings.clone(),
            environment: Environment::shared(),
            connection: Mutex::default(),
            create_only: Arc::default(),
            multipart_is_safe: OnceCell::new(),
            asked_for_md5: AtomicBool::new(false),
        })
    }

    pub fn wants_md5(&self) -> bool {
        self.settings.require_content_md5.unwrap_or(self.asked_for_md5.load(Ordering::Relaxed))
    }

    pub async fn connection(&self) -> Result<Arc<Connection>> {
        let defaults = self.environment.config().await;
        let mut slot = self.connection.lock().unwrap();
        match &*slot {
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot.insert(Arc::new(self.connect(defaults)?)).clone()),
        }
    }

    /// What a failed request means. A region that was only a guess is corrected for the next attempt.
    pub fn classify<E>(&self, error: SdkError<E>) -> RequestError
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let (failed, region) = errors::classify(&error, &self.name);
        let Some(region) = region else { return failed };
        let message = format!("the bucket {} is in the region {region}", self.name);
        let error = if self.settings.region.is_some() {
            Error::failed(message).with_hint(format!("set region to {region}, or omit it"))
        } else {
            self.set_region(region);
            Error::unavailable(message)
        };
        RequestError { error, ..failed }
    }

    /// As [`Self::classify`]. A bucket with Object Lock refuses an upload that has no checksum. Unless
    /// the settings decide, uploads then get an MD5, which the others are spared the cost of.
    pub fn classify_upload<E>(&self, error: SdkError<E>, had_md5: bool) -> RequestError
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let failed = self.classify(error);
        let may_want_md5 = matches!(
            failed.code.as_str(),
            "MissingContentMD5" | "InvalidRequest" | "InvalidDigest"
        );
        if had_md5 || !may_want_md5 || self.settings.require_content_md5.is_some() {
            return failed;
        }
        self.asked_for_md5.store(true, Ordering::Relaxed);
        RequestError { error: Error::unavailable(&failed.error), ..failed }
    }

    fn set_region(&self, region: &str) {
        if let Some(connection) = &mut *self.connection.lock().unwrap() {
            let config = connection.client.config().to_builder();
            let client = Client::from_conf(config.region(Region::new(region.to_owned())).build());
            let customer_key = connection.customer_key.clone();
            *connection = Arc::new(Connection { client, customer_key, ..**connection });
        }
    }

    fn connect(&self, defaults: &aws_config::SdkConfig) -> Result<Connection> {
        let mut settings = self.settings.clone();
        settings.endpoint = settings.endpoint.or_else(|| environment::endpoint(defaults));
        settings.check()?;
        let endpoint = settings.endpoint.as_deref().map(endpoint_url).transpose()?;
        let provider = Provider::at(endpoint.as_ref());
        match (provider.has_create_only(), &endpoint) {
            (Some(false), _) => self.create_only.set(Support::Rejected),
            (None, Some(url)) => self.create_only.distrust(format!("{url} {}", self.name)),
            _ => {}
        }
        let mut headers = HeaderMap::new();
        if provider == Provider::Tigris {
            headers.insert("x-tigris-consistent", HeaderValue::from_static("true"));
        }
        let path_style = endpoint.is_some() && !self.name.starts_with("arn:");
        let mut config = Builder::from(defaults)
            .http_client(Adapter::for_bucket(settings.skip_verify == Some(true), headers))
            .force_path_style(settings.force_path_style.unwrap_or(path_style))
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .request_checksum_calculation(match provider {
                Provider::Amazon => RequestChecksumCalculation::WhenSupported,
                _ => RequestChecksumCalculation::WhenRequired,
            });
        config.set_endpoint_url(endpoint.map(|url| url.as_str().trim_end_matches('/').into()));
        let for_endpoint = self.settings.endpoint.is_some().then(|| DEFAULT_REGION.into());
        if let Some(region) = settings.region.clone().or(for_endpoint) {
            config = config.region(Region::new(region));
        }
        if let Some(keys) = self.keys().or_else(environment::litestream_keys) {
            config = config.credentials_provider(keys);
        }
        let client = Client::from_conf(config.build());
        let customer_key = settings.customer_key()?.map(|key| CustomerKey {
            key: Secret::new(BASE64_STANDARD.encode(key.expose())),
            md5: md5_base64(key.expose()),
        });
        Ok(Connection { client, provider, customer_key })
    }

    fn keys(&self) -> Option<Credentials> {
        let id = self.settings.access_key_id.as_ref()?;
        let key = self.settings.secret_access_key.as_ref()?;
        Some(Credentials::new(id, key.expose(), None, None, "config"))
    }
}
