//! Reading parts of an object that may be encrypted.

use std::ops::Range;

use base::{Error, Result};
use bytes::Bytes;
use store::encryption::{Envelope, HEADER_BYTES_MAX, KeyNames, stored_bytes_max};

use crate::{FileId, FileInfo, Replica};

/// age decrypts no less than this.
const FIRST_CHUNK_BYTES: u64 = 64 << 10;

/// What a file holds, by ranges. Of an encrypted one, whole chunks of 64 KiB are fetched.
#[derive(Clone)]
pub struct Content {
    replica: Replica,
    file: FileInfo,
    envelope: Option<Envelope>,
}

impl Content {
    /// With keys, this takes a request.
    pub async fn open(replica: &Replica, file: FileInfo) -> Result<Self> {
        let plain = Self { replica: replica.clone(), file, envelope: None };
        if replica.store.keys().is_empty() {
            return Ok(plain);
        }
        let start = plain.read(0..file.size.min(HEADER_BYTES_MAX)).await?;
        Ok(Self { envelope: Envelope::of(replica.store.keys(), &start, file.size)?, ..plain })
    }

    pub fn id(&self) -> FileId {
        self.file.id
    }

    pub fn size(&self) -> u64 {
        self.envelope.as_ref().map_or(self.file.size, Envelope::content_bytes)
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        // Some servers answer an empty range with an error.
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let stored = self.envelope.as_ref().map_or(range.clone(), |it| it.stored_range(&range));
        let bytes = self.replica.store.get(&self.replica.key(self.id()), stored.clone()).await?;
        let bytes = bytes.ok_or_else(|| self.id().vanished())?;
        if bytes.len() as u64 != stored.end - stored.start {
            return Err(Error::damaged("its size is not the listed one"));
        }
        match &self.envelope {
            Some(envelope) => envelope.open(range, stored.start, vec![bytes]).await,
            None => Ok(bytes),
        }
    }
}

/// At least the first `length` bytes of a file of unknown size, if it has them, in one request.
pub async fn read_start(replica: &Replica, id: FileId, length: u64) -> Result<Option<Bytes>> {
    let (store, key) = (&replica.store, replica.key(id));
    let asked = stored_bytes_max(FIRST_CHUNK_BYTES);
    if store.keys().is_empty() {
        match store.get(&key, 0..length).await? {
            // It cannot be opened, but its whole header says which key would.
            Some(start) if KeyNames::in_header(&start).is_some() => {}
            plain => return Ok(plain),
        }
    }
    let Some(start) = store.get(&key, 0..asked).await? else { return Ok(None) };
    let size = Some(start.len() as u64).filter(|&size| size < asked).unwrap_or(u64::MAX);
    match Envelope::of(store.keys(), &start, size)? {
        Some(it) => it.open(0..length.min(it.content_bytes()), 0, vec![start]).await.map(Some),
        None => Ok(Some(start)),
    }
}

/// Whether `encrypt` may have replaced one of the files since they were listed, so that reading by
/// the old size has only looked like damage.
pub async fn was_rewritten(replica: &Replica, files: &[FileInfo]) -> Result<bool> {
    if replica.store.keys().is_empty() {
        return Ok(false);
    }
    let now = replica.list().await?;
    Ok(files.iter().any(|file| now.get(file.id).is_some_and(|it| it.size != file.size)))
}
