//! The user's AWS configuration: credentials, default region and endpoint. It is read on first use.

use std::sync::Arc;
use std::time::Duration;

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::identity::IdentityCache;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use aws_types::service_config::ServiceConfigKey;
use tokio::sync::OnceCell;

use super::adapter::Adapter;
use crate::cache::WeakCache;
use crate::retry::Progress;
use crate::variable;

pub const DEFAULT_REGION: &str = "us-east-1";
/// A `credential_process` may be waiting for a person.
const SIGN_IN_LIMIT: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Environment(OnceCell<SdkConfig>);

impl Environment {
    pub fn shared() -> Arc<Self> {
        static ENVIRONMENT: WeakCache<(), Environment> = WeakCache::new();
        ENVIRONMENT.get((), |()| Self::default())
    }

    pub async fn config(&self) -> &SdkConfig {
        self.0.get_or_init(|| Box::pin(load())).await
    }
}

async fn load() -> SdkConfig {
    // The SDK's own chain ends at the instance metadata service, which costs a second off EC2.
    let region = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new())
        .or_else(DEFAULT_REGION);
    let adapter = Adapter::for_credentials();
    let config = aws_config::defaults(BehaviorVersion::latest())
        .region(region)
        .http_client(adapter.clone())
        .identity_cache(IdentityCache::lazy().load_timeout(SIGN_IN_LIMIT).build())
        .load()
        .await;
    let chain = config.credentials_provider().expect("the loader supplies the default chain");
    let provider = SharedCredentialsProvider::new(PatientChain { chain, adapter });
    config.into_builder().credentials_provider(provider).build()
}

/// The S3 endpoint from `AWS_ENDPOINT_URL_S3`, `AWS_ENDPOINT_URL` or the profile.
pub fn endpoint(config: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3");
    let key = key.env("AWS_ENDPOINT_URL").profile("endpoint_url").build().ok()?;
    let for_s3 = config.service_config().and_then(|services| services.load_config(key));
    for_s3.or(config.endpoint_url().map(String::from)).filter(|endpoint| !endpoint.is_empty())
}

/// Keys from the `LITESTREAM_` variables, which stand in for the `AWS_` ones that are unset.
pub fn litestream_keys() -> Option<Credentials> {
    let either =
        |name| variable(&format!("AWS_{name}")).or(variable(&format!("LITESTREAM_{name}")));
    variable("LITESTREAM_ACCESS_KEY_ID").or(variable("LITESTREAM_SECRET_ACCESS_KEY"))?;
    let (id, key) = (either("ACCESS_KEY_ID")?, either("SECRET_ACCESS_KEY")?);
    Some(Credentials::new(id, key, variable("AWS_SESSION_TOKEN"), None, "environment"))
}

/// The default credential chain. While it waits for a local program, such as a `credential_process`,
/// it reports progress, so that the request does not time out.
#[derive(Debug)]
struct PatientChain {
    chain: SharedCredentialsProvider,
    adapter: Adapter,
}

impl ProvideCredentials for PatientChain {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            let mut credentials = self.chain.provide_credentials();
            loop {
                match tokio::time::timeout(Duration::from_millis(500), &mut credentials).await {
                    Ok(outcome) => return outcome,
                    Err(_) if self.adapter.is_idle() => Progress::current().report(),
                    Err(_) => {}
                }
            }
        })
    }
}
