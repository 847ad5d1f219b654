//! Reading files one after another, with many ranged reads under way.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use base::{Error, Kind, Result};
use bytes::Bytes;
use ltx::{Piece, Reader};
use store::encryption::{Envelope, Opener};
use store::{Keys, SharedStore};
use tokio_util::task::AbortOnDropHandle;

use super::{FileId, FileInfo, Replica};

/// An error, with the file that caused it if that is damaged or gone.
#[derive(Debug)]
pub struct FetchError {
    pub error: Error,
    pub file: Option<FileId>,
}

impl FetchError {
    pub(super) fn in_file(id: FileId, error: Error) -> Self {
        match error.kind {
            Kind::Damaged => Self { error: error.during(id), file: Some(id) },
            // It is encrypted for other keys, which no other file makes up for.
            Kind::Refused => error.during(id).into(),
            _ => error.into(),
        }
    }
}

impl From<Error> for FetchError {
    fn from(error: Error) -> Self {
        Self { error, file: None }
    }
}

impl From<FetchError> for Error {
    fn from(fault: FetchError) -> Self {
        fault.error
    }
}

/// How far reading may run ahead. It bounds the memory.
#[derive(Clone, Copy, Debug)]
pub struct ReadAhead {
    pub chunk_bytes: u64,
    pub bytes: u64,
    pub requests: usize,
}

impl ReadAhead {
    /// For a restore that someone waits for. A local folder gains little from parallel reads.
    pub fn wide(replica: &Replica) -> Self {
        match replica.store.capabilities().remote {
            false => Self { chunk_bytes: 1 << 20, bytes: 4 << 20, requests: 8 },
            true => Self { chunk_bytes: 4 << 20, bytes: 32 << 20, requests: 64 },
        }
    }

    /// For work in the background of a long-lived process.
    pub fn narrow() -> Self {
        Self { chunk_bytes: 1 << 20, bytes: 4 << 20, requests: 16 }
    }
}

/// A ranged read under way.
struct Request {
    file: FileId,
    range: Range<u64>,
    reply: Reply,
}

type Reply = AbortOnDropHandle<Result<Option<Bytes>>>;

/// Asks for the range, unless an `earlier` request for it finds its file.
fn get(store: &SharedStore, key: String, range: Range<u64>, earlier: Option<Reply>) -> Reply {
    let store = store.clone();
    AbortOnDropHandle::new(tokio::spawn(async move {
        if let Some(earlier) = earlier
            && let Some(chunk) = earlier.await.map_err(Error::failed)??
        {
            return Ok(Some(chunk));
        }
        store.get(&key, range).await
    }))
}

/// A file that is being parsed.
struct Reading {
    reader: Reader,
    has_begun: bool,
    /// For an encrypted file.
    opener: Option<Opener>,
    /// What the reader has yet to be fed.
    content: VecDeque<Bytes>,
}

impl Reading {
    fn new(size: u64) -> Self {
        Self { reader: Reader::new(size), has_begun: false, opener: None, content: VecDeque::new() }
    }

    /// Takes the next stored bytes. The first hold any age header whole, however small the chunks.
    async fn add(&mut self, chunk: Bytes, keys: &Keys, size: u64) -> Result<()> {
        if !std::mem::replace(&mut self.has_begun, true)
            && let Some(envelope) = Envelope::of(keys, &chunk, size)?
        {
            self.reader = Reader::new(envelope.content_bytes());
            self.opener = Some(Opener::new(envelope));
        }
        match &mut self.opener {
            Some(opener) => self.content.extend(opener.add(chunk).await?),
            None => self.content.push_back(chunk),
        }
        Ok(())
    }
}

pub(super) struct Fetch {
    replica: Replica,
    read_ahead: ReadAhead,
    /// The files with bytes still to request, and the next offset in the first of them.
    unrequested: VecDeque<FileInfo>,
    offset: u64,
    requests: VecDeque<Request>,
    requested_bytes: u64,
    /// The files with bytes still to parse, and how far the first of them is.
    unread: VecDeque<FileInfo>,
    reading: Option<Reading>,
    successors: Option<String>,
    /// The keys of the copies that are read in place of deleted files.
    moved: BTreeMap<FileId, String>,
    /// The bytes received so far.
    pub received: u64,
}

impl Fetch {
    pub fn new(
        replica: &Replica,
        files: impl IntoIterator<Item = FileInfo>,
        read_ahead: ReadAhead,
    ) -> Self {
        let unread: VecDeque<_> = files.into_iter().collect();
        Self {
            replica: replica.clone(),
            read_ahead,
            unrequested: unread.clone(),
            offset: 0,
            requests: VecDeque::new(),
            requested_bytes: 0,
            unread,
            reading: None,
            successors: None,
            moved: BTreeMap::new(),
            received: 0,
        }
    }

    /// From now on, a file that is deleted is read on from a copy under the prefix `successors`, in
    /// a replica that sorts after this one. A copy is known by its name and size alone, so the
    /// caller must check the content.
    pub fn follow(&mut self, successors: &Option<String>) {
        self.successors.clone_from(successors);
    }

    /// The pieces of each file in turn. Their checksums are the caller's to verify.
    pub async fn piece(&mut self) -> Result<Option<(FileId, Piece)>, FetchError> {
        while let Some(&FileInfo { id, size, .. }) = self.unread.front() {
            let mut reading = self.reading.take().unwrap_or_else(|| Reading::new(size));
            let piece = reading.reader.piece().map_err(|error| FetchError::in_file(id, error))?;
            if piece.is_none() {
                if reading.content.is_empty() {
                    let chunk = self.chunk(id).await?;
                    let added = reading.add(chunk, self.replica.store.keys(), size).await;
                    added.map_err(|error| FetchError::in_file(id, error))?;
                }
                reading.reader.feed(reading.content.pop_front().unwrap_or_default());
            }
            if reading.reader.is_done() {
                self.unread.pop_front();
            } else {
                self.reading = Some(reading);
            }
            if let Some(piece) = piece {
                id.check(piece.header).map_err(|error| FetchError::in_file(id, error))?;
                return Ok(Some((id, piece)));
            }
        }
        Ok(None)
    }

    async fn chunk(&mut self, id: FileId) -> Result<Bytes, FetchError> {
        self.request_more();
        let (length, chunk) = loop {
            let request = (self.requests.front_mut())
                .expect("a reader never asks for more than the file's size");
            let found = (&mut request.reply).await.map_err(Error::failed)??;
            let Request { range, .. } = self.requests.pop_front().expect("it was just there");
            if let Some(chunk) = found {
                break (range.end - range.start, chunk);
            }
            if !self.find_copies(id).await? {
                return Err(FetchError { error: id.vanished(), file: Some(id) });
            }
            let (later, store) = (std::mem::take(&mut self.requests), &self.replica.store);
            let again = |Request { file, range, reply }| Request {
                reply: get(store, self.key(file), range.clone(), Some(reply)),
                file,
                range,
            };
            let reply = get(store, self.key(id), range.clone(), None);
            let first = Request { file: id, range, reply };
            self.requests = [first].into_iter().chain(later.into_iter().map(again)).collect();
        };
        if chunk.len() as u64 != length {
            return Err(FetchError::in_file(id, Error::damaged("its size is not the listed one")));
        }
        self.requested_bytes -= length;
        self.received += length;
        self.request_more();
        Ok(chunk)
    }

    fn key(&self, id: FileId) -> String {
        self.moved.get(&id).cloned().unwrap_or_else(|| self.replica.key(id))
    }

    /// Looks for the latest copy of each unread file. False if there is no new one of `gone`.
    async fn find_copies(&mut self, gone: FileId) -> Result<bool> {
        let Some(successors) = &self.successors else { return Ok(false) };
        let (entries, before) = (self.replica.store.list(successors).await?, self.key(gone));
        for file in &self.unread {
            // A copy may lie in another level.
            let (name, key) = (format!("/{}", file.id.name()), self.key(file.id));
            let copy = entries.iter().rfind(|it| it.size == file.size && it.key.ends_with(&name));
            if let Some(copy) =
                copy.filter(|it| it.key > key && !it.key.starts_with(&self.replica.prefix))
            {
                self.moved.insert(file.id, copy.key.clone());
            }
        }
        Ok(self.key(gone) != before)
    }

    fn request_more(&mut self) {
        while self.requests.len() < self.read_ahead.requests
            && self.requested_bytes < self.read_ahead.bytes
            && let Some(&file) = self.unrequested.front()
        {
            let length = self.read_ahead.chunk_bytes.min(file.size - self.offset);
            let range = self.offset..self.offset + length;
            self.offset = range.end;
            if self.offset == file.size {
                self.unrequested.pop_front();
                self.offset = 0;
            }
            // Some servers answer an empty range with an error; the reader refuses the file anyway.
            if length > 0 {
                let reply = get(&self.replica.store, self.key(file.id), range.clone(), None);
                self.requests.push_back(Request { file: file.id, range, reply });
                self.requested_bytes += length;
            }
        }
    }
}
