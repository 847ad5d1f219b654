//! A store under a prefix of a Google Cloud Storage bucket, through the JSON API.
//!
//! It uses the `gcloud-storage` crate. Google's own `google-cloud-storage` lists and deletes only
//! over gRPC, which no emulator serves, so those paths could not be tested. It would also add about
//! 12 MB.

mod credentials;
mod service;
mod upload;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base::{Error, Result};
use bytes::Bytes;
use gcloud_storage::http::objects::Object;
use gcloud_storage::http::objects::delete::DeleteObjectRequest;
use gcloud_storage::http::objects::download::Range as ByteRange;
use gcloud_storage::http::objects::get::GetObjectRequest;
use gcloud_storage::http::objects::list::{ListObjectsRequest, ListObjectsResponse};
use gcloud_storage::http::objects::rewrite::RewriteObjectRequest;
use jiff::Timestamp;

use self::service::{EMULATOR, NO_SUCH_OBJECT, Service};
use crate::backend::{Capabilities, Description, Driver, Place, Variables};
use crate::cache::WeakCache;
use crate::create_only::CreateOnly;
use crate::failure::{self, RequestError};
use crate::http::with_server_work;
use crate::names::{check_bucket, endpoint_url};
use crate::objects::{self, Listing};
use crate::retry::{Retry, RetryPolicy};
use crate::setting::{Scope, Setting, Slot};
use crate::{Backend, Chunks, Entry, Put, SharedStore, Store, Written, clip};

pub const DESCRIPTION: Description = Description {
    name: "gs",
    swamp_name: "gcs",
    // The limit is one write a second.
    capabilities: Capabilities {
        rewrite_interval: Duration::from_millis(1200),
        ..Capabilities::BUCKET
    },
    variables: Variables {
        read: &["GOOGLE_APPLICATION_CREDENTIALS*", EMULATOR, "CLOUDSDK_*", "GCE_METADATA_HOST"],
        routing: &[EMULATOR],
        paths: &["GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"],
    },
};

/// The largest page that GCS gives. An emulator pages only when it is asked to.
const PAGE_ENTRIES: i32 = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// As spelled. Without one: `STORAGE_EMULATOR_HOST`, or else Google.
    endpoint: Option<String>,
}

impl Driver for Settings {
    fn settings(&mut self) -> Vec<Setting<'_>> {
        // In a config, `endpoint` is S3's.
        vec![Setting::new("endpoint", Slot::Text(&mut self.endpoint)).only_in(Scope::Url)]
    }

    fn validate(&self, bucket: &str) -> Result<()> {
        check_bucket(bucket, ".-_")?;
        self.endpoint.as_deref().map(endpoint_url).transpose().map(drop)
    }

    fn open(&self, Place { bucket, root, .. }: Place, policy: RetryPolicy) -> SharedStore {
        // Google enforces create-only, but some emulators do not.
        static KNOWN: WeakCache<(Option<String>, String), CreateOnly> = WeakCache::new();
        let service = Service::shared(self.endpoint.clone());
        let create_only = KNOWN.get((service.endpoint(), bucket.into()), |(endpoint, bucket)| {
            let known = CreateOnly::default();
            endpoint.iter().for_each(|endpoint| known.distrust(format!("{endpoint} {bucket}")));
            known
        });
        let root = root.to_string_lossy().into();
        Arc::new(Gcs {
            service,
            create_only,
            bucket: bucket.into(),
            root,
            retry: Retry::new(policy),
        })
    }
}

struct Gcs {
    service: Arc<Service>,
    create_only: Arc<CreateOnly>,
    bucket: String,
    /// What goes before every key.
    root: String,
    retry: Retry,
}

impl Gcs {
    fn full(&self, key: &str) -> String {
        format!("{}{key}", self.root)
    }

    fn object(&self, key: &str) -> GetObjectRequest {
        GetObjectRequest {
            bucket: self.bucket.clone(),
            object: self.full(key),
            ..Default::default()
        }
    }

    /// For a request that needs no object to exist, a 404 is about the bucket.
    fn about_bucket(&self, failed: RequestError) -> Error {
        if failed.status == 404 { failure::no_bucket(&self.bucket) } else { failed.error }
    }

    /// `None` where the object is missing, and its bucket is not.
    async fn found<T>(&self, reply: Result<T, RequestError>) -> Result<Option<T>> {
        match reply {
            Ok(value) => Ok(Some(value)),
            Err(failed) if failed.status != 404 => Err(failed.error),
            Err(failed) if failed.code == NO_SUCH_OBJECT => Ok(None),
            Err(_) => {
                let request = ListObjectsRequest { max_results: Some(1), ..self.under("") };
                self.page(&request).await.map(|_| None)
            }
        }
    }

    fn under(&self, prefix: &str) -> ListObjectsRequest {
        ListObjectsRequest {
            bucket: self.bucket.clone(),
            prefix: Some(self.full(prefix)),
            max_results: Some(PAGE_ENTRIES),
            ..Default::default()
        }
    }

    async fn page(&self, request: &ListObjectsRequest) -> Result<ListObjectsResponse> {
        let page = self.service.client().await?.list_objects(request).await;
        page.map_err(|error| self.about_bucket(error.into()))
    }

    async fn listing(&self, mut request: ListObjectsRequest) -> Result<Listing> {
        let mut listing = Listing::default();
        loop {
            let page = self.page(&request).await?;
            listing.entries.extend(page.items.into_iter().flatten().map(|object| Entry {
                size: object.size.max(0) as u64,
                time: stamp_of(&object),
                key: object.name,
            }));
            listing.folders.extend(page.prefixes.into_iter().flatten());
            if !listing.has_more(page.next_page_token)? {
                return Ok(listing);
            }
            request.page_token.clone_from(&listing.token);
        }
    }

    async fn delete_one(&self, key: &str, if_generation_match: Option<i64>) -> Result<()> {
        let (bucket, object) = (self.bucket.clone(), self.full(key));
        let request =
            DeleteObjectRequest { bucket, object, if_generation_match, ..Default::default() };
        let reply = self.service.client().await?.delete_object(&request).await;
        self.found(reply.map_err(RequestError::from)).await.map(drop)
    }
}

#[async_trait]
impl Store for Gcs {
    fn backend(&self) -> Backend {
        Backend::Gcs
    }

    fn has_create_only(&self) -> bool {
        !self.create_only.is_lacking()
    }

    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        Ok(Some(self.create_only.clone()))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        Ok(self.listing(self.under(prefix)).await?.objects(&self.root))
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        let request = ListObjectsRequest { delimiter: Some("/".into()), ..self.under(prefix) };
        Ok(self.listing(request).await?.names(&self.full(prefix)))
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let (first, last) = objects::byte_range(&range);
        let (object, bytes) = (self.object(key), ByteRange(Some(first), last));
        let reply = self.service.client().await?.download_object(&object, &bytes).await;
        let content = match reply.map_err(RequestError::from) {
            Err(failed) if failed.status == 416 => Some(Vec::new()),
            other => self.found(other).await?,
        };
        Ok(content.map(|content| clip(&content.into(), &(0..range.end.saturating_sub(first)))))
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        let reply = self.service.client().await?.get_object(&self.object(key)).await;
        Ok(self.found(reply.map_err(RequestError::from)).await?.as_ref().map(stamp_of))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.create_only.condition(how)?;
        upload::whole(self, key, content, how).await
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        upload::resumable(self, key, content, how).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        let client = self.service.client().await?;
        let mut request = RewriteObjectRequest {
            source_bucket: self.bucket.clone(),
            source_object: self.full(&from.key),
            destination_bucket: self.bucket.clone(),
            destination_object: self.full(to),
            // With nothing in it, the source's metadata is kept.
            destination_metadata: Some(Object::default()),
            ..Default::default()
        };
        loop {
            let reply = with_server_work(from.size, client.rewrite_object(&request)).await;
            let step = self.found(reply.map_err(RequestError::from)).await?;
            let step = step.ok_or_else(|| failure::no_source(&from.key))?;
            if step.done {
                return Ok(());
            }
            let token =
                step.rewrite_token.ok_or_else(|| service::not_gcs("a copy got no token"))?;
            request.rewrite_token = Some(token);
        }
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        objects::delete_each(keys, |key| self.delete_one(key, None)).await
    }
}

fn stamp_of(object: &Object) -> Timestamp {
    let created = || Timestamp::from_nanosecond(object.time_created?.unix_timestamp_nanos()).ok();
    objects::stamp_in(object.metadata.as_ref()).or_else(created).unwrap_or_default()
}
