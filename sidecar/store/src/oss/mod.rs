//! A store under a prefix of an Alibaba Cloud OSS bucket, through OSS's own API.

mod api;

use std::ffi::OsString;
use std::sync::Arc;

use base::{Error, Result, Secret};
use url::{Host, Url};

use self::api::{Oss, WORDS};
use crate::SharedStore;
use crate::backend::{Capabilities, Description, Driver, Layout, Place, Variables};
use crate::cache::WeakCache;
use crate::create_only::CreateOnly;
use crate::http::Http;
use crate::names::{check_bucket, endpoint_url, flat_spellings, is_region, split_host};
use crate::rest::{PART_BYTES, PARTS_AT_ONCE, Rest};
use crate::retry::{Retry, RetryPolicy};
use crate::setting::{Scope, Setting, Slot};

pub const DESCRIPTION: Description = Description {
    name: "oss",
    swamp_name: "oss",
    capabilities: Capabilities {
        layout: Layout::Flat,
        lists_stamps: false,
        may_hold_leases: false,
        ..Capabilities::BUCKET
    },
    variables: Variables { read: &["OSS_*"], routing: &[], paths: &[] },
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    region: Option<String>,
    endpoint: Option<String>,
    part_size: Option<u64>,
    concurrency: Option<usize>,
    access_key_id: Option<String>,
    secret_access_key: Option<Secret>,
}

impl Settings {
    fn region(&self) -> &str {
        self.region.as_deref().unwrap_or("cn-hangzhou")
    }

    /// The bucket goes before a host's name, and after an address.
    fn bucket_url(&self, bucket: &str) -> Result<String> {
        let own = || format!("oss-{}.aliyuncs.com", self.region());
        let url: Url = endpoint_url(&self.endpoint.clone().unwrap_or_else(own))?;
        let (scheme, server) = (url.scheme(), url.authority());
        Ok(match url.host() {
            Some(Host::Domain(name)) if name != "localhost" => {
                format!("{scheme}://{bucket}.{server}")
            }
            _ => format!("{scheme}://{server}/{bucket}"),
        })
    }
}

impl Driver for Settings {
    fn settings(&mut self) -> Vec<Setting<'_>> {
        let key_half = |key, slot, other| Setting {
            needs: Some(other),
            ..Setting::new(key, slot).only_in(Scope::Config)
        };
        let (id, secret) = ("access-key-id", "secret-access-key");
        vec![
            Setting::new("region", Slot::Text(&mut self.region)),
            Setting::new("endpoint", Slot::Text(&mut self.endpoint)),
            Setting::new("part-size", Slot::Bytes(&mut self.part_size)).only_in(Scope::Replica),
            Setting::new("concurrency", Slot::Count(&mut self.concurrency)).only_in(Scope::Replica),
            key_half(id, Slot::Text(&mut self.access_key_id), secret),
            key_half(secret, Slot::Secret(&mut self.secret_access_key), id),
        ]
    }

    /// As with Litestream, an `-internal` host gives only the region, so it works from anywhere.
    fn split_url<'a>(&mut self, _: &str, text: &'a str) -> Result<(String, &'a str)> {
        let (host, path) = split_host(text);
        let named = host.strip_suffix(".aliyuncs.com").and_then(|it| it.rsplit_once(".oss-"));
        self.region = named.map(|(_, region)| region.trim_end_matches("-internal").into());
        Ok((named.map_or(host, |(bucket, _)| bucket).into(), path))
    }

    fn spellings(&self, typed: Option<&str>, below: &str) -> Vec<OsString> {
        flat_spellings(typed, below)
    }

    fn validate(&self, bucket: &str) -> Result<()> {
        let fault = if !is_region(self.region()) {
            "region: must be a name such as cn-hangzhou"
        } else if self.part_size.is_some_and(|size| !(100 << 10..=5 << 30).contains(&size)) {
            "part-size: must be from 100KiB to 5GiB"
        } else if self.concurrency == Some(0) {
            "concurrency: must be greater than 0"
        } else {
            return check_bucket(bucket, "-").and(self.bucket_url(bucket)).map(drop);
        };
        Err(Error::usage(fault))
    }

    fn open(&self, Place { bucket, root, .. }: Place, policy: RetryPolicy) -> SharedStore {
        // A bucket with versioning accepts the condition of a write, and ignores it.
        static KNOWN: WeakCache<String, CreateOnly> = WeakCache::new();
        let url = self.bucket_url(bucket).unwrap_or_default();
        let create_only = KNOWN.get(url.clone(), |_| CreateOnly::default());
        create_only.distrust(url.clone());
        let keys = self.access_key_id.clone().zip(self.secret_access_key.clone());
        Arc::new(Rest {
            api: Arc::new(Oss::new(bucket, self.region(), keys)),
            words: &WORDS,
            http: Http::shared(false),
            bucket: bucket.into(),
            url,
            root: root.to_string_lossy().into(),
            create_only,
            part_bytes: self.part_size.unwrap_or(PART_BYTES),
            parts_at_once: self.concurrency.unwrap_or(PARTS_AT_ONCE),
            retry: Retry::new(policy),
        })
    }
}
