//! The parts of files that have been fetched, or are on their way. Pages stay compressed.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::mutex::lock;
use base::{Error, Kind, Result};
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use ltx::index::Index;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::encryption::Content;
use crate::{FileId, FileInfo, PlanId, Replica};

const DEFAULT_BYTES: u64 = 64 << 20;
const REQUEST_BYTES_MAX: u64 = 1 << 20;
/// Of reading ahead. A read that somebody waits for never queues behind these.
const REQUESTS_MAX: usize = 32;
/// The index of a file that no reader has open is kept until this many others have been opened.
const IDLE_INDEXES_MAX: u64 = 256;
/// The index of pages that compress to a quarter is a 140th of their file.
const INDEX_SHARE: u64 = 128;
const TAIL_BYTES_MIN: u64 = 1 << 10;
const CHECKSUM_BYTES: u64 = 8;
/// No replica is emptied and written afresh in less time than this.
const TRUST_TIME: Duration = Duration::from_millis(250);

/// Readers of several states may share one, and then fetch what those have in common only once.
#[derive(Clone)]
pub struct Cache {
    capacity: u64,
    is_lasting: bool,
    contents: Arc<Mutex<Contents>>,
    slots: Arc<Semaphore>,
}

pub(super) struct OpenFile {
    /// Unique within a cache.
    number: u64,
    content: Content,
    pub index: Index,
    /// The checksum at its end, and when the stored file last had it. Only a lasting cache asks.
    identity: Option<(Bytes, tokio::sync::Mutex<Instant>)>,
}

/// Parts of a file that stay in memory whatever the cache evicts.
#[derive(Clone, Default)]
pub(super) struct Held(Vec<(Range<u64>, Reply)>);

/// The number of a file, and an offset in it.
type Place = (u64, u64);
type Opening = Arc<OnceCell<Arc<OpenFile>>>;
type Reply = Shared<BoxFuture<'static, Result<Bytes>>>;

/// The bytes of one request, which begin and end between two records.
struct Extent {
    end: u64,
    reply: Reply,
    used: u64,
}

#[derive(Default)]
struct Contents {
    /// By a hash of the key, size and time of the file, with when it was last opened.
    files: HashMap<u128, (u64, Opening)>,
    opened: u64,
    extents: BTreeMap<Place, Extent>,
    /// Least recently used first.
    by_use: BTreeMap<u64, Place>,
    uses: u64,
    bytes: u64,
}

impl Default for Cache {
    fn default() -> Self {
        Self::with_capacity(DEFAULT_BYTES)
    }
}

impl Cache {
    pub fn with_capacity(bytes: u64) -> Self {
        let slots = Arc::new(Semaphore::new(REQUESTS_MAX));
        Self { capacity: bytes, is_lasting: false, contents: Arc::default(), slots }
    }

    /// For readers that stay open for as long as an application likes. They hold on to the files
    /// that compaction will soon delete, and notice a file that another has taken the name of.
    pub fn lasting(self) -> Self {
        Self { is_lasting: true, ..self }
    }

    /// How much of its level 0 files a reader may hold.
    pub(super) fn held_bytes(&self) -> u64 {
        if self.is_lasting { self.capacity / 2 } else { 0 }
    }

    #[cfg(test)]
    pub(super) fn bytes(&self) -> u64 {
        lock(&self.contents).extents.iter().map(|((_, start), it)| it.end - start).sum()
    }

    pub(super) fn holds(&self, bytes: u64) -> bool {
        bytes <= self.capacity
    }

    /// How far one guess may run ahead, so that a few of them do not evict one another.
    pub(super) fn read_ahead_bytes(&self) -> u64 {
        self.capacity / 4
    }

    pub(super) async fn open(&self, replica: &Replica, info: FileInfo) -> Result<Arc<OpenFile>> {
        let (number, cell) = {
            let Contents { files, opened, .. } = &mut *lock(&self.contents);
            *opened += 1;
            if opened.is_multiple_of(IDLE_INDEXES_MAX) {
                files.retain(|_, (last, cell)| {
                    *opened - *last < IDLE_INDEXES_MAX
                        || cell.get().is_none_or(|file| Arc::strong_count(file) > 1)
                });
            }
            let (last, cell) = files.entry(PlanId::of(replica, &[info]).0).or_default();
            *last = *opened;
            (*opened, cell.clone())
        };
        let read = async || {
            let (opened_at, content) = (Instant::now(), Content::open(replica, info).await?);
            let (index, checksum) = read_index(&content).await?;
            let identity = self.is_lasting.then(|| (checksum, opened_at.into()));
            Ok(Arc::new(OpenFile { number, content, index, identity }))
        };
        cell.get_or_try_init(read).await.cloned()
    }

    /// The bytes of a record, and how many requests that took. A request also asks for up to
    /// `nearby` bytes that follow.
    pub(super) fn fetch(
        &self,
        file: &Arc<OpenFile>,
        record: Range<u64>,
        nearby: u64,
    ) -> (impl Future<Output = Result<Bytes>> + use<>, u64) {
        let mut contents = lock(&self.contents);
        let found = contents.extent_at((file.number, record.start));
        let place = found.unwrap_or_else(|| {
            let hole = contents.holes(file, record.start..record.end + nearby).remove(0);
            contents.add(file, hole, None)
        });
        let reply = contents.touch(place);
        contents.shrink_to(self.capacity);
        let contents = self.contents.clone();
        let bytes = async move {
            // A request that has failed is forgotten, so that the next read tries again.
            let bytes = reply.await.inspect_err(|_| lock(&contents).remove(place))?;
            Ok(bytes.slice((record.start - place.1) as usize..(record.end - place.1) as usize))
        };
        (bytes, found.is_none().into())
    }

    /// Returns the size of each request that it took.
    pub(super) fn fetch_ahead(&self, file: &Arc<OpenFile>, range: Range<u64>) -> Vec<u64> {
        let mut contents = lock(&self.contents);
        let holes = contents.holes(file, range);
        let requests = holes.iter().map(|hole| hole.end - hole.start).collect();
        for hole in holes {
            contents.add(file, hole, Some(self.slots.clone()));
        }
        contents.shrink_to(self.capacity);
        requests
    }

    /// Starts to fetch every record of a file.
    pub(super) fn hold(&self, file: &Arc<OpenFile>) -> Held {
        let (mut contents, records) = (lock(&self.contents), file.index.records());
        for hole in contents.holes(file, records.clone()) {
            contents.add(file, hole, Some(self.slots.clone()));
        }
        let extents = contents.extents.range((file.number, 0)..(file.number, records.end));
        let extents: Vec<_> = extents.map(|(&place, extent)| (place, extent.end)).collect();
        let held = extents.into_iter().map(|(place, end)| (place.1..end, contents.touch(place)));
        let held = Held(held.collect());
        contents.shrink_to(self.capacity);
        held
    }
}

impl Held {
    /// `None` also if the request has failed.
    pub async fn get(&self, record: &Range<u64>) -> Option<Bytes> {
        let (extent, reply) = self.0.iter().find(|(extent, _)| extent.contains(&record.start))?;
        let within = (record.start - extent.start) as usize..(record.end - extent.start) as usize;
        Some(reply.clone().await.ok()?.slice(within))
    }
}

impl OpenFile {
    pub fn id(&self) -> FileId {
        self.content.id()
    }

    /// A replica that is emptied and started afresh has other files under the same names, whose
    /// records may well lie at the same offsets.
    async fn confirm(&self) -> Result<()> {
        let Some((checksum, confirmed_at)) = &self.identity else { return Ok(()) };
        let (now, size) = (Instant::now(), self.content.size());
        let mut confirmed_at = confirmed_at.lock().await;
        if now.duration_since(*confirmed_at) < TRUST_TIME {
            return Ok(());
        }
        match self.content.read(size - CHECKSUM_BYTES..size).await {
            Ok(found) if found == checksum => *confirmed_at = now,
            Err(error) if error.kind != Kind::Damaged => return Err(error),
            _ => return Err(self.id().vanished()),
        }
        Ok(())
    }
}

impl Contents {
    fn extent_at(&self, (file, offset): Place) -> Option<Place> {
        let (&place, extent) = self.extents.range((file, 0)..=(file, offset)).next_back()?;
        (offset < extent.end).then_some(place)
    }

    /// The requests that would complete the records which begin in a range.
    fn holes(&self, file: &OpenFile, range: Range<u64>) -> Vec<Range<u64>> {
        let boundary = |offset| file.index.boundary_from(offset);
        let (mut at, end, mut holes) = (boundary(range.start), boundary(range.end), Vec::new());
        while at < end {
            if let Some(place) = self.extent_at((file.number, at)) {
                at = self.extents[&place].end;
                continue;
            }
            let next = self.extents.range((file.number, at)..(file.number, end)).next();
            let stop = next.map_or(end, |(place, _)| place.1).min(boundary(at + REQUEST_BYTES_MAX));
            holes.push(at..stop);
            at = stop;
        }
        holes
    }

    fn add(
        &mut self,
        file: &Arc<OpenFile>,
        range: Range<u64>,
        slots: Option<Arc<Semaphore>>,
    ) -> Place {
        let (place, end) = ((file.number, range.start), range.end);
        let file = file.clone();
        let request = AbortOnDropHandle::new(tokio::spawn(async move {
            let _slot = match &slots {
                Some(slots) => slots.acquire().await.ok(),
                None => None,
            };
            let (confirmed, read) = futures::join!(file.confirm(), file.content.read(range));
            // A reply may be a small part of a connection's buffer, all of which it would keep.
            confirmed.and(read).map(|bytes| Bytes::copy_from_slice(&bytes))
        }));
        let reply = async { request.await.map_err(Error::failed)? }.boxed().shared();
        self.extents.insert(place, Extent { end, reply, used: 0 });
        self.bytes += end - place.1;
        drop(self.touch(place));
        place
    }

    fn touch(&mut self, place: Place) -> Reply {
        let extent = self.extents.get_mut(&place).expect("it was just found or added");
        self.uses += 1;
        self.by_use.remove(&std::mem::replace(&mut extent.used, self.uses));
        self.by_use.insert(self.uses, place);
        extent.reply.clone()
    }

    fn remove(&mut self, place: Place) {
        if let Some(extent) = self.extents.remove(&place) {
            self.by_use.remove(&extent.used);
            self.bytes -= extent.end - place.1;
        }
    }

    fn shrink_to(&mut self, capacity: u64) {
        while self.bytes > capacity
            && let Some((_, place)) = self.by_use.pop_first()
        {
            self.remove(place);
        }
    }
}

/// With the file's checksum.
async fn read_index(content: &Content) -> Result<(Index, Bytes)> {
    let size = content.size();
    let guess = (size / INDEX_SHARE).max(TAIL_BYTES_MIN).min(size);
    let mut tail = content.read(size - guess..size).await?;
    let needed = Index::tail_bytes(&tail, size)?;
    if needed > guess {
        tail = [content.read(size - needed..size - guess).await?, tail].concat().into();
    }
    let index = Index::parse(&tail, size)?;
    Ok((index, Bytes::copy_from_slice(&tail[tail.len() - CHECKSUM_BYTES as usize..])))
}
