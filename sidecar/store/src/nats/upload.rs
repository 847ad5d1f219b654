//! An object on its way into a bucket: its chunks, and then the message that makes it visible.

use aws_lc_rs::digest::{Context, SHA256};
use base::clock::{Clock, SystemClock};
use base::{Error, Result};
use base64::prelude::{BASE64_URL_SAFE, Engine};
use bytes::Bytes;
use serde_json::json;

use super::bucket::{Bucket, STAMP_HEADER};
use super::jetstream::{Outgoing, Reply, WRONG_SEQUENCE};
use crate::link::in_background;
use crate::{Put, Written};

const CHUNK_BYTES: usize = 128 << 10;
/// Of a message, for its headers.
const HEADER_ROOM: usize = 256;

pub struct Upload {
    bucket: Bucket,
    name: String,
    how: Put,
    nuid: String,
    digest: Context,
    size: u64,
    chunks: u64,
    /// Whether there are chunks that no object can have. Dropping the upload then deletes them.
    has_strays: bool,
}

impl Upload {
    pub fn new(bucket: Bucket, name: String, how: Put) -> Self {
        let (nuid, digest) = (SystemClock.uuid().replace('-', ""), Context::new(&SHA256));
        Self { bucket, name, how, nuid, digest, size: 0, chunks: 0, has_strays: false }
    }

    fn chunk_bytes(&self) -> usize {
        self.bucket.server.message_bytes_max().saturating_sub(HEADER_ROOM).clamp(1, CHUNK_BYTES)
    }

    fn cut(&mut self, content: &Bytes) -> Vec<Outgoing> {
        let subject = self.bucket.chunks_of(&self.nuid);
        let message = |chunk| Outgoing {
            subject: subject.clone(),
            headers: Vec::new(),
            content: content.slice_ref(chunk),
        };
        let messages: Vec<_> = content.chunks(self.chunk_bytes()).map(message).collect();
        self.digest.update(content);
        self.size += content.len() as u64;
        self.chunks += messages.len() as u64;
        messages
    }

    /// The server takes it only if the last message about the name has the sequence number `after`.
    fn description(&self, after: u64) -> Outgoing {
        let digest = BASE64_URL_SAFE.encode(self.digest.clone().finish());
        let object = json!({
            "name": self.name,
            "headers": self.how.stamp.map(|stamp| json!({STAMP_HEADER: [stamp.to_string()]})),
            "options": {"max_chunk_size": self.chunk_bytes()},
            "bucket": self.bucket.name,
            "nuid": self.nuid,
            "size": self.size,
            "mtime": SystemClock.now().to_string(),
            "chunks": self.chunks,
            "digest": format!("SHA-256={digest}"),
        });
        let condition = ("Nats-Expected-Last-Subject-Sequence", after.to_string());
        Outgoing {
            subject: self.bucket.subject_of(&self.name),
            headers: vec![("Nats-Rollup", "sub".into()), condition],
            content: object.to_string().into(),
        }
    }

    async fn publish(&self, messages: Vec<Outgoing>) -> Result<Vec<Reply<u64>>> {
        self.bucket.checked(self.bucket.server.publish(&self.bucket.stream, messages).await)
    }

    pub async fn append(&mut self, content: Bytes) -> Result<()> {
        let chunks = self.cut(&content);
        self.has_strays = true;
        self.publish(chunks).await?.into_iter().try_for_each(|reply| Ok(reply.map(drop)?))
    }

    pub async fn finish(mut self, last: Bytes) -> Result<Written> {
        let is_one_chunk = self.chunks == 0 && (1..=self.chunk_bytes()).contains(&last.len());
        if !is_one_chunk {
            self.append(last).await?;
        } else if self.send_both(&last).await? {
            return Ok(Written::Stored);
        }
        self.describe().await
    }

    /// One round trip: the server takes the description only straight after the chunk. False if it
    /// took just the chunk, because the name is in use or another message came between.
    async fn send_both(&mut self, content: &Bytes) -> Result<bool> {
        let (mut messages, mut description) = (self.cut(content), self.description(0));
        messages[0].headers.push(("Nats-Msg-Id", self.nuid.clone()));
        description.headers.push(("Nats-Expected-Last-Msg-Id", self.nuid.clone()));
        messages.push(description);
        let mut replies = self.publish(messages).await?;
        replies.remove(0)?;
        match replies.remove(0) {
            Ok(_) => Ok(true),
            Err(failed) if failed.status == 400 => Ok(false),
            Err(failed) => Err(failed.error),
        }
    }

    async fn describe(&mut self) -> Result<Written> {
        self.has_strays = true;
        let old = self.bucket.last_about(&self.name).await?;
        if self.how.create_only && old.as_ref().is_some_and(|old| !old.deleted) {
            self.has_strays = self.bucket.delete_chunks(&self.nuid).await.is_err();
            return Ok(Written::Exists);
        }
        // Without an answer the object may exist, and so its chunks must stay.
        self.has_strays = false;
        let description = self.description(old.as_ref().map_or(0, |old| old.sequence));
        match self.publish(vec![description]).await?.remove(0) {
            Ok(_) => {
                if let Some(old) = old {
                    self.bucket.delete_chunks(&old.nuid).await.ok();
                }
                Ok(Written::Stored)
            }
            // Another writer came first.
            Err(failed) if failed.code == WRONG_SEQUENCE => Box::pin(self.describe()).await,
            Err(failed) => Err(Error::from(failed)),
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.has_strays {
            let (bucket, nuid) = (self.bucket.clone(), std::mem::take(&mut self.nuid));
            in_background(async move { drop(bucket.delete_chunks(&nuid).await) });
        }
    }
}
