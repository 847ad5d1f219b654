//! Objects that are written or copied in parts.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use base::{Error, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};

use super::bucket::{Bucket, Connection};
use super::errors::not_s3;
use super::provider::Provider;
use super::{S3, copying, failed_copy, new_object, object, send_content};
use crate::create_only::{probe_content, probe_key};
use crate::http::with_server_work;
use crate::objects::{self, CONTENT_TYPE, Metadata};
use crate::{Chunks, Entry, Pace, Put, Store, Written, failure};

const COPY_PART_BYTES: u64 = 1 << 30;
/// How long to wait for an abort. The outage that failed the upload may still last.
const ABORT_LIMIT: Duration = Duration::from_secs(1);

/// An upload in progress. Its parts are billed until it is completed or aborted.
struct Upload<'a> {
    store: &'a S3,
    connection: Arc<Connection>,
    key: &'a str,
    id: String,
    finished: bool,
}

/// Each step is retried by itself, because the content cannot be had again.
pub(super) async fn upload(store: &S3, key: &str, parts: Chunks, how: Put) -> Result<Written> {
    let upload =
        store.retry.run(|| Upload::begin(store, key, objects::metadata(how.stamp))).await?;
    let outcome = async {
        let (upload, mut bytes) = (&upload, 0);
        let sending = parts
            .try_filter(|part| future::ready(!part.is_empty()))
            .inspect_ok(|part| bytes += part.len() as u64)
            .zip(stream::iter(1..))
            .map(|(part, number)| async move {
                let part = part?;
                store.retry.run(|| upload.send(number, part.clone())).await
            })
            .buffer_unordered(if how.pace == Pace::Frugal { 1 } else { upload.parts_at_once() })
            .try_collect::<Vec<CompletedPart>>();
        let is_safe = async { Ok(!how.create_only || enforces_create_only(store, key).await) };
        let (sent, is_safe) = futures::try_join!(sending, is_safe)?;
        if !is_safe && store.retry.run(|| store.head(key)).await?.is_some() {
            return Ok(Written::Exists);
        }
        store.retry.run(|| upload.complete(sent.clone(), bytes, how)).await
    };
    let outcome = outcome.await;
    upload.finish(outcome).await
}

/// Some servers enforce create-only on a PUT but not when a multipart upload is completed. The probe
/// for that runs once, beside the parts of the first such upload.
async fn enforces_create_only(store: &S3, beside: &str) -> bool {
    let Bucket { create_only, multipart_is_safe, .. } = &*store.bucket;
    if create_only.is_lacking() || !create_only.is_distrusted() {
        return !create_only.is_lacking();
    }
    let probe = async || -> Result<bool> {
        let key = probe_key(&beside[..beside.rfind('/').map_or(0, |slash| slash + 1)]);
        let _ = store.retry.run(|| store.put(&key, probe_content(), Put::OVERWRITE)).await?;
        let again = async {
            let upload = store.retry.run(|| Upload::begin(store, &key, None)).await?;
            let part = store.retry.run(|| upload.send(1, probe_content())).await?;
            let written =
                store.retry.run(|| upload.complete(vec![part.clone()], 0, Put::CREATE)).await;
            upload.finish(written).await
        };
        let again = again.await;
        store.retry.run(|| store.delete_one(&key)).await.ok();
        if again == Ok(Written::Stored) {
            create_only.warn();
        }
        Ok(again? == Written::Exists)
    };
    multipart_is_safe.get_or_try_init(probe).await == Ok(&true)
}

pub(super) async fn copy(store: &S3, from: &Entry, to: &str) -> Result<()> {
    let head = store.head(&from.key).await?;
    let (metadata, _) = head.ok_or_else(|| failure::no_source(&from.key))?;
    let upload = Upload::begin(store, to, metadata).await?;
    let outcome = async {
        let starts = (0..from.size).step_by(COPY_PART_BYTES as usize);
        let copied = stream::iter(starts.zip(1..))
            .map(|(start, number)| upload.copy(number, from, start))
            .buffer_unordered(upload.parts_at_once())
            .try_collect()
            .await?;
        upload.complete(copied, from.size, Put::OVERWRITE).await
    };
    let outcome = outcome.await;
    upload.finish(outcome).await.map(drop)
}

impl<'a> Upload<'a> {
    async fn begin(store: &'a S3, key: &'a str, metadata: Option<Metadata>) -> Result<Self> {
        let connection = store.bucket.connection().await?;
        let checksum =
            (connection.provider == Provider::Amazon).then_some(ChecksumAlgorithm::Crc32);
        let reply = new_object!(store, connection, create_multipart_upload, key)
            .content_type(CONTENT_TYPE)
            .set_metadata(metadata)
            .set_checksum_algorithm(checksum)
            .send()
            .await
            .map_err(|error| store.bucket.classify(error))?;
        let id = reply.upload_id.ok_or_else(|| not_s3("a multipart upload got no id"))?;
        Ok(Self { store, connection, key, id, finished: false })
    }

    fn parts_at_once(&self) -> usize {
        let given = self.store.bucket.settings.concurrency;
        given.unwrap_or(self.connection.provider.parts_at_once())
    }

    async fn send(&self, number: i32, content: Bytes) -> Result<CompletedPart> {
        let parts_max = self.connection.provider.parts_max();
        if number > parts_max {
            return Err(Error::failed(format!("the object needs more than {parts_max} parts"))
                .with_hint("raise part-size, or partSize in the URL"));
        }
        let request = object!(self.store, self.connection, upload_part, self.key)
            .upload_id(&self.id)
            .part_number(number);
        let reply = send_content!(self.store, request, content)?;
        self.part(number, reply.e_tag, reply.checksum_crc32)
    }

    async fn copy(&self, number: i32, from: &Entry, start: u64) -> Result<CompletedPart> {
        let last = (start + COPY_PART_BYTES).min(from.size) - 1;
        let request = object!(self.store, self.connection, upload_part_copy, self.key)
            .upload_id(&self.id)
            .part_number(number)
            .copy_source_range(format!("bytes={start}-{last}"));
        let request = copying!(self.store, self.connection, request, &from.key);
        let reply = with_server_work(COPY_PART_BYTES, request.send()).await;
        let reply = reply.map_err(|error| failed_copy(self.store.bucket.classify(error), from))?;
        let copied = reply.copy_part_result.map(|part| (part.e_tag, part.checksum_crc32));
        let (tag, checksum) = copied.unwrap_or_default();
        self.part(number, tag, checksum)
    }

    fn part(&self, number: i32, tag: Option<String>, crc: Option<String>) -> Result<CompletedPart> {
        Ok(CompletedPart::builder()
            .part_number(number)
            .e_tag(tag.ok_or_else(|| not_s3("a part got no ETag"))?)
            .set_checksum_crc32(crc.filter(|_| self.connection.provider == Provider::Amazon))
            .build())
    }

    async fn complete(
        &self,
        mut parts: Vec<CompletedPart>,
        bytes: u64,
        how: Put,
    ) -> Result<Written> {
        let store = self.store;
        parts.sort_by_key(|part| part.part_number);
        let condition = store.condition(how)?;
        let request = object!(store, self.connection, complete_multipart_upload, self.key)
            .upload_id(&self.id)
            .multipart_upload(CompletedMultipartUpload::builder().set_parts(Some(parts)).build())
            .set_if_none_match(condition.clone());
        match with_server_work(bytes, request.send())
            .await
            .map_err(|error| store.bucket.classify(error))
        {
            Ok(_) => Ok(Written::Stored),
            // An earlier attempt completed it, and its reply was lost; or another writer took the key.
            Err(failed) if failed.code == "NoSuchUpload" || failed.status == 409 => {
                match store.head(self.key).await? {
                    Some(_) if how.create_only => Ok(Written::Exists),
                    _ => Err(Error::unavailable(failed.error)),
                }
            }
            Err(failed) => store.failed_write(failed, condition.is_some()),
        }
    }

    /// Aborts the upload unless it became the object.
    async fn finish(mut self, outcome: Result<Written>) -> Result<Written> {
        if outcome != Ok(Written::Stored) {
            self.abort().await;
        }
        self.finished = true;
        outcome
    }

    fn abort(&self) -> impl Future<Output = ()> + use<> {
        let request = (self.connection.client.abort_multipart_upload())
            .bucket(&self.store.bucket.name)
            .key(self.store.full(self.key))
            .upload_id(&self.id);
        // On a task of its own it goes on after the wait ends, for as long as the process lives.
        let abort = tokio::spawn(tokio::time::timeout(Duration::from_mins(1), request.send()));
        async { drop(tokio::time::timeout(ABORT_LIMIT, abort).await) }
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        if !self.finished && tokio::runtime::Handle::try_current().is_ok() {
            drop(self.abort());
        }
    }
}
