//! Reading single pages of a state straight from the store, through the index of each file.
//!
//! A file's checksum and the database's digest cover pages that are never fetched, so neither is
//! checked. What is: the index accounts for the whole file, and a record has the number that was
//! asked for and expands to exactly one page.

mod ahead;
mod cache;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use base::{Code, Error, Kind, PageCount, PageSize, Pgno, Result};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use ltx::{Header, Record};

use self::ahead::{Runs, Walk};
pub use self::cache::Cache;
use self::cache::{Held, OpenFile};
use crate::timeline::State;
use crate::{FetchError, FileId, Level, total_size};

/// Bytes that cost less to fetch unasked than another request would.
const NEARBY_BYTES: u64 = 16 << 10;
/// A look-up by key takes fewer requests than this.
const FEW_REQUESTS: u64 = 16;
/// About what a store sends in the time that it takes to answer a request.
const BYTES_PER_REQUEST: u64 = 2 << 20;
/// Reading ahead shows that a scan has begun, so this much of it counts as a request.
const SCANNED_BYTES_PER_REQUEST: u64 = 64 << 10;
const INDEXES_AT_ONCE: usize = 64;
const PLANS_MAX: usize = 8;

#[derive(Clone)]
pub struct PageReader {
    state: State,
    cache: Cache,
    plan: OpenPlan,
    /// The files that turned out to be damaged.
    avoided: Vec<FileId>,
    walk: Walk,
}

#[derive(Clone)]
struct OpenPlan {
    header: Header,
    /// Newest first.
    files: Vec<(Arc<OpenFile>, Runs, Held)>,
    /// After this many more requests, fetching everything is the cheaper way on. `None` if that has
    /// been done, or would not fit the cache.
    requests_left: Option<u64>,
}

impl PageReader {
    /// Reads the index of each file, which then takes 12 bytes of memory for each of its pages.
    pub async fn open(mut state: State, cache: &Cache) -> Result<Self> {
        let mut avoided = Vec::new();
        let plan = match OpenPlan::open(&state, cache).await {
            Ok(plan) => plan,
            Err(fault) => OpenPlan::instead(&mut state, cache, &mut avoided, fault).await?,
        };
        Ok(Self { state, cache: cache.clone(), plan, avoided, walk: Walk::default() })
    }

    /// Of the last file.
    pub fn header(&self) -> Header {
        self.plan.header
    }

    pub fn page_size(&self) -> PageSize {
        self.plan.header.page_size
    }

    pub fn page_count(&self) -> PageCount {
        self.plan.header.commit
    }

    /// If a file is damaged, or compaction has deleted it, the page comes from other files.
    pub async fn read(&mut self, page: Pgno) -> Result<Vec<u8>> {
        let mut plans = 1;
        loop {
            match self.read_from_plan(page).await {
                Ok(content) => return Ok(content),
                Err(fault) if plans == PLANS_MAX => return Err(fault.into()),
                Err(fault) => {
                    let Self { state, cache, avoided, .. } = self;
                    let plan = OpenPlan::instead(state, cache, avoided, fault).await?;
                    if !is_same_state(self.plan.header, plan.header) {
                        let message = format!("another history has replaced TXID {}", state.txid);
                        return Err(Error::of(Code::PointExpired, message));
                    }
                    self.plan = plan;
                    plans += 1;
                }
            }
        }
    }

    /// Starts to fetch pages that will be read soon, as many of them as a part of the cache holds.
    pub fn request(&mut self, pages: &[Pgno]) {
        let mut room = self.cache.read_ahead_bytes();
        let records = pages.iter().filter_map(|&page| self.plan.locate(page));
        let mut records: Vec<_> = records
            .take_while(|(_, record)| {
                room = room.saturating_sub(record.end - record.start + NEARBY_BYTES / 2);
                room > 0
            })
            .collect();
        records.sort_by_key(|(file, record)| (*file, record.start));
        let runs = records.chunk_by(|a, b| a.0 == b.0 && b.1.start <= a.1.end + NEARBY_BYTES);
        for run in runs {
            self.fetch_ahead(run[0].0, run[0].1.start..run[run.len() - 1].1.end);
        }
    }

    async fn read_from_plan(&mut self, page: Pgno) -> Result<Vec<u8>, FetchError> {
        let size = self.page_size();
        if page == size.lock_page() {
            return Ok(vec![0; size.bytes()]);
        }
        let (number, record) = self.plan.locate(page).ok_or_else(|| {
            Error::damaged(format!("no file of the replica supplies page {page}"))
        })?;
        let (file, runs, held) = &mut self.plan.files[number];
        let id = file.id();
        if let Some(record) = held.get(&record).await {
            return self.expand(page, Ok(record)).map_err(|error| about(id, error));
        }
        let (reply, requests) = self.cache.fetch(file, record.clone(), NEARBY_BYTES);
        if let Some(range) = runs.after_reading(&record, self.cache.read_ahead_bytes()) {
            self.fetch_ahead(number, range);
        }
        self.count(requests);
        self.expand(page, reply.await).map_err(|error| about(id, error))
    }

    /// The page in a record. What it points to may be fetched ahead.
    fn expand(&mut self, page: Pgno, record: Result<Bytes>) -> Result<Vec<u8>> {
        let content = Record::read_alone(record?, page, self.page_size())?;
        let next = self.walk.after_reading(page, &content);
        self.request(&next);
        Ok(content)
    }

    fn fetch_ahead(&mut self, file: usize, range: Range<u64>) {
        let sizes = self.cache.fetch_ahead(&self.plan.files[file].0, range);
        self.count(sizes.iter().map(|size| size.div_ceil(SCANNED_BYTES_PER_REQUEST)).sum());
    }

    fn count(&mut self, requests: u64) {
        let Some(left) = self.plan.requests_left else { return };
        self.plan.requests_left = left.checked_sub(requests);
        if self.plan.requests_left.is_none() {
            for (file, ..) in &self.plan.files {
                self.cache.fetch_ahead(file, file.index.records());
            }
        }
    }
}

impl OpenPlan {
    async fn open(State { replica, plan, .. }: &State, cache: &Cache) -> Result<Self, FetchError> {
        let last = plan.last().expect("a plan has a file").id;
        let header = async {
            let header = replica.header(last).await.and_then(|it| it.ok_or(last.vanished()));
            header.map_err(|error| FetchError { error, file: Some(last) })
        };
        let open = |&file| async move {
            let opened = cache.open(replica, file).await.map_err(|error| about(file.id, error))?;
            Ok((opened, Runs::default(), Held::default()))
        };
        let opening: Vec<_> = plan.iter().rev().map(open).collect();
        let files = stream::iter(opening).buffered(INDEXES_AT_ONCE).try_collect::<Vec<_>>();
        let (header, mut files) = futures::try_join!(header, files)?;
        // Level 0 is deleted minutes after it is merged, and the states within it go with it.
        let mut room = cache.held_bytes();
        for ((file, _, held), info) in files.iter_mut().zip(plan.iter().rev()) {
            if info.id.level == Level::ZERO && !info.id.is_image() && info.size <= room {
                (*held, room) = (cache.hold(file), room - info.size);
            }
        }
        let bytes = total_size(plan);
        let requests_left = cache.holds(bytes).then_some(FEW_REQUESTS + bytes / BYTES_PER_REQUEST);
        Ok(Self { header, files, requests_left })
    }

    /// Another plan of the same state, without the file that is at fault.
    async fn instead(
        state: &mut State,
        cache: &Cache,
        avoided: &mut Vec<FileId>,
        mut fault: FetchError,
    ) -> Result<Self> {
        for _ in 0..PLANS_MAX {
            match (fault.error.kind, fault.file) {
                (Kind::NotFound, Some(_)) => {}
                (Kind::Damaged, Some(id)) => avoided.push(id),
                _ => break,
            }
            *state = match state.without(avoided).await {
                Err(error) if error.has_code(Code::PointExpired) && !avoided.is_empty() => {
                    return Err(fault.error.with_code(Code::ReplicaDamaged));
                }
                other => other?,
            };
            match Self::open(state, cache).await {
                Ok(plan) => return Ok(plan),
                Err(next) => fault = next,
            }
        }
        Err(fault.into())
    }

    /// The newest file that has the page, and the bytes of its record.
    fn locate(&self, page: Pgno) -> Option<(usize, Range<u64>)> {
        let mut files = self.files.iter().enumerate().filter(|_| self.header.commit.holds(page));
        files.find_map(|(number, (file, ..))| Some((number, file.index.find(page)?)))
    }
}

/// Of two headers that end at one TXID. Litestream's have no digest, and its snapshots have a time
/// of their own.
fn is_same_state(a: Header, b: Header) -> bool {
    let has_own_time = |header: Header| header.is_image() && a.min != b.min;
    match (a.digest, b.digest) {
        (Some(a), Some(b)) => a == b,
        _ => {
            (a.page_size, a.commit) == (b.page_size, b.commit)
                && (a.time == b.time || has_own_time(a) || has_own_time(b))
        }
    }
}

fn about(id: FileId, error: Error) -> FetchError {
    let error = if error.kind == Kind::Damaged { error.during(id) } else { error };
    FetchError { error, file: Some(id) }
}
