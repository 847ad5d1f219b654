//! The settings of an S3 store, and what they become for each provider.

use std::fmt::{self, Debug};

use base::{Error, Result};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::{check_bucket, endpoint_url, is_local};
use crate::Backend;

const PART_BYTES_MIN: u64 = 5 << 20;
const PART_BYTES_MAX: u64 = 5 << 30;

/// Text that no log or error may show.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// `None` leaves a setting to the provider's default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct S3Location {
    /// A name, or the ARN of an access point.
    pub bucket: String,
    /// Used as it stands: a key is the prefix, a slash and the rest.
    pub prefix: String,
    /// Leaves out that slash after an empty prefix, as swamp does and Litestream does not.
    pub bare_root: bool,
    /// As spelled. Without one: the AWS configuration's, or else Amazon.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub force_path_style: Option<bool>,
    pub skip_verify: bool,
    /// Used only together with the secret key.
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<Secret>,
    pub sign_payload: Option<bool>,
    pub require_content_md5: Option<bool>,
    pub storage_class: Option<String>,
    pub part_size: Option<u64>,
    pub concurrency: Option<usize>,
    /// Base64 of 32 bytes.
    pub sse_customer_key: Option<Secret>,
    pub sse_customer_algorithm: Option<String>,
    pub sse_kms_key_id: Option<String>,
}

impl S3Location {
    pub(crate) fn validate(&self) -> Result<()> {
        check_bucket(&self.bucket, Backend::S3)?;
        let endpoint = self.endpoint.as_deref().map(endpoint_url).transpose()?;
        let encrypts = self.customer_key()?.is_some();
        let in_clear = endpoint.is_some_and(|url| url.scheme() == "http" && !is_local(&url));
        let fault = if self.region.as_deref().is_some_and(|name| !Self::is_region(name)) {
            "region: must be a name such as us-east-1"
        } else if !(PART_BYTES_MIN..=PART_BYTES_MAX).contains(&self.part_bytes()) {
            "part-size: must be from 5MiB to 5GiB"
        } else if self.concurrency == Some(0) {
            "concurrency: must be greater than 0"
        } else if self.sse_customer_algorithm.as_ref().is_some_and(|name| name != "AES256") {
            "sse-customer-algorithm: must be AES256"
        } else if encrypts && self.sse_kms_key_id.is_some() {
            "sse-customer-key: cannot be used together with sse-kms-key-id"
        } else if encrypts && in_clear {
            "sse-customer-key: needs an https endpoint, because the key goes with every request"
        } else {
            return Ok(());
        };
        Err(Error::usage(fault))
    }

    /// A region becomes part of a host name.
    pub(crate) fn is_region(name: &str) -> bool {
        name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    }

    pub(crate) fn part_bytes(&self) -> u64 {
        self.part_size.unwrap_or(PART_BYTES_MIN)
    }

    pub(crate) fn customer_key(&self) -> Result<Option<[u8; 32]>> {
        let Some(Secret(text)) = &self.sse_customer_key else { return Ok(None) };
        let key = BASE64_STANDARD.decode(text.trim()).ok().and_then(|key| key.try_into().ok());
        key.map(Some).ok_or_else(|| Error::usage("sse-customer-key: must be 32 bytes in base64"))
    }

    /// The query parameters that hold no secret.
    pub(super) fn options(&self) -> Vec<(&'static str, Option<String>)> {
        fn text(value: Option<impl ToString>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        vec![
            ("endpoint", self.endpoint.clone()),
            ("region", self.region.clone()),
            ("forcePathStyle", text(self.force_path_style)),
            ("skipVerify", text(self.skip_verify.then_some(true))),
            ("signPayload", text(self.sign_payload)),
            ("requireContentMD5", text(self.require_content_md5)),
            ("storageClass", self.storage_class.clone()),
            ("partSize", text(self.part_size)),
            ("concurrency", text(self.concurrency)),
            ("sseKmsKeyId", self.sse_kms_key_id.clone()),
        ]
    }
}
