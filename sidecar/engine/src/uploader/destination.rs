//! One replica, as its uploader and its maintenance share it.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use base::clock::{SharedClock, blocking};
use base::mutex::lock;
use base::{Code, Context, Error, Result, Txid};
use ltx::Header;
use replica::generations::{Generations, Place};
use replica::{Catalog, Created, FileId, FileInfo, Level, Replica};
use tokio::sync::{Notify, OnceCell, SetOnce};

use super::catalog_cache::CatalogCache;
use super::ownership::other_writer;
use super::upload::{Image, Upload};
use crate::capture::{Capture, Subscriber};
use crate::lineage::{Guard, Terms};
use crate::settings::Settings;
use crate::status::Status;

pub struct Destination {
    pub replica: Replica,
    pub terms: Terms,
    pub clock: SharedClock,
    pub subscriber: Arc<Subscriber>,
    /// Wakes maintenance.
    pub catalog_changed: Notify,
    /// Set when the store first answers.
    pub reached: SetOnce<()>,
    probed: OnceCell<bool>,
    /// The newest file when the database was admitted.
    pub(super) inherited: Mutex<Option<Header>>,
    /// The last files of Litestream 0.3 at that time. `None` before it.
    pub(super) generations_ended: Mutex<Option<Vec<Place>>>,
    cache: Mutex<CatalogCache>,
}

pub struct Listing {
    /// The uptime at which it was asked for.
    pub sent: Duration,
    pub files: Catalog,
    pub generations: Generations,
}

impl Destination {
    pub fn new(
        replica: Replica,
        terms: Terms,
        capture: &Capture,
        subscriber: Arc<Subscriber>,
    ) -> Self {
        let replica = replica.past_generations().guarded(&capture.settings.warden);
        Self {
            replica,
            terms,
            clock: capture.clock.clone(),
            cache: Mutex::new(CatalogCache::new(subscriber.settings.maintenance.as_ref())),
            subscriber,
            catalog_changed: Notify::new(),
            reached: SetOnce::new(),
            probed: OnceCell::new(),
            inherited: Mutex::default(),
            generations_ended: Mutex::default(),
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.subscriber.settings
    }

    pub fn status(&self) -> &Status {
        &self.subscriber.status
    }

    pub fn cache(&self) -> MutexGuard<'_, CatalogCache> {
        lock(&self.cache)
    }

    /// Whether the replica was lately seen to have no other writer.
    pub fn is_proven(&self) -> bool {
        self.cache().ownership.is_fresh(self.clock.uptime())
    }

    /// Whether the reply to a request that was sent at this uptime can still be believed.
    pub fn is_recent(&self, sent: Duration) -> bool {
        self.cache().ownership.is_young(Some(sent), self.clock.uptime())
    }

    /// The first call may probe the store, and so write to it.
    pub(super) async fn has_create_only(&self) -> Result<bool> {
        let Replica { store, prefix, .. } = &self.replica;
        let memo = || self.settings().state_dir.create_only_memo();
        let probe = async || store::create_only::check(store, prefix, &memo()).await;
        self.probed.get_or_try_init(probe).await?;
        Ok(store.has_create_only())
    }

    /// Whether a file has the state that the database was admitted to, or is no later than that by
    /// TXID and by time.
    pub(super) fn has_inherited(&self, file: &Header) -> bool {
        lock(&self.inherited).is_some_and(|newest| {
            let is_same = file.digest.is_some() && file.digest == newest.digest;
            file.max <= newest.max && (file.time <= newest.time || is_same)
        })
    }

    /// Whether the newest file of a folder is gone, as when its disk is unmounted or comes back. An
    /// upload would create the folder again and succeed, so that alone proves nothing.
    pub(super) async fn has_lost_its_folder(&self, newest: Option<Txid>) -> bool {
        let is_folder =
            !self.replica.store.capabilities().remote && self.terms.guard == Guard::Admission;
        match newest.filter(|_| is_folder && self.cache().has_level0_at(newest)) {
            Some(txid) => {
                let key = self.replica.key(FileId::level0(txid));
                matches!(self.replica.store.stamp(&key).await, Ok(None))
            }
            None => false,
        }
    }

    pub(super) async fn list(&self) -> Result<Listing> {
        let sent = self.clock.uptime();
        self.cache().begin_listing();
        let (files, generations) =
            self.replica.list_with_generations().await.during(|| "list the replica")?;
        let _ = self.reached.set(());
        if lock(&self.generations_ended).as_ref().is_some_and(|it| generations.go_beyond(it)) {
            let cause = "Litestream 0.3 still writes to the replica, in generations/";
            return Err(Error::of(Code::ReplicaHasAnotherWriter, cause)
                .with_hint("stop it, and start again"));
        }
        Ok(Listing { sent, files, generations })
    }

    /// Takes a listing that shows nothing above `position` as the truth.
    pub(super) fn accept(&self, listing: Listing, position: Option<Txid>) {
        self.cache().accept(listing.files, listing.sent, position);
        self.announce(position);
    }

    pub(super) fn announce(&self, position: Option<Txid>) {
        if let Some(newest) = position {
            self.cache().ownership.saw(newest, self.clock.uptime());
        }
        let snapshot = self.cache().catalog().last(Level::SNAPSHOT).map(|file| file.id.max);
        self.status().update(|state| (state.txid, state.snapshot) = (position, snapshot));
        self.catalog_changed.notify_one();
    }

    pub fn announce_snapshot(&self, file: FileInfo) {
        self.status().update(|state| state.snapshot = state.snapshot.max(Some(file.id.max)));
        self.catalog_changed.notify_one();
        tracing::info!(txid = %file.id.max, size = file.size, "snapshot complete");
    }

    pub(super) fn prepare(&self, level: Level, txid: Txid, image: Image) -> Result<Upload> {
        Upload::new(level, txid, image, &self.settings().budget)
    }

    /// Writes a level 9 file of the state that the replica already has at `txid`.
    pub async fn write_snapshot(self: &Arc<Self>, txid: Txid, image: Image) -> Result<FileInfo> {
        let destination = self.clone();
        let upload = blocking(move || destination.prepare(Level::SNAPSHOT, txid, image)).await?;
        let (id, replica) = (upload.id(), &self.replica);
        match upload.create(replica, Arc::default()).await.during(|| format!("upload {id}"))? {
            Created::Stored(file) => Ok(file),
            Created::Exists => {
                let gone = || Error::unavailable(format!("{id} can be neither created nor read"));
                if replica.header(id).await?.ok_or_else(gone)?.digest != upload.header.digest {
                    return Err(other_writer(txid));
                }
                replica.list().await?.get(id).copied().ok_or_else(gone)
            }
        }
    }
}
