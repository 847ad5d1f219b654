//! Uploads to GCS: in one request, or in chunks through a resumable session.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use base::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use crc_fast::CrcAlgorithm;
use futures::TryStreamExt;
use gcloud_storage::http::objects::Object;
use gcloud_storage::http::objects::upload::{UploadObjectRequest, UploadType};
use gcloud_storage::http::resumable_upload_client::{
    ChunkSize, ResumableUploadClient, UploadStatus,
};

use super::Gcs;
use super::service::not_gcs;
use crate::failure::RequestError;
use crate::objects::{self, CONTENT_TYPE};
use crate::{Chunks, Put, Store, Written, failure};

/// Every chunk but the last must be a multiple of 256 KiB.
const CHUNK_BYTES: usize = 8 << 20;

pub(super) async fn whole(store: &Gcs, key: &str, content: Bytes, how: Put) -> Result<Written> {
    let checksum = crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, &content) as u32;
    let (request, object) = describe(store, key, how, Some(checksum));
    let reply = store.service.client().await?.upload_object(&request, content, &object).await;
    match reply.map_err(RequestError::from) {
        Ok(_) => Ok(Written::Stored),
        Err(failed) if failed.status == 412 && how.create_only => Ok(Written::Exists),
        Err(failed) => Err(store.about_bucket(failed)),
    }
}

/// Each step is retried by itself, because the content cannot be had again. A session that is
/// abandoned costs nothing, and expires.
pub(super) async fn resumable(
    store: &Gcs,
    key: &str,
    content: Chunks,
    how: Put,
) -> Result<Written> {
    let mut chunks = objects::parts(content, CHUNK_BYTES);
    let mut chunk = chunks.try_next().await?.unwrap_or_default();
    if chunk.len() < CHUNK_BYTES {
        return store.retry.run(|| whole(store, key, chunk.clone(), how)).await;
    }
    // The precondition decides. Looking first saves an upload that would be refused, and covers
    // emulators that ignore the precondition of a session.
    if how.create_only && store.retry.run(|| store.stamp(key)).await?.is_some() {
        return Ok(Written::Exists);
    }
    let Some(client) = store.retry.run(|| begin(store, key, how)).await? else {
        return Ok(Written::Exists);
    };
    let session = Session {
        client,
        how,
        duplicates_resent_bytes: store.service.is_emulator(),
        kept: AtomicU64::new(0),
        unanswered: AtomicBool::new(false),
    };
    let mut start = 0;
    loop {
        let sent = store.retry.run(|| session.send(&chunk, start));
        match futures::try_join!(sent, chunks.try_next())? {
            (Sent::Last(written), _) => return Ok(written),
            (Sent::Lost(why), _) => return Err(failure::unreachable(why)),
            (Sent::Garbled { generation }, _) => {
                store.retry.run(|| store.delete_one(key, Some(generation))).await?;
                return Err(failure::unreachable("an upload ended at the wrong size"));
            }
            (Sent::Kept, None) => return Err(not_gcs("the last chunk did not end the upload")),
            (Sent::Kept, Some(next)) => (start, chunk) = (start + CHUNK_BYTES as u64, next),
        }
    }
}

/// `None` where the key is taken.
async fn begin(store: &Gcs, key: &str, how: Put) -> Result<Option<ResumableUploadClient>> {
    let (request, object) = describe(store, key, how, None);
    let reply = store.service.client().await?.prepare_resumable_upload(&request, &object).await;
    match reply.map_err(RequestError::from) {
        Ok(session) => Ok(Some(session)),
        Err(failed) if failed.status == 412 && how.create_only => Ok(None),
        Err(failed) => Err(store.about_bucket(failed)),
    }
}

fn describe(
    store: &Gcs,
    key: &str,
    how: Put,
    crc: Option<u32>,
) -> (UploadObjectRequest, UploadType) {
    let request = UploadObjectRequest {
        bucket: store.bucket.clone(),
        if_generation_match: how.create_only.then_some(0),
        ..Default::default()
    };
    let object = Object {
        name: store.full(key),
        content_type: Some(CONTENT_TYPE.into()),
        metadata: objects::metadata(how.stamp),
        crc32c: crc.map(|crc| BASE64_STANDARD.encode(crc.to_be_bytes())),
        ..Default::default()
    };
    (request, UploadType::Multipart(Box::new(object)))
}

struct Session {
    client: ResumableUploadClient,
    how: Put,
    /// GCS ignores bytes that it already has. An emulator stores them twice.
    duplicates_resent_bytes: bool,
    /// How many bytes the server has confirmed. It may keep less than it was sent.
    kept: AtomicU64,
    /// Whether a chunk got no answer, so that the server may have more than `kept`.
    unanswered: AtomicBool,
}

/// The outcomes of a chunk that sending it again would not change.
enum Sent {
    Kept,
    Last(Written),
    /// The upload has to start over.
    Lost(&'static str),
    /// The server made an object of something other than our content.
    Garbled {
        generation: i64,
    },
}

impl Session {
    /// Sends what the server has not yet kept of the chunk at `start`.
    async fn send(&self, chunk: &Bytes, start: u64) -> Result<Sent> {
        let end = start + chunk.len() as u64;
        let total = (chunk.len() < CHUNK_BYTES).then_some(end);
        loop {
            let from = self.kept.load(Ordering::Relaxed).clamp(start, end);
            if from == end && total.is_none() {
                return Ok(Sent::Kept);
            }
            if self.unanswered.swap(true, Ordering::Relaxed) && self.duplicates_resent_bytes {
                return Ok(Sent::Lost("a chunk of the upload got no answer"));
            }
            let rest = chunk.slice((from - start) as usize..);
            let range = ChunkSize::new(from, end - 1, total);
            let reply =
                self.client.upload_multiple_chunk(rest, &range).await.map_err(RequestError::from);
            // A gateway's error says nothing of what the server behind it did.
            if !reply.as_ref().is_err_and(|failed| matches!(failed.status, 0 | 502 | 504)) {
                self.unanswered.store(false, Ordering::Relaxed);
            }
            match reply {
                Ok(UploadStatus::Ok(object)) if total == Some(object.size as u64) => {
                    return Ok(Sent::Last(Written::Stored));
                }
                Ok(UploadStatus::Ok(Object { generation, .. })) => {
                    return Ok(Sent::Garbled { generation });
                }
                Ok(UploadStatus::ResumeIncomplete(has)) if (from..end).contains(&has.last_byte) => {
                    self.kept.fetch_max(has.last_byte + 1, Ordering::Relaxed);
                }
                Ok(_) => return Err(failure::unreachable("the provider kept nothing of a chunk")),
                Err(failed) if failed.status == 412 && self.how.create_only => {
                    return Ok(Sent::Last(Written::Exists));
                }
                Err(failed) if matches!(failed.status, 404 | 410) => {
                    return Ok(Sent::Lost("the provider dropped the upload session"));
                }
                Err(failed) => return Err(failed.error),
            }
        }
    }
}
