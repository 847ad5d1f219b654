//! A store under a prefix of an S3 bucket.

mod adapter;
mod bucket;
mod environment;
mod errors;
mod multipart;
mod provider;
mod settings;
mod url;

use std::ffi::OsString;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{Delete, ObjectIdentifier};
use base::{Error, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use percent_encoding::utf8_percent_encode;

use self::bucket::{Bucket, md5_base64};
use self::errors::not_s3;
use self::provider::Provider;
pub use self::settings::Settings;
use crate::backend::{Capabilities, Description, Driver, Layout, Place, Variables};
use crate::create_only::{CreateOnly, Support};
use crate::failure::{self, RequestError};
use crate::http::with_server_work;
use crate::names::{ESCAPED, check_bucket, flat_spellings};
use crate::objects::{self, CONTENT_TYPE, DELETIONS_AT_ONCE, Listing};
use crate::retry::{Retry, RetryPolicy};
use crate::setting::Setting;
use crate::{Backend, Chunks, Entry, Put, SharedStore, Store, Written, clip};

pub const DESCRIPTION: Description = Description {
    name: "s3",
    swamp_name: "s3",
    capabilities: Capabilities {
        layout: Layout::Flat,
        lists_stamps: false,
        ..Capabilities::BUCKET
    },
    variables: Variables {
        read: &["AWS_*", "LITESTREAM_ACCESS_KEY_ID", "LITESTREAM_SECRET_ACCESS_KEY"],
        routing: &[
            "AWS_ENDPOINT_URL*",
            "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
            "AWS_PROFILE",
            "AWS_CONFIG_FILE",
        ],
        paths: &[
            "AWS_CA_BUNDLE",
            "AWS_CONFIG_FILE",
            "AWS_SHARED_CREDENTIALS_FILE",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        ],
    },
};

const DELETE_KEYS_MAX: usize = 1000;
const SINGLE_COPY_BYTES_MAX: u64 = 5 << 30;

/// Names the object of a request, with its SSE-C key. The SDK's builders share no trait.
macro_rules! object {
    ($store:expr, $connection:expr, $operation:ident, $key:expr) => {{
        let key = $connection.customer_key.as_ref();
        ($connection.client.$operation().bucket(&$store.bucket.name))
            .key($store.full($key))
            .set_sse_customer_algorithm(key.map(|_| "AES256".into()))
            .set_sse_customer_key(key.map(|key| key.key.expose().clone()))
            .set_sse_customer_key_md5(key.map(|key| key.md5.clone()))
    }};
}

/// The same for a request that makes an object, with its storage class and KMS key.
macro_rules! new_object {
    ($store:expr, $connection:expr, $operation:ident, $key:expr) => {{
        let settings = &$store.bucket.settings;
        object!($store, $connection, $operation, $key)
            .set_storage_class(settings.storage_class.as_deref().map(Into::into))
            .set_server_side_encryption(settings.sse_kms_key_id.as_ref().map(|_| "aws:kms".into()))
            .set_ssekms_key_id(settings.sse_kms_key_id.clone())
    }};
}

/// Names the source of a copy, with its SSE-C key.
macro_rules! copying {
    ($store:expr, $connection:expr, $request:expr, $from:expr) => {{
        let key = $connection.customer_key.as_ref();
        ($request.copy_source($store.copy_source($from)))
            .set_copy_source_sse_customer_algorithm(key.map(|_| "AES256".into()))
            .set_copy_source_sse_customer_key(key.map(|key| key.key.expose().clone()))
            .set_copy_source_sse_customer_key_md5(key.map(|key| key.md5.clone()))
    }};
}

/// Sends a request that carries content, with a signature and an MD5 as the settings say.
macro_rules! send_content {
    ($store:expr, $request:expr, $content:expr) => {{
        let md5 = $store.bucket.wants_md5().then(|| $crate::s3::bucket::md5_base64(&$content));
        let had_md5 = md5.is_some();
        let mut request = $request.set_content_md5(md5).body($content.into()).customize();
        if $store.bucket.settings.sign_payload == Some(false) {
            request = request.disable_payload_signing();
        }
        request.send().await.map_err(|error| $store.bucket.classify_upload(error, had_md5))
    }};
}

use {copying, new_object, object, send_content};

impl Driver for Settings {
    fn settings(&mut self) -> Vec<Setting<'_>> {
        self.all()
    }

    fn split_url<'a>(&mut self, _: &str, text: &'a str) -> Result<(String, &'a str)> {
        let (host, path) = url::split(text)?;
        (self.endpoint, self.region) = (host.endpoint, host.region);
        Ok((host.bucket, path))
    }

    fn spellings(&self, typed: Option<&str>, below: &str) -> Vec<OsString> {
        flat_spellings(typed, below)
    }

    fn validate(&self, bucket: &str) -> Result<()> {
        check_bucket(bucket, if bucket.starts_with("arn:") { ".-_:/" } else { ".-_" })?;
        self.check()
    }

    fn open(&self, Place { bucket, root, .. }: Place, policy: RetryPolicy) -> SharedStore {
        let root = root.to_string_lossy().into();
        Arc::new(S3 { bucket: Bucket::shared(bucket, self), root, retry: Retry::new(policy) })
    }
}

struct S3 {
    bucket: Arc<Bucket>,
    /// What goes before every key.
    root: String,
    retry: Retry,
}

impl S3 {
    fn full(&self, key: &str) -> String {
        format!("{}{key}", self.root)
    }

    fn copy_source(&self, key: &str) -> String {
        let bucket = &self.bucket.name;
        let kind = if bucket.starts_with("arn:") { "/object" } else { "" };
        format!("{bucket}{kind}/{}", utf8_percent_encode(&self.full(key), ESCAPED))
    }

    /// The `If-None-Match` of a write.
    fn condition(&self, how: Put) -> Result<Option<String>> {
        Ok(self.bucket.create_only.condition(how)?.then(|| "*".into()))
    }

    /// What a failed write means, if it had that condition.
    fn failed_write(&self, failed: RequestError, conditional: bool) -> Result<Written> {
        match (failed.status, failed.code.as_str()) {
            // The completion of a multipart upload can answer 200 with an error in its body.
            (412, _) | (_, "PreconditionFailed") if conditional => Ok(Written::Exists),
            (501, _) if conditional => {
                self.bucket.create_only.set(Support::Rejected);
                Err(Error::unavailable(failed.error))
            }
            _ => Err(failed.error),
        }
    }

    async fn listing(&self, prefix: &str, delimiter: Option<&str>) -> Result<Listing> {
        let connection = self.bucket.connection().await?;
        let mut listing = Listing::default();
        loop {
            let page = (connection.client.list_objects_v2().bucket(&self.bucket.name))
                .prefix(self.full(prefix))
                .set_delimiter(delimiter.map(String::from))
                .set_continuation_token(listing.token.clone())
                .send()
                .await
                .map_err(|error| self.bucket.classify(error))?;
            listing.entries.extend(page.contents.into_iter().flatten().map(|object| Entry {
                key: object.key.unwrap_or_default(),
                size: object.size.unwrap_or(0).max(0) as u64,
                time: timestamp(object.last_modified),
            }));
            let folders = page.common_prefixes.into_iter().flatten();
            listing.folders.extend(folders.filter_map(|folder| folder.prefix));
            let has_more = listing.has_more(page.next_continuation_token)?;
            match page.is_truncated {
                Some(true) if !has_more => return Err(not_s3("a listing stops with no token")),
                None if page.name.is_none() => return Err(not_s3("the reply is no listing")),
                Some(false) => return Ok(listing),
                _ if !has_more => return Ok(listing),
                _ => {}
            }
        }
    }

    /// The metadata and the time of upload.
    async fn head(&self, key: &str) -> Result<Option<(Option<objects::Metadata>, Timestamp)>> {
        let connection = self.bucket.connection().await?;
        if let Ok(head) = object!(self, connection, head_object, key).send().await {
            return Ok(Some((head.metadata, timestamp(head.last_modified))));
        }
        // A refused HEAD has no body to tell a missing key from a missing bucket.
        match self.get(key, 0..1).await? {
            None => Ok(None),
            Some(_) => Err(failure::unreachable("the provider failed to describe an object")),
        }
    }

    async fn delete_one(&self, key: &str) -> Result<()> {
        let connection = self.bucket.connection().await?;
        let request = connection.client.delete_object().bucket(&self.bucket.name);
        match request.key(self.full(key)).send().await.map_err(|error| self.bucket.classify(error))
        {
            Err(failed) if failed.code != "NoSuchKey" => Err(failed.error),
            _ => Ok(()),
        }
    }

    /// False where the provider has no batch deletion.
    async fn delete_batch(&self, keys: &[String]) -> Result<bool> {
        let connection = self.bucket.connection().await?;
        let (settings, provider) = (&self.bucket.settings, connection.provider);
        if provider == Provider::Google {
            return Ok(false);
        }
        let objects =
            keys.iter().map(|key| ObjectIdentifier::builder().key(self.full(key)).build());
        let objects = objects.collect::<Result<_, _>>().map_err(Error::failed)?;
        let batch = Delete::builder().quiet(true).set_objects(Some(objects)).build();
        let with_md5 = settings.require_content_md5.unwrap_or(provider != Provider::Tigris);
        let reply = (connection.client.delete_objects().bucket(&self.bucket.name))
            .delete(batch.map_err(Error::failed)?)
            .customize()
            .mutate_request(move |request| {
                // Many providers refuse the CRC32 that the SDK adds, and want Content-MD5 instead.
                if let Some(md5) = request.body().bytes().filter(|_| with_md5).map(md5_base64) {
                    request.headers_mut().insert("content-md5", md5);
                    if provider != Provider::Amazon {
                        request.headers_mut().remove("x-amz-checksum-crc32");
                        request.headers_mut().remove("x-amz-sdk-checksum-algorithm");
                    }
                }
            })
            .send()
            .await;
        match reply.map_err(|error| self.bucket.classify(error)) {
            Ok(reply) => match reply.errors().iter().find(|e| e.code() != Some("NoSuchKey")) {
                None => Ok(true),
                Some(kept) => {
                    let code = kept.code().unwrap_or("Unknown");
                    Err(errors::of_code(
                        200,
                        code,
                        kept.message().unwrap_or_default(),
                        &self.bucket.name,
                    ))
                }
            },
            Err(failed) if matches!(failed.status, 405 | 501) => Ok(false),
            Err(failed) => Err(failed.error),
        }
    }
}

#[async_trait]
impl Store for S3 {
    fn backend(&self) -> Backend {
        Backend::S3
    }

    fn has_create_only(&self) -> bool {
        !self.bucket.create_only.is_lacking() && self.bucket.multipart_is_safe.get() != Some(&false)
    }

    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        // The endpoint may come from the AWS configuration, which this reads.
        self.bucket.connection().await?;
        Ok(Some(self.bucket.create_only.clone()))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        Ok(self.listing(prefix, None).await?.objects(&self.root))
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.listing(prefix, Some("/")).await?.names(&self.full(prefix)))
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let connection = self.bucket.connection().await?;
        let (first, last) = objects::byte_range(&range);
        let last = last.map(|last| last.to_string()).unwrap_or_default();
        let request = object!(self, connection, get_object, key);
        let reply = request.range(format!("bytes={first}-{last}")).send().await;
        match reply.map_err(|error| self.bucket.classify(error)) {
            Ok(reply) => {
                // A server may ignore the range, and send everything.
                let skipped = if reply.content_range.is_some() { range.start } else { 0 };
                let content = reply.body.collect().await.map_err(failure::unreachable)?;
                let wanted = range.start - skipped..range.end.saturating_sub(skipped);
                Ok(Some(clip(&content.into_bytes(), &wanted)))
            }
            Err(failed) if failed.code == "NoSuchKey" => Ok(None),
            Err(failed) if failed.status == 416 => Ok(Some(Bytes::new())),
            Err(failed) => Err(failed.error),
        }
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        let head = self.head(key).await?;
        Ok(head.map(|(metadata, time)| objects::stamp_in(metadata.as_ref()).unwrap_or(time)))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        let connection = self.bucket.connection().await?;
        let condition = self.condition(how)?;
        let request = new_object!(self, connection, put_object, key)
            .content_type(CONTENT_TYPE)
            .set_metadata(objects::metadata(how.stamp))
            .set_if_none_match(condition.clone());
        match send_content!(self, request, content) {
            Ok(reply) if reply.e_tag.is_none() => Err(not_s3("an upload got no ETag")),
            Ok(_) => Ok(Written::Stored),
            Err(failed) => self.failed_write(failed, condition.is_some()),
        }
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let provider = self.bucket.connection().await?.provider;
        let size = provider.part_bytes(self.bucket.settings.part_bytes(), how.bytes_max) as usize;
        let mut parts = objects::parts(content, size);
        let first = parts.try_next().await?.unwrap_or_default();
        if first.len() < size {
            return self.retry.run(|| self.put(key, first.clone(), how)).await;
        }
        multipart::upload(self, key, stream::iter([Ok(first)]).chain(parts).boxed(), how).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        if from.size > SINGLE_COPY_BYTES_MAX {
            return multipart::copy(self, from, to).await;
        }
        let connection = self.bucket.connection().await?;
        // S3 copies an object onto itself only with new metadata.
        let directive = (from.key == to).then_some(aws_sdk_s3::types::MetadataDirective::Replace);
        let request =
            new_object!(self, connection, copy_object, to).set_metadata_directive(directive);
        let reply =
            with_server_work(from.size, copying!(self, connection, request, &from.key).send());
        reply.await.map(drop).map_err(|error| failed_copy(self.bucket.classify(error), from))
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        for batch in keys.chunks(DELETE_KEYS_MAX) {
            if batch.len() == 1 || !self.delete_batch(batch).await? {
                let keys = stream::iter(batch).map(Ok);
                keys.try_for_each_concurrent(DELETIONS_AT_ONCE, |key| self.delete_one(key)).await?;
            }
        }
        Ok(())
    }
}

fn failed_copy(failed: RequestError, from: &Entry) -> Error {
    if failed.code == "NoSuchKey" { failure::no_source(&from.key) } else { failed.error }
}

fn timestamp(time: Option<DateTime>) -> Timestamp {
    time.and_then(|time| Timestamp::from_nanosecond(time.as_nanos()).ok()).unwrap_or_default()
}
