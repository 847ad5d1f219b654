//! The settings of an S3 store.

use base::{Error, Result, Secret};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::names::{endpoint_url, is_private, is_region};
use crate::setting::{Scope, Setting, Slot};

const PART_BYTES_MIN: u64 = 5 << 20;
pub const PART_BYTES_MAX: u64 = 5 << 30;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub region: Option<String>,
    /// As spelled. Without one: the AWS configuration's, or else Amazon.
    pub endpoint: Option<String>,
    pub force_path_style: Option<bool>,
    pub skip_verify: Option<bool>,
    pub sign_payload: Option<bool>,
    pub require_content_md5: Option<bool>,
    pub storage_class: Option<String>,
    pub part_size: Option<u64>,
    pub concurrency: Option<usize>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<Secret>,
    sse_customer_algorithm: Option<String>,
    sse_customer_key: Option<Secret>,
    pub sse_kms_key_id: Option<String>,
}

impl Settings {
    /// In the order of the config that swamp writes.
    pub fn all(&mut self) -> Vec<Setting<'_>> {
        use Slot::{Bytes, Count, Flag, Secret, Text, Unused};
        let new = Setting::new;
        let key_half = |key, slot, other| Setting { needs: Some(other), ..new(key, slot) };
        let encrypting =
            |key, slot, file_key| Setting { encrypts: true, file_key, ..new(key, slot) };
        let (id, secret) = ("access-key-id", "secret-access-key");
        let key_file = Some("sse-customer-key-path");
        vec![
            new("region", Text(&mut self.region)),
            new("endpoint", Text(&mut self.endpoint)),
            new("force-path-style", Flag(&mut self.force_path_style)),
            new("skip-verify", Flag(&mut self.skip_verify)),
            new("sign-payload", Flag(&mut self.sign_payload)),
            new("require-content-md5", Flag(&mut self.require_content_md5)),
            new("storage-class", Text(&mut self.storage_class)),
            new("part-size", Bytes(&mut self.part_size)).only_in(Scope::Replica),
            new("concurrency", Count(&mut self.concurrency)).only_in(Scope::Replica),
            key_half(id, Text(&mut self.access_key_id), secret).only_in(Scope::Config),
            key_half(secret, Secret(&mut self.secret_access_key), id).only_in(Scope::Config),
            new("sse-customer-algorithm", Text(&mut self.sse_customer_algorithm)),
            encrypting("sse-customer-key", Secret(&mut self.sse_customer_key), key_file),
            encrypting("sse-kms-key-id", Text(&mut self.sse_kms_key_id), None),
            // We never send `Accept-Encoding`, and we compute the key's MD5.
            new("sign-accept-encoding", Unused),
            new("sse-customer-key-md5", Unused).only_in(Scope::Url),
        ]
    }

    pub fn check(&self) -> Result<()> {
        let endpoint = self.endpoint.as_deref().map(endpoint_url).transpose()?;
        let encrypts = self.customer_key()?.is_some();
        let in_clear = endpoint.is_some_and(|url| url.scheme() == "http" && !is_private(&url));
        let fault = if self.region.as_deref().is_some_and(|name| !is_region(name)) {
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

    pub fn part_bytes(&self) -> u64 {
        self.part_size.unwrap_or(PART_BYTES_MIN)
    }

    pub fn customer_key(&self) -> Result<Option<Secret<[u8; 32]>>> {
        let Some(text) = &self.sse_customer_key else { return Ok(None) };
        let bytes = BASE64_STANDARD.decode(text.expose().trim()).unwrap_or_default();
        let key = <[u8; 32]>::try_from(bytes).map(|key| Some(Secret::new(key)));
        key.map_err(|_| Error::usage("sse-customer-key: must be 32 bytes in base64"))
    }
}
