//! A store under a prefix of an Azure Blob Storage container.

mod api;
mod credentials;

use std::sync::Arc;

use base::{Error, Result, Secret};

use self::api::{Azure, WORDS};
use self::credentials::Credentials;
use crate::SharedStore;
use crate::backend::{Capabilities, Description, Driver, Place, Variables};
use crate::cache::WeakCache;
use crate::http::Http;
use crate::names::{check_bucket, endpoint_url};
use crate::rest::{PART_BYTES, PARTS_AT_ONCE, Rest};
use crate::retry::{Retry, RetryPolicy};
use crate::setting::{Scope, Setting, Slot};

pub const DESCRIPTION: Description = Description {
    name: "abs",
    swamp_name: "abs",
    capabilities: Capabilities::BUCKET,
    variables: Variables {
        read: &["LITESTREAM_AZURE_*", "AZURE_*", "IDENTITY_ENDPOINT", "IDENTITY_HEADER"],
        routing: &[],
        paths: &["AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CONFIG_DIR"],
    },
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    account_name: Option<String>,
    endpoint: Option<String>,
    account_key: Option<Secret>,
    sas_token: Option<Secret>,
}

impl Settings {
    /// Without a slash at the end.
    fn service_url(&self) -> Result<String> {
        let is_name = |name: &&String| name.chars().all(|c| c.is_ascii_alphanumeric());
        let own = |name| format!("https://{name}.blob.core.windows.net");
        let spelled = self.endpoint.clone().or(self.account_name.as_ref().filter(is_name).map(own));
        let spelled = spelled.ok_or_else(|| {
            Error::usage("an abs replica needs the name of its account, in letters and digits")
                .with_hint("write abs://ACCOUNT@CONTAINER/PATH, or set account-name")
        })?;
        Ok(endpoint_url(&spelled)?.as_str().trim_end_matches('/').into())
    }
}

impl Driver for Settings {
    fn settings(&mut self) -> Vec<Setting<'_>> {
        vec![
            Setting::new("account-name", Slot::Text(&mut self.account_name)),
            Setting::new("endpoint", Slot::Text(&mut self.endpoint)),
            Setting::new("account-key", Slot::Secret(&mut self.account_key)).only_in(Scope::Config),
            Setting::new("sas-token", Slot::Secret(&mut self.sas_token)).only_in(Scope::Config),
        ]
    }

    fn login_keys(&self) -> &'static [&'static str] {
        &["account-name"]
    }

    fn validate(&self, bucket: &str) -> Result<()> {
        check_bucket(bucket, "-$").and(self.service_url()).map(drop)
    }

    fn open(&self, Place { bucket, root, .. }: Place, policy: RetryPolicy) -> SharedStore {
        static ACCOUNTS: WeakCache<Settings, Azure> = WeakCache::new();
        Arc::new(Rest {
            api: ACCOUNTS.get(self.clone(), |settings| Azure(Credentials::new(settings.clone()))),
            words: &WORDS,
            http: Http::shared(false),
            bucket: bucket.into(),
            url: format!("{}/{bucket}", self.service_url().unwrap_or_default()),
            root: root.to_string_lossy().into(),
            create_only: Arc::default(),
            part_bytes: PART_BYTES,
            parts_at_once: PARTS_AT_ONCE,
            retry: Retry::new(policy),
        })
    }
}
