//! Decrypting any range of an object, through age's seekable reader.

use std::cell::OnceCell;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use age::secrecy::ExposeSecret;
use age::{DecryptError, Decryptor};
use age_core::format::{FileKey, Stanza};
use base::clock::{IN_PLACE_BYTES_MAX, blocking};
use base::{Error, Result};
use bytes::Bytes;
use futures::future::try_join_all;

use super::{CHUNK_BYTES, HEADER_BYTES_MAX, KeyNames, Keys, STORED_CHUNK_BYTES, TAG_BYTES};

/// The header's last line starts so, and a MAC of fixed length and the payload's nonce follow.
const LAST_LINE: &[u8] = b"\n--- ";
const LAST_LINE_AND_NONCE_BYTES: usize = LAST_LINE.len() + 43 + 1 + 16;
/// What one thread decrypts at a time. The allocator reuses buffers of this size.
const JOB_BYTES: u64 = 1 << 20;

/// An encrypted object whose header an identity has opened.
#[derive(Clone)]
pub struct Envelope {
    /// With the nonce.
    header: Bytes,
    key: Arc<Unwrapped>,
    stored_bytes: u64,
}

impl Envelope {
    /// `None` if the object is plain. `start` is [`HEADER_BYTES_MAX`] of it, or all.
    ///
    /// An object that is for other keys is refused, and is not `Kind::Damaged`.
    pub fn of(keys: &Keys, start: &[u8], stored_bytes: u64) -> Result<Option<Self>> {
        let Some(names) = KeyNames::in_header(start) else { return Ok(None) };
        if keys.identities.is_empty() {
            return Err(keys.cannot_open("the file", &names));
        }
        let damaged = || Error::damaged("its age header is damaged or cut short");
        let start = &start[..start.len().min(HEADER_BYTES_MAX as usize)];
        let last_line = start.windows(LAST_LINE.len()).position(|it| it == LAST_LINE);
        let header = last_line.and_then(|at| start.get(..at + LAST_LINE_AND_NONCE_BYTES));
        let header = header.filter(|it| it.len() as u64 + TAG_BYTES <= stored_bytes);
        let (header, trying) = (header.ok_or_else(damaged)?, Trying(keys, OnceCell::new()));
        let opened = Decryptor::new_buffered(header)
            .and_then(|decryptor| decryptor.decrypt([&trying as _].into_iter()));
        match (opened, trying.1.into_inner()) {
            (Ok(_), Some(key)) => {
                Ok(Some(Self { header: header.to_vec().into(), key: key.into(), stored_bytes }))
            }
            // If the header names one of these keys, that one should have opened it.
            (Err(DecryptError::NoMatchingKeys), _) if !names.overlap(&keys.identity_names()) => {
                Err(keys.cannot_open("the file", &names))
            }
            _ => Err(damaged()),
        }
    }

    pub fn content_bytes(&self) -> u64 {
        let payload = self.stored_bytes - self.header.len() as u64;
        payload / STORED_CHUNK_BYTES * CHUNK_BYTES
            + (payload % STORED_CHUNK_BYTES).saturating_sub(TAG_BYTES)
    }

    /// The stored bytes that hold a range of the content.
    pub fn stored_range(&self, content: &Range<u64>) -> Range<u64> {
        let offset = |chunk: u64| {
            (self.header.len() as u64 + chunk * STORED_CHUNK_BYTES).min(self.stored_bytes)
        };
        offset(content.start / CHUNK_BYTES)..offset(content.end.div_ceil(CHUNK_BYTES))
    }

    /// A range of the content, from `stored` pieces that begin at the offset `at` and cover its
    /// [`Self::stored_range`].
    pub async fn open(&self, content: Range<u64>, at: u64, stored: Vec<Bytes>) -> Result<Bytes> {
        let is_light = content.end - content.start <= IN_PLACE_BYTES_MAX as u64;
        let window = Window { envelope: self.clone(), at, stored, position: 0 };
        let decrypt = move || window.decrypt(content);
        let content = if is_light { decrypt() } else { blocking(decrypt).await };
        content.map_err(|_| Error::damaged("its encrypted content is altered or cut short"))
    }
}

/// Decrypts an object whose stored bytes arrive in order, in pieces of any size.
pub struct Opener {
    envelope: Envelope,
    /// The pieces that are not yet used up, and the offset of the first.
    stored: Vec<Bytes>,
    at: u64,
    /// How much content has been handed out.
    done: u64,
}

impl Opener {
    pub fn new(envelope: Envelope) -> Self {
        Self { envelope, stored: Vec::new(), at: 0, done: 0 }
    }

    /// The content that the next piece completes. The first piece starts with the header.
    pub async fn add(&mut self, piece: Bytes) -> Result<Vec<Bytes>> {
        self.stored.push(piece);
        let Self { envelope, stored, at, done } = self;
        let arrived = *at + stored.iter().map(|piece| piece.len() as u64).sum::<u64>();
        let end = match arrived >= envelope.stored_bytes {
            true => envelope.content_bytes(),
            false => {
                let payload = arrived.saturating_sub(envelope.header.len() as u64);
                payload / STORED_CHUNK_BYTES * CHUNK_BYTES
            }
        };
        let open =
            |start: u64| envelope.open(start..end.min(start + JOB_BYTES), *at, stored.clone());
        let jobs: Vec<_> = (*done..end).step_by(JOB_BYTES as usize).map(open).collect();
        let content = try_join_all(jobs).await?;
        // Copied, since a slice would keep all of its piece in memory.
        let needed = envelope.stored_range(&(end..end)).start.clamp(*at, arrived);
        let mut used = (needed - *at) as usize;
        let rest = stored.iter().map(|piece| {
            let skipped = used.min(piece.len());
            used -= skipped;
            &piece[skipped..]
        });
        let rest = rest.collect::<Vec<_>>().concat();
        (*stored, *at, *done) = (vec![rest.into()], needed, end);
        Ok(content)
    }
}

/// Tries each identity, and keeps the file's key, so that later ranges need no key exchange.
struct Trying<'a>(&'a Keys, OnceCell<Unwrapped>);

impl age::Identity for Trying<'_> {
    fn unwrap_stanza(&self, stanza: &Stanza) -> Option<Result<FileKey, DecryptError>> {
        let mut identities = self.0.identities.iter();
        match identities.find_map(|identity| identity.key.unwrap_stanza(stanza))? {
            Ok(key) => self.1.get_or_init(|| Unwrapped(key)).unwrap_stanza(stanza),
            Err(error) => Some(Err(error)),
        }
    }
}

struct Unwrapped(FileKey);

impl age::Identity for Unwrapped {
    fn unwrap_stanza(&self, _: &Stanza) -> Option<Result<FileKey, DecryptError>> {
        Some(Ok(FileKey::init_with_mut(|key| *key = *self.0.expose_secret())))
    }
}

/// The object as a file, of which only the header and some pieces are there.
struct Window {
    envelope: Envelope,
    at: u64,
    stored: Vec<Bytes>,
    position: u64,
}

impl Window {
    fn decrypt(self, range: Range<u64>) -> Result<Bytes, DecryptError> {
        let (key, is_last) =
            (self.envelope.key.clone(), range.end == self.envelope.content_bytes());
        let mut reader = Decryptor::new_buffered(self)?.decrypt([&*key as _].into_iter())?;
        // A seek to the very start of a chunk that is not loaded would read the file's last chunk.
        reader.seek(SeekFrom::Start(range.start | 1))?;
        reader.seek(SeekFrom::Start(range.start))?;
        let mut content = vec![0; (range.end - range.start) as usize];
        reader.read_exact(&mut content)?;
        // Only a read at the end shows that the file was not cut off between two chunks.
        match is_last && reader.read(&mut [0])? > 0 {
            true => Err(DecryptError::DecryptionFailed),
            false => Ok(content.into()),
        }
    }
}

impl BufRead for Window {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let header = &self.envelope.header;
        if self.position < header.len() as u64 {
            return Ok(&header[self.position as usize..]);
        }
        let mut offset = self.position.checked_sub(self.at).ok_or(io::ErrorKind::InvalidInput)?;
        for piece in &self.stored {
            match offset.checked_sub(piece.len() as u64) {
                Some(further) => offset = further,
                None => return Ok(&piece[offset as usize..]),
            }
        }
        Ok(&[])
    }

    fn consume(&mut self, bytes: usize) {
        self.position += bytes as u64;
    }
}

impl Read for Window {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.fill_buf()?.read(buffer)?;
        self.consume(bytes);
        Ok(bytes)
    }
}

impl Seek for Window {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset),
            SeekFrom::End(offset) => self.envelope.stored_bytes.saturating_add_signed(offset),
        };
        Ok(self.position)
    }
}
