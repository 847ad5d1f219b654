//! Content too large for a commit. It is cut into chunks, each an object under `_blobs/` that is
//! named by its SHA-256. Only a few chunks are in memory at a time.

use std::collections::BTreeSet;
use std::io::Read;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use base::clock::blocking;
use base::mutex::lock;
use base::{Code, Context, Error, Kind, Result, printable};
use bytes::Bytes;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use sha2::Digest;
use store::encryption::{Envelope, HEADER_BYTES_MAX, KeyNames, Opener, seal, stored_bytes_max};
use store::{Entry, Put, SharedStore};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::format::{Blob, Content, INLINE_BYTES_MAX, Part, Sha256};

/// Where swamp cuts, so that equal content shares its chunks.
pub const CHUNK_BYTES: u64 = 16 << 20;
const FLAWS_NAMED_MAX: usize = 5;
/// In memory, whether on their way or being hashed.
const CHUNKS_AT_ONCE: usize = 3;
/// Small chunks are checked this many at a time, within the memory of the large ones.
const CHECKS_AT_ONCE: usize = 64;
/// A back end may briefly hold a reply twice, so a chunk is read in several requests. Under 2 MiB
/// the allocator reuses a reply's memory, where it would otherwise map and fault it in each time.
const RANGE_BYTES: u64 = CHUNK_BYTES.div_ceil(9);
const RANGES_AT_ONCE: usize = 4;
/// Fewer, because these replies are in memory beside the chunk that they are compared with.
const COMPARISONS_AT_ONCE: usize = 2;

/// Is told the bytes done, and the bytes in all.
pub type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// The chunks of one datastore.
#[derive(Clone)]
pub struct Chunks {
    /// The datastore's prefix.
    pub store: SharedStore,
    pub progress: Progress,
}

impl Chunks {
    pub fn new(store: SharedStore) -> Self {
        Self { store, progress: Arc::new(|_, _| {}) }
    }

    /// Stores about `size` bytes. It returns once every chunk is in the datastore, so that no commit
    /// can name a missing one. The chunks in `sound` have just been read and checked.
    pub(crate) async fn upload(
        &self,
        namespace: &str,
        (mut reader, size): (impl Read + Send + 'static, u64),
        sound: &BTreeSet<Sha256>,
    ) -> Result<Content> {
        if size <= INLINE_BYTES_MAX as u64 {
            let mut bytes = Vec::new();
            return Ok(reader.read_to_end(&mut bytes).map(|_| Content::Inline(bytes))?);
        }
        let (whole, seen) =
            (Arc::new(tokio::sync::Mutex::new(Whole::new())), Mutex::new(BTreeSet::new()));
        // Faulting in a new buffer for each chunk costs as much as hashing it.
        let spare = Mutex::new(Vec::new());
        let cut = stream::try_unfold((reader, whole.clone()), |(mut reader, whole)| {
            let fresh = || Vec::with_capacity(size.min(CHUNK_BYTES) as usize);
            let mut bytes = lock(&spare).pop().unwrap_or_else(fresh);
            let read = blocking(move || {
                bytes.clear();
                let read = reader.by_ref().take(CHUNK_BYTES).read_to_end(&mut bytes);
                read.during(|| "read the input").map(|_| (Bytes::from(bytes), reader))
            });
            async move {
                let (bytes, reader) = read.await?;
                if bytes.is_empty() {
                    return Ok(None);
                }
                whole.lock().await.add(vec![bytes.clone()]).await;
                Ok(Some((bytes, (reader, whole))))
            }
        });
        let store = async |bytes: Bytes| {
            let hashed = bytes.clone();
            let part = blocking(move || Part::of(&[hashed])).await;
            if lock(&seen).insert(part.sha256) {
                self.store_chunk(
                    key(namespace, part.sha256),
                    bytes.clone(),
                    sound.contains(&part.sha256),
                )
                .await?;
            }
            if !bytes.is_unique() {
                // The buffer is of no use while it is being hashed, and another would be allocated.
                whole.lock().await.digest().await;
            }
            lock(&spare).extend(bytes.try_into_mut().ok().map(Vec::from));
            Ok::<_, Error>(part)
        };
        let mut stored = std::pin::pin!(cut.map_ok(store).try_buffered(CHUNKS_AT_ONCE));
        let (mut parts, mut done) = (Vec::new(), 0);
        while let Some(part) = stored.try_next().await? {
            done += part.size;
            (self.progress)(done, size);
            parts.push(part);
        }
        if parts.is_empty() {
            return Err(Error::failed("the input was emptied while it waited to be read"));
        }
        let sha256 = whole.lock().await.digest().await;
        let parts = (parts.len() > 1).then_some(parts);
        Ok(Content::Blob(Blob { sha256, size: done, parts, legacy_key: None }))
    }

    /// A chunk that is there is not sent again, but its time is renewed: swamp deletes old chunks
    /// that no commit names yet. A damaged one is replaced.
    async fn store_chunk(&self, key: String, bytes: Bytes, is_sound: bool) -> Result<()> {
        let entry = Entry { key, size: bytes.len() as u64, time: Default::default() };
        let is_there = is_sound || self.holds(&entry.key, &bytes).await?;
        if is_there && self.store.copy(&entry, &entry.key).await.is_ok() {
            return Ok(());
        }
        self.store
            .put(&entry.key, seal(self.store.keys(), bytes).await?, Put::OVERWRITE)
            .await
            .map(drop)
    }

    async fn holds(&self, key: &str, bytes: &[u8]) -> Result<bool> {
        if !self.store.keys().is_empty() {
            return self.holds_encrypted(key, bytes).await;
        }
        let has = async |range: std::ops::Range<u64>| {
            let expected = &bytes[range.start as usize..bytes.len().min(range.end as usize)];
            Ok::<_, Error>(self.store.get(key, range).await?.is_some_and(|found| found == expected))
        };
        // Most chunks are new, and the first answer tells.
        let mut ranges = ranges(bytes.len() as u64);
        if !has(ranges.next().expect("even an empty object has a range")).await? {
            return Ok(false);
        }
        stream::iter(ranges)
            .map(has)
            .buffered(COMPARISONS_AT_ONCE)
            .try_all(std::future::ready)
            .await
    }

    /// One that is plain, or is for other recipients, does not count.
    async fn holds_encrypted(&self, key: &str, mut bytes: &[u8]) -> Result<bool> {
        let (size, recipients) = (bytes.len() as u64, self.store.keys().recipient_names());
        let start = self.store.get(key, 0..HEADER_BYTES_MAX).await?;
        if start.and_then(|start| KeyNames::in_header(&start)) != Some(recipients) {
            return Ok(false);
        }
        match self.fetch(key, size).await {
            Err(error) if error.has_code(Code::DataBlobDamaged) => Ok(false),
            pieces => {
                let is_next = |piece: &Bytes| bytes.split_off(..piece.len()) == Some(piece);
                Ok(pieces?.iter().all(is_next) && bytes.is_empty())
            }
        }
    }

    /// Hands the content to `write`, on a blocking thread. Each chunk is checked before it is handed
    /// over, and the digest of the whole before the last one is.
    pub(crate) async fn download(
        &self,
        namespace: &str,
        content: &Content,
        mut write: impl FnMut(&[u8]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let blob = match content {
            Content::Inline(bytes) => return write(bytes),
            Content::Blob(blob) => blob,
        };
        // On tasks of their own, loads go on while this one waits for anything else.
        let load = |part| {
            let (chunks, namespace) = (self.clone(), namespace.to_owned());
            let task = tokio::spawn(async move { chunks.load(&namespace, part).await });
            let task = AbortOnDropHandle::new(task);
            async move { task.await.map_err(Error::failed)? }
        };
        let mut loaded = stream::iter(blob.pieces()).map(load).buffered(CHUNKS_AT_ONCE - 1);
        // The digest of a lone chunk is that of the whole.
        let (mut whole, mut done) = (blob.parts.is_some().then(Whole::new), 0);
        let mut next = loaded.try_next().await?;
        while let Some(chunk) = next {
            done += chunk.iter().map(|range| range.len() as u64).sum::<u64>();
            let hand_over = async {
                if let Some(whole) = &mut whole {
                    whole.add(chunk.clone()).await;
                    if done == blob.size && whole.digest().await != blob.sha256 {
                        let sha256 = blob.sha256;
                        return Err(damaged(format!(
                            "the parts of blob {sha256} do not make up its digest"
                        )));
                    }
                }
                let written =
                    move || chunk.into_iter().try_for_each(|it| write(&it)).map(|()| write);
                blocking(written).await
            };
            let (handed, following) = tokio::join!(biased; hand_over, loaded.try_next());
            (write, next) = (handed?, following?);
            (self.progress)(done, blob.size);
        }
        Ok(())
    }

    /// The bytes of a chunk, checked against its size and its digest.
    async fn load(&self, namespace: &str, part: Part) -> Result<Vec<Bytes>> {
        let key = key(namespace, part.sha256);
        let chunk = self.fetch(&key, part.size).await?;
        match blocking(move || (Part::of(&chunk), chunk)).await {
            (found, chunk) if found == part => Ok(chunk),
            _ => Err(damaged(format!("{} does not match its digest", printable(&key)))),
        }
    }

    /// The content of a chunk that should have `size` bytes of it.
    async fn fetch(&self, key: &str, size: u64) -> Result<Vec<Bytes>> {
        let mut chunk = Vec::new();
        let read = |range| self.store.get(key, range);
        let ranges = ranges(*self.stored_sizes(size).end());
        let mut replies = stream::iter(ranges).map(read).buffered(RANGES_AT_ONCE);
        while let Some(reply) = replies.try_next().await? {
            let bytes = reply.ok_or_else(|| missing(key))?;
            let has_ended = (bytes.len() as u64) < RANGE_BYTES;
            chunk.push(bytes);
            if has_ended {
                break;
            }
        }
        // The content may itself be an age file, but only an encrypted chunk is larger than it.
        let stored = chunk.iter().map(|bytes| bytes.len() as u64).sum();
        if stored == size {
            return Ok(chunk);
        }
        self.decrypt(chunk, stored).await.map_err(|error| match error.kind {
            Kind::Damaged => damaged(error.during(printable(key)).message),
            _ => error.during(printable(key)),
        })
    }

    async fn decrypt(&self, chunk: Vec<Bytes>, stored: u64) -> Result<Vec<Bytes>> {
        let Some(envelope) = Envelope::of(self.store.keys(), &chunk[0], stored)? else {
            return Ok(chunk);
        };
        let (mut opener, mut content) = (Opener::new(envelope), Vec::new());
        for piece in chunk {
            content.extend(opener.add(piece).await?);
        }
        Ok(content)
    }

    /// The sizes that an object with this much content may have. An age header has no fixed length.
    fn stored_sizes(&self, size: u64) -> RangeInclusive<u64> {
        size..=if self.store.keys().is_empty() { size } else { stored_bytes_max(size) }
    }

    /// Gives a namespace the chunks of some content that another one has.
    pub(crate) async fn copy(&self, content: &Content, from: &str, to: &str) -> Result<()> {
        let Content::Blob(blob) = content else { return Ok(()) };
        for part in blob.pieces() {
            let bytes = self.load(from, part).await?.concat();
            self.store_chunk(key(to, part.sha256), bytes.into(), false).await?;
        }
        Ok(())
    }

    /// The number of chunks, or one error that names the first few bad ones.
    pub async fn verify(&self, needed: &BTreeSet<(String, Part)>, read_all: bool) -> Result<usize> {
        let flaws = self.check(needed, read_all).await?;
        let named: Vec<_> = flaws.iter().take(FLAWS_NAMED_MAX).map(Error::to_string).collect();
        match flaws.len() {
            0 => Ok(needed.len()),
            bad => Err(damaged(format!(
                "{bad} of {} chunks are bad: {}",
                needed.len(),
                named.join("; ")
            ))),
        }
    }

    /// An error for each chunk, of a namespace, that is missing or has the wrong size; with
    /// `read_all`, also for each that is damaged.
    pub(crate) async fn check(
        &self,
        needed: &BTreeSet<(String, Part)>,
        read_all: bool,
    ) -> Result<Vec<Error>> {
        let mut listed = std::collections::BTreeMap::new();
        let folders = BTreeSet::from_iter(needed.iter().map(|(namespace, _)| folder(namespace)));
        for entries in try_join_all(folders.iter().map(|folder| self.store.list(folder))).await? {
            listed.extend(entries.into_iter().map(|it| (it.key, it.size)));
        }
        let memory = Semaphore::new(CHUNKS_AT_ONCE * CHUNK_BYTES as usize);
        let check = async |(namespace, part): (String, Part)| {
            let key = key(&namespace, part.sha256);
            let checked = match listed.get(&key) {
                None => Err(missing(&key)),
                Some(&size) if !self.stored_sizes(part.size).contains(&size) => {
                    Err(damaged(format!("{} has {size} bytes, not {}", printable(&key), part.size)))
                }
                Some(_) if read_all => {
                    let _share = memory.acquire_many(part.size.min(CHUNK_BYTES) as u32).await;
                    self.load(&namespace, part).await.map(drop)
                }
                Some(_) => Ok(()),
            };
            (part.size, checked)
        };
        let total = needed.iter().fold(0, |sum: u64, (_, part)| sum.saturating_add(part.size));
        let (mut flaws, mut done) = (Vec::new(), 0_u64);
        let mut checks = stream::iter(needed.clone()).map(check).buffered(CHECKS_AT_ONCE);
        while let Some((size, checked)) = checks.next().await {
            match checked {
                Err(error) if error.has_code(Code::DataBlobDamaged) => flaws.push(error),
                checked => checked?,
            }
            done = done.saturating_add(size);
            (self.progress)(done, total);
        }
        Ok(flaws)
    }
}

/// The digest of a whole content. It cannot be shared among threads, so it gets one to itself.
struct Whole(AbortOnDropHandle<sha2::Sha256>);

impl Whole {
    fn new() -> Self {
        Self::after(sha2::Sha256::new(), Vec::new())
    }

    fn after(earlier: sha2::Sha256, slices: Vec<Bytes>) -> Self {
        let hash = move || slices.into_iter().fold(earlier, Digest::chain_update);
        Self(AbortOnDropHandle::new(tokio::spawn(blocking(hash))))
    }

    /// Waits only for what was added before.
    async fn add(&mut self, slices: Vec<Bytes>) {
        *self = Self::after((&mut self.0).await.expect("hashing does not panic"), slices);
    }

    async fn digest(&mut self) -> Sha256 {
        let hashed = (&mut self.0).await.expect("hashing does not panic");
        *self = Self::after(hashed.clone(), Vec::new());
        Sha256(hashed.finalize().into())
    }
}

/// The requests that read an object of `size` bytes. The last asks for one more, to notice a longer one.
fn ranges(size: u64) -> impl Iterator<Item = std::ops::Range<u64>> {
    (0..size.max(1)).step_by(RANGE_BYTES as usize).map(move |start| match size - start {
        ..=RANGE_BYTES => start..size.saturating_add(1),
        _ => start..start + RANGE_BYTES,
    })
}

fn folder(namespace: &str) -> String {
    format!("_blobs/{}/sha256/", if namespace.is_empty() { "_default" } else { namespace })
}

pub(crate) fn key(namespace: &str, chunk: Sha256) -> String {
    let chunk = chunk.to_string();
    format!("{}{}/{chunk}", folder(namespace), &chunk[..2])
}

fn missing(key: &str) -> Error {
    damaged(format!("{} is missing from the datastore", printable(key)))
}

fn damaged(cause: String) -> Error {
    Error::of(Code::DataBlobDamaged, cause)
        .with_hint("a `data put` of the same content, under any name, stores it again")
}
