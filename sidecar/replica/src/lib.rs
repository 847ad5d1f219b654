//! A replica: the LTX files under one prefix of a store. Nothing here needs SQLite.
//!
//! A listing gives a [`Catalog`], which plans the files that lead to a state. [`point`] chooses the
//! state, [`assemble`] builds and verifies it, [`seed`] starts one replica from another, and
//! [`maintain`] compacts and expires files.
//!
//! An *image* is a file that starts at TXID 1, and so holds every page. A *snapshot* is an image in
//! level 9.

pub mod ancestry;
pub mod assemble;
pub mod beneath;
mod catalog;
mod decode;
mod duplicate;
pub mod encryption;
mod fetch;
#[cfg(any(test, feature = "fixture"))]
pub mod fixture;
pub mod generations;
pub mod history;
mod layout;
mod listing;
pub mod maintain;
pub mod merge;
pub mod nearby;
mod overlay;
pub mod pages;
pub mod point;
mod routes;
pub mod seed;
mod stream;
#[cfg(test)]
mod tests;
pub mod timeline;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};

pub use catalog::Catalog;
pub use decode::check_files;
pub use duplicate::duplicate;
pub use fetch::{FetchError, ReadAhead};
pub use layout::{FileId, FileInfo, Level, total_size};
pub use listing::Listed;
pub use overlay::roll_forward;
pub use stream::encode_stream;

use self::generations::{Generations, Standing};
use base::mutex::lock;
use base::{Code, Context, Error, Result, Txid};
use ltx::Header;
use store::encryption::{seal, seal_chunks, stored_bytes_max};
use store::{Chunks, Pace, Put, SharedStore, Warden, Written};
use twox_hash::XxHash3_128;

const AHEAD_FILES_MAX: usize = 8;
const AHEAD_BYTES_MAX: u64 = 1 << 20;

#[derive(Clone)]
pub struct Replica {
    pub store: SharedStore,
    /// Empty, or ending in `/`.
    pub prefix: String,
    /// It answers the next [`Self::list`], of this value or a clone.
    listed_ahead: Arc<Mutex<Option<Listed>>>,
    /// The LTX files are wanted, even if those of Litestream 0.3 look newer.
    is_past_generations: bool,
}

/// The known outcomes of an upload. After an error the outcome is unknown: it may still land.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Created {
    Stored(FileInfo),
    /// The name was taken, perhaps by an earlier attempt of this same upload.
    Exists,
}

impl Replica {
    pub fn new(store: SharedStore, prefix: impl Into<String>) -> Self {
        Self {
            store,
            prefix: prefix.into(),
            listed_ahead: Arc::default(),
            is_past_generations: false,
        }
    }

    /// The same replica, whose [`Self::list`] takes no notice of Litestream 0.3's files.
    pub fn past_generations(&self) -> Self {
        Self { is_past_generations: true, ..self.clone() }
    }

    /// Has each write wait for the warden's permit, if there is a warden.
    pub fn guarded(self, warden: &Option<Arc<dyn Warden>>) -> Self {
        match warden {
            Some(warden) => Self { store: store::guarded(self.store, warden.clone()), ..self },
            None => self,
        }
    }

    /// Spares the next [`Self::list`] its request, if that comes soon, and reads of the listing's files.
    pub fn with_listing(mut self, listed: Option<Listed>) -> Self {
        let Some(listed) = listed.filter(Listed::is_recent) else { return self };
        let files = listed.files.iter().map(|(file, bytes)| (self.key(file.id), bytes.clone()));
        self.store = store::with_fetched(self.store.clone(), files.collect());
        Self { listed_ahead: Arc::new(Mutex::new(Some(listed))), ..self }
    }

    /// A listing for [`Self::with_listing`]. After a failure the next `list` tries for itself.
    pub async fn list_ahead(&self) -> Option<Listed> {
        Some(Listed::now(self.list().await.ok()?))
    }

    /// The files from one TXID to another, if they are few and small, and a listing has been made ahead.
    pub async fn fetch_ahead(&self, from: Txid, to: Txid) -> Vec<(FileInfo, Bytes)> {
        let plan = self.take_listing().and_then(|it| it.catalog.plan_from(Some(from), to).ok());
        let plan =
            plan.filter(|it| it.len() <= AHEAD_FILES_MAX && total_size(it) <= AHEAD_BYTES_MAX);
        let fetch = async |file: FileInfo| {
            let bytes = self.store.get(&self.key(file.id), 0..file.size).await.ok()??;
            (bytes.len() as u64 == file.size).then_some((file, bytes))
        };
        join_all(plan.into_iter().flatten().map(fetch)).await.into_iter().flatten().collect()
    }

    fn take_listing(&self) -> Option<Listed> {
        lock(&self.listed_ahead).take().filter(Listed::is_recent)
    }

    pub fn key(&self, id: FileId) -> String {
        format!("{}{}", self.prefix, layout::key(self.store.capabilities().layout, id))
    }

    /// After a listing: refuses keys that are not exactly the replica's.
    pub async fn check_recipients(&self) -> Result<()> {
        encryption::Record::check_stored(&self.store, &self.record_key()).await
    }

    fn record_key(&self) -> String {
        format!("{}{}", self.prefix, encryption::RECORD_NAME)
    }

    /// One listing of every level. Files in a layout that we cannot read are an error, never an
    /// empty replica. So is an encrypted replica, without an identity, and one whose newest state
    /// may be Litestream 0.3's.
    pub async fn list(&self) -> Result<Catalog> {
        let (catalog, generations) = self.list_with_generations().await?;
        if !self.is_past_generations {
            Standing::of(&generations, self, &catalog).await?.require_ltx()?;
        }
        Ok(catalog)
    }

    /// The same for a caller that knows of Litestream 0.3. A listing made ahead has no generations.
    pub async fn list_with_generations(&self) -> Result<(Catalog, Generations)> {
        if let Some(listed) = self.take_listing() {
            return Ok((listed.catalog, Generations::default()));
        }
        let entries = self.store.list(&self.prefix).await?;
        let (keys, record) = (self.store.keys(), self.record_key());
        if keys.identity_names().0.is_empty()
            && entries.iter().any(|entry| entry.key == record)
            && let Some(record) = encryption::Record::read(&self.store, &record).await?
        {
            record.check_reader(keys, "the replica")?;
        }
        let catalog = listing::catalog(self.store.capabilities().layout, &self.prefix, &entries)?;
        Ok((catalog, Generations::in_listing(&self.prefix, &entries)))
    }

    pub async fn list_settled(&self) -> Result<Catalog> {
        self.settle(self.list().await?).await
    }

    /// Lists a second time if there is a gap. A listing is not atomic: during a compaction it can
    /// miss both a deleted file and the one that replaced it.
    pub async fn settle(&self, catalog: Catalog) -> Result<Catalog> {
        match catalog.latest().and_then(|latest| catalog.plan(latest)) {
            Err(error) if error.has_code(Code::ReplicaHasGap) => self.list().await,
            _ => Ok(catalog),
        }
    }

    /// The highest TXID of a listing. Some servers list a folder that they may not read as empty, and
    /// only level 0 is known to have a file, once a replica is past its first snapshot.
    pub fn latest(&self, catalog: &Catalog) -> Result<Txid> {
        let latest = catalog.latest()?;
        let is_whole = latest == Txid::FIRST || catalog.last(Level::ZERO).is_some();
        if is_whole || !self.store.capabilities().may_hide_folders {
            return Ok(latest);
        }
        let cause = "the server lists no file in ltx/0, which holds the newest commits";
        Err(Error::of(Code::ReplicaHasGap, cause).with_hint(format!(
            "see whether the server may read that folder. If its files are lost, restore with -txid {latest}"
        )))
    }

    /// Reads only the header. `None` if the file does not exist.
    pub async fn header(&self, id: FileId) -> Result<Option<Header>> {
        let bytes = encryption::read_start(self, id, Header::BYTES as u64).await;
        let bytes = bytes.map_err(|error| FetchError::in_file(id, error))?;
        let parse = |bytes: Bytes| Header::parse(&bytes).and_then(|header| id.check(header));
        bytes.map(parse).transpose().during(|| id)
    }

    /// Uploads a file that starts with `header`, unless its name is taken. With keys, each call
    /// stores other bytes, so only the header tells whether a stored file is this one.
    pub async fn create(&self, level: Level, header: &Header, file: Bytes) -> Result<Created> {
        let file = seal(self.store.keys(), file).await?;
        let (key, size) = (self.key(FileId::of(level, header)), file.len() as u64);
        let written = self.store.put(&key, file, create_only(header)).await?;
        Ok(created(written, level, header, size))
    }

    /// As [`Self::create`], in bounded memory.
    pub async fn create_chunks(
        &self,
        level: Level,
        header: &Header,
        file: Chunks,
        pace: Pace,
    ) -> Result<Created> {
        let size = Arc::new(AtomicU64::new(0));
        let count = size.clone();
        let file = seal_chunks(self.store.keys(), file)?.inspect_ok(move |chunk| {
            count.fetch_add(chunk.len() as u64, Ordering::Relaxed);
        });
        let key = self.key(FileId::of(level, header));
        // A page that does not compress grows by less than an eighth, with its entry in the index.
        let bytes_max = header.stored_pages() * u64::from(header.page_size.get()) / 8 * 9;
        let bytes_max = Some(stored_bytes_max(bytes_max));
        let how = Put { pace, bytes_max, ..create_only(header) };
        let written = self.store.put_chunks(&key, file.boxed(), how).await?;
        Ok(created(written, level, header, size.load(Ordering::Relaxed)))
    }

    /// Deletes in no particular order. A missing file is no error.
    pub async fn delete(&self, files: &[FileId]) -> Result<()> {
        self.store.delete(&files.iter().map(|&id| self.key(id)).collect::<Vec<_>>()).await
    }
}

/// A hash of the keys, sizes and times of the files of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlanId(pub u128);

impl PlanId {
    pub fn of(replica: &Replica, plan: &[FileInfo]) -> Self {
        let describe =
            |file: &FileInfo| format!("{} {} {}\n", replica.key(file.id), file.size, file.time);
        Self(XxHash3_128::oneshot(plan.iter().map(describe).collect::<String>().as_bytes()))
    }
}

fn create_only(header: &Header) -> Put {
    Put { stamp: Some(header.stamp()), ..Put::CREATE }
}

fn created(written: Written, level: Level, header: &Header, size: u64) -> Created {
    let id = FileId::of(level, header);
    match written {
        Written::Stored => Created::Stored(FileInfo { id, size, time: header.stamp() }),
        Written::Exists => Created::Exists,
    }
}
