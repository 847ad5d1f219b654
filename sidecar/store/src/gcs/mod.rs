//! A store under a prefix of a Google Cloud Storage bucket, through the JSON API.

mod service;
mod upload;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use base::{Error, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use gcloud_storage::http::objects::Object;
use gcloud_storage::http::objects::delete::DeleteObjectRequest;
use gcloud_storage::http::objects::download::Range as ByteRange;
use gcloud_storage::http::objects::get::GetObjectRequest;
use gcloud_storage::http::objects::list::{ListObjectsRequest, ListObjectsResponse};
use gcloud_storage::http::objects::rewrite::RewriteObjectRequest;
use jiff::Timestamp;

use self::service::{Refusal, Service};
use super::http::laborious;
use super::location::clean;
use super::objects::{self, DELETIONS_AT_ONCE, Listing};
use super::patience::Retry;
use super::{Backend, Chunks, Entry, GcsLocation, Patience, Put, Store, Written, clip, failure};

/// The largest page that GCS gives. An emulator pages only when it is asked to.
const PAGE_ENTRIES: i32 = 1000;

pub struct Gcs {
    service: Arc<Service>,
    bucket: String,
    /// What goes before every key.
    root: String,
    retry: Retry,
}

impl Gcs {
    pub fn new(location: &GcsLocation, patience: Patience) -> Self {
        let prefix = clean(&location.prefix);
        Self {
            service: Service::shared(location.endpoint.clone()),
            bucket: location.bucket.clone(),
            root: if prefix.is_empty() { prefix } else { prefix + "/" },
            retry: Retry::new(patience),
        }
    }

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
    fn about_bucket(&self, refusal: Refusal) -> Error {
        if refusal.status == 404 { failure::no_bucket(&self.bucket) } else { refusal.error }
    }

    /// `None` where the object is missing, and its bucket is not.
    async fn found<T>(&self, reply: Result<T, Refusal>) -> Result<Option<T>> {
        match reply {
            Ok(value) => Ok(Some(value)),
            Err(refusal) if refusal.status != 404 => Err(refusal.error),
            Err(refusal) if refusal.error.message.contains("No such object") => Ok(None),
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
            if !listing.goes_on(page.next_page_token)? {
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
        self.found(reply.map_err(Refusal::from)).await.map(drop)
    }
}

#[async_trait]
impl Store for Gcs {
    fn backend(&self) -> Backend {
        Backend::Gcs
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
        let content = match reply.map_err(Refusal::from) {
            Err(refusal) if refusal.status == 416 => Some(Vec::new()),
            other => self.found(other).await?,
        };
        Ok(content.map(|content| clip(&content.into(), &(0..range.end.saturating_sub(first)))))
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        let reply = self.service.client().await?.get_object(&self.object(key)).await;
        Ok(self.found(reply.map_err(Refusal::from)).await?.as_ref().map(stamp_of))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.upload(key, content, how).await
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        self.upload_chunks(key, content, how).await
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
            let reply = laborious(from.size, client.rewrite_object(&request)).await;
            let step = self.found(reply.map_err(Refusal::from)).await?;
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
        let keys = stream::iter(keys).map(Ok);
        keys.try_for_each_concurrent(DELETIONS_AT_ONCE, |key| self.delete_one(key, None)).await
    }
}

fn stamp_of(object: &Object) -> Timestamp {
    let created = || Timestamp::from_nanosecond(object.time_created?.unix_timestamp_nanos()).ok();
    objects::stamp_in(object.metadata.as_ref()).or_else(created).unwrap_or_default()
}
