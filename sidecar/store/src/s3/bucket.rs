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
use base::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue};
use md5::{Digest, Md5};

use super::adapter::Adapter;
use super::ambient::{self, Ambient, DEFAULT_REGION};
use super::provider::Provider;
use crate::location::endpoint_url;
use crate::shared::Shared;
use crate::{S3Location, Secret};

pub struct Bucket {
    /// The location, with no prefix.
    pub settings: S3Location,
    ambient: Arc<Ambient>,
    connection: Mutex<Option<Arc<Connection>>>,
    has_create_only: AtomicBool,
}

pub struct Connection {
    pub client: Client,
    pub provider: Provider,
    pub customer_key: Option<CustomerKey>,
}

/// The three values that SSE-C sends with every request for an object.
pub struct CustomerKey {
    pub algorithm: String,
    pub key: String,
    pub md5: String,
}

pub fn md5_base64(content: &[u8]) -> String {
    BASE64_STANDARD.encode(Md5::digest(content))
}

impl Bucket {
    pub fn shared(location: &S3Location) -> Arc<Self> {
        static BUCKETS: Shared<S3Location, Bucket> = Shared::new();
        BUCKETS.get(S3Location { prefix: String::new(), ..location.clone() }, |settings| {
            let endpoint = settings.endpoint.as_deref().and_then(|text| endpoint_url(text).ok());
            Self {
                settings: settings.clone(),
                ambient: Ambient::shared(),
                connection: Mutex::default(),
                has_create_only: Provider::at(endpoint.as_ref()).has_create_only().into(),
            }
        })
    }

    pub fn has_create_only(&self) -> bool {
        self.has_create_only.load(Ordering::Relaxed)
    }

    pub fn note_lack_of_create_only(&self) {
        self.has_create_only.store(false, Ordering::Relaxed);
    }

    pub async fn connection(&self) -> Result<Arc<Connection>> {
        let ambient = self.ambient.config().await;
        let mut slot = self.connection.lock().unwrap();
        match &*slot {
            Some(connection) => Ok(connection.clone()),
            None => Ok(slot.insert(Arc::new(self.connect(ambient)?)).clone()),
        }
    }

    /// Signs later requests for the region that the provider named.
    pub fn move_to(&self, region: &str) {
        if let Some(connection) = &mut *self.connection.lock().unwrap() {
            let config = connection.client.config().to_builder();
            let client = Client::from_conf(config.region(Region::new(region.to_owned())).build());
            let customer_key = self.customer_key().ok().flatten();
            *connection = Arc::new(Connection { client, customer_key, ..**connection });
        }
    }

    fn connect(&self, ambient: &aws_config::SdkConfig) -> Result<Connection> {
        let settings = &self.settings;
        let endpoint = settings.endpoint.clone().or_else(|| ambient::endpoint(ambient));
        S3Location { endpoint: endpoint.clone(), ..settings.clone() }.validate()?;
        let endpoint = endpoint.as_deref().map(endpoint_url).transpose()?;
        let provider = Provider::at(endpoint.as_ref());
        if !provider.has_create_only() {
            self.note_lack_of_create_only();
        }
        let mut headers = HeaderMap::new();
        if provider == Provider::Tigris {
            headers.insert("x-tigris-consistent", HeaderValue::from_static("true"));
        }
        let path_style = endpoint.is_some() && !settings.bucket.starts_with("arn:");
        let mut config = Builder::from(ambient)
            .http_client(Adapter::new(settings.skip_verify, headers))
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
        let for_endpoint = settings.endpoint.is_some().then(|| DEFAULT_REGION.into());
        if let Some(region) =
            settings.region.clone().filter(|name| !name.is_empty()).or(for_endpoint)
        {
            config = config.region(Region::new(region));
        }
        if let Some(keys) = self.keys().or_else(ambient::litestream_keys) {
            config = config.credentials_provider(keys);
        }
        let client = Client::from_conf(config.build());
        Ok(Connection { client, provider, customer_key: self.customer_key()? })
    }

    fn keys(&self) -> Option<Credentials> {
        let id = self.settings.access_key_id.as_ref()?;
        let Secret(key) = self.settings.secret_access_key.as_ref()?;
        (!id.is_empty() && !key.is_empty()).then(|| Credentials::new(id, key, None, None, "config"))
    }

    fn customer_key(&self) -> Result<Option<CustomerKey>> {
        Ok(self.settings.customer_key()?.map(|key| CustomerKey {
            algorithm: "AES256".into(),
            key: BASE64_STANDARD.encode(key),
            md5: md5_base64(&key),
        }))
    }
}
