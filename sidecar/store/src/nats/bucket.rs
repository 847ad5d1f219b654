//! The layout of an object store in its stream (NATS ADR 20): listing, reading and deleting.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use base::{Error, Result, printable};
use base64::prelude::{BASE64_URL_SAFE, Engine};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::jetstream::{Index, JetStream, NO_STREAM, Reply, Stored};
use crate::{Entry, clip, failure};

pub const STAMP_HEADER: &str = "Litestream-Timestamp";
const CHUNKS_AT_ONCE: usize = 16;
/// A read that ends here is tried on the first chunk, which can be found without an index.
const HEADER_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct Bucket {
    pub server: Arc<JetStream>,
    pub name: String,
    pub stream: String,
}

/// What an object's message says.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Object {
    name: String,
    /// Names the subject of its chunks.
    pub nuid: String,
    size: u64,
    chunks: u64,
    /// Other clients leave such a message in place of an object that they delete.
    pub deleted: bool,
    headers: Option<HashMap<String, Vec<String>>>,
    #[serde(skip)]
    pub sequence: u64,
    #[serde(skip)]
    stored_at: Timestamp,
}

impl Object {
    fn of(message: &Stored) -> Result<Self> {
        let object = serde_json::from_slice(&message.content);
        let object = object.map_err(|error| failure::not_speaking("an object store", error))?;
        Ok(Self { sequence: message.sequence, stored_at: message.time, ..object })
    }

    pub fn stamp(&self) -> Timestamp {
        let stated = || self.headers.as_ref()?.get(STAMP_HEADER)?.first()?.parse().ok();
        stated().unwrap_or(self.stored_at)
    }
}

impl Bucket {
    pub fn new(server: Arc<JetStream>, name: &str) -> Self {
        Self { server, name: name.into(), stream: format!("OBJ_{name}") }
    }

    pub fn subject_of(&self, name: &str) -> String {
        format!("$O.{}.M.{}", self.name, BASE64_URL_SAFE.encode(name))
    }

    pub fn chunks_of(&self, nuid: &str) -> String {
        format!("$O.{}.C.{nuid}", self.name)
    }

    pub fn checked<T>(&self, reply: Reply<T>) -> Result<T> {
        reply.map_err(|failed| match failed.code == NO_STREAM {
            true => failure::no_bucket(&self.name),
            false => failed.error,
        })
    }

    pub async fn objects(&self) -> Result<Vec<Entry>> {
        let subjects = format!("$O.{}.M.>", self.name);
        let mut newest = BTreeMap::new();
        for message in self.checked(self.server.scan(&self.stream, &subjects, true).await)? {
            let object = Object::of(&message)?;
            newest.insert(object.name.clone(), object);
        }
        let entry = |it: Object| Entry { time: it.stamp(), size: it.size, key: it.name };
        Ok(newest.into_values().filter(|object| !object.deleted).map(entry).collect())
    }

    /// The newest message about a name, even if it says that the object is deleted.
    pub async fn last_about(&self, name: &str) -> Result<Option<Object>> {
        let which = json!({"last_by_subj": self.subject_of(name)});
        let message = self.checked(self.server.message(&self.stream, which).await)?;
        message.as_ref().map(Object::of).transpose()
    }

    pub async fn object(&self, name: &str) -> Result<Option<Object>> {
        Ok(self.last_about(name).await?.filter(|object| !object.deleted))
    }

    pub async fn read(&self, name: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let Some(object) = self.object(name).await? else { return Ok(None) };
        let range = range.start..range.end.min(object.size);
        if let Some(content) = self.read_chunks(&object, &range).await? {
            return Ok(Some(content));
        }
        match self.object(name).await? {
            None => Ok(None),
            Some(now) if now.nuid != object.nuid => {
                Err(Error::unavailable("it was replaced meanwhile"))
            }
            Some(_) => Err(Error::damaged(format!("{} has lost chunks", printable(name)))),
        }
    }

    /// `None` if a chunk is missing.
    async fn read_chunks(&self, object: &Object, range: &Range<u64>) -> Result<Option<Bytes>> {
        if range.is_empty() {
            return Ok(Some(Bytes::new()));
        }
        let subject = self.chunks_of(&object.nuid);
        let chunk = |which| async {
            let message = self.checked(self.server.message(&self.stream, which).await)?;
            Ok::<_, Error>(message.map(|it| it.content))
        };
        if object.chunks == 1 || range.end <= HEADER_BYTES {
            let first = chunk(json!({"seq": 1, "next_by_subj": subject})).await?;
            if let Some(first) = first.filter(|first| first.len() as u64 >= range.end) {
                return Ok(Some(clip(&first, range)));
            }
        }
        // Chunks may have any size, and those of other objects lie between them.
        let slot = self.server.index_slot(&subject);
        let mut index = slot.lock().await;
        let is_whole = |index: &Index| index.iter().map(|it| it.1).sum::<u64>() == object.size;
        if !is_whole(&index) {
            let chunks = self.checked(self.server.scan(&self.stream, &subject, false).await)?;
            *index = chunks.iter().map(|it| (it.sequence, it.size)).collect();
        }
        if !is_whole(&index) {
            return Ok(None);
        }
        let (mut wanted, mut start) = (Vec::new(), 0);
        for &(sequence, size) in &*index {
            if start < range.end && range.start < start + size {
                wanted.push((sequence, range.start.saturating_sub(start)..range.end - start));
            }
            start += size;
        }
        drop(index);
        let reads = stream::iter(wanted).map(|(sequence, part)| async move {
            Ok::<_, Error>(chunk(json!({"seq": sequence})).await?.map(|it| clip(&it, &part)))
        });
        let pieces: Vec<_> = reads.buffered(CHUNKS_AT_ONCE).try_collect().await?;
        Ok(pieces.into_iter().collect::<Option<Vec<_>>>().map(|pieces| pieces.concat().into()))
    }

    /// Leaves no message behind, so that listings do not grow with every file that ever was.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let Some(object) = self.last_about(name).await? else { return Ok(()) };
        self.purge(json!({"filter": self.subject_of(name), "seq": object.sequence + 1})).await?;
        self.delete_chunks(&object.nuid).await
    }

    pub async fn delete_chunks(&self, nuid: &str) -> Result<()> {
        // Anything else could be a wildcard, and take the chunks of other objects too.
        if nuid.is_empty() || !nuid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return Ok(());
        }
        self.purge(json!({"filter": self.chunks_of(nuid)})).await
    }

    async fn purge(&self, which: Value) -> Result<()> {
        self.checked(self.server.call("STREAM.PURGE", &self.stream, which).await).map(drop)
    }
}
