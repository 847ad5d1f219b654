//! A datastore's prefix, and the requests that read and write its records.

use std::sync::Arc;
use std::time::Duration;

use base::clock::SharedClock;
use base::{Code, Error, Kind, Result, Txid};
use bytes::Bytes;
use replica::{Listed, Replica};
use serde::Serialize;
use store::{Connections, Keys, Location, Put, RetryPolicy, SharedStore, Written};
use tokio::time::sleep;

use crate::record::{LEASES, MARKER_KEY, RECORD_BYTES_MAX, REPLICAS, encode};
use crate::{Fence, Root};

/// Together with the store's retries and one try at releasing the lease, this ends a turn within
/// 10 s of an outage.
const PROBE_INTERVAL: Duration = Duration::from_millis(1500);

/// The files of a typical lineage, which a restore fetches and a seeding copies all at once.
const FILES_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Datastore {
    store: SharedStore,
    records: SharedStore,
    root: Root,
    /// The folder of the lease's keys.
    leases: &'static str,
    clock: SharedClock,
    connections: Option<Connections>,
    /// Of one lineage's replica.
    listed: Option<Arc<(Fence, Listed)>>,
}

impl Datastore {
    /// Sends no request and creates nothing.
    pub fn open(location: &Location, clock: SharedClock) -> Result<Self> {
        location.validate()?;
        let mut datastore =
            Self::new(location.open(RetryPolicy::Brief), Root::of(location)?, clock);
        if let Some(folder) = location.local_path() {
            datastore.records = Location::folder(folder).open(RetryPolicy::Brief);
        }
        Ok(Self { connections: Connections::of(location), ..datastore })
    }

    pub fn new(store: SharedStore, root: Root, clock: SharedClock) -> Self {
        let (records, leases) = (store.clone(), LEASES);
        Self { records, store, root, leases, clock, connections: None, listed: None }
    }

    /// For a prefix that has only a lease, and keeps its keys in another folder than swamp does.
    pub fn with_leases_in(self, leases: &'static str) -> Self {
        Self { leases, ..self }
    }

    pub(crate) fn leases(&self) -> &'static str {
        self.leases
    }

    /// The same datastore, with a listing that stands in for the first of each [`Self::replica`].
    pub fn with_listing(&self, listed: Option<(Fence, Listed)>) -> Self {
        Self { listed: listed.map(Arc::new), ..self.clone() }
    }

    pub fn listing(&self) -> Option<(Fence, Listed)> {
        self.listed.as_deref().cloned()
    }

    /// The same datastore, in which reading this record sends no request.
    pub(crate) fn with_record(&self, key: &str, record: Bytes) -> Self {
        let records = store::with_fetched(self.records.clone(), [(key.into(), record)].into());
        Self { records, ..self.clone() }
    }

    /// Connects now for this many requests that will soon go out together.
    pub fn open_ahead(&self, count: usize) {
        self.connections.iter().for_each(|connections| connections.open_ahead(count));
    }

    /// The same for the files of a typical lineage.
    pub fn open_for_restore(&self) {
        self.open_ahead(FILES_AT_ONCE);
    }

    /// Its keys are relative to the datastore's prefix.
    pub fn store(&self) -> &SharedStore {
        &self.store
    }

    /// The same prefix, for records. In a folder, replica files take the database's permissions and
    /// these do not, since they hold none of its data.
    pub(crate) fn records(&self) -> &SharedStore {
        &self.records
    }

    pub fn keys(&self) -> &Keys {
        self.store.keys()
    }

    /// Whether a request costs a round trip over a network, and so is worth saving.
    pub fn is_remote(&self) -> bool {
        self.store.capabilities().remote
    }

    pub fn root(&self) -> &Root {
        &self.root
    }

    pub fn clock(&self) -> &SharedClock {
        &self.clock
    }

    /// The path follows from the fence, so that no record can point a restore elsewhere.
    pub fn replica(&self, lineage: Fence) -> Replica {
        let listed = self.listed.as_deref().filter(|(of, _)| *of == lineage);
        Replica::new(self.store.clone(), format!("{REPLICAS}{}/", lineage.padded()))
            .with_listing(listed.map(|(_, listed)| listed.clone()))
    }

    /// The highest TXID that a lineage's replica restores.
    pub async fn restorable(&self, lineage: Fence) -> Result<Option<Txid>> {
        Ok(self.ask(self.replica(lineage).list()).await?.points().last().copied())
    }

    /// Runs work of any length, but gives up on it as soon as the bucket stops answering.
    pub async fn watched<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outage = async {
            loop {
                sleep(PROBE_INTERVAL).await;
                match self.fetch(MARKER_KEY).await {
                    Err(error) if error.kind == Kind::Unavailable => return error,
                    _ => {}
                }
            }
        };
        tokio::select! {
            biased;
            result = work => result.map_err(|error| match error.code {
                Some(Code::BucketUnreachable | Code::BucketWriteRateLimited) => {
                    error.reported_as(Code::StorageUnreachable)
                }
                _ => error,
            }),
            error = outage => Err(error),
        }
    }

    /// Runs one request to the store, and reports an outage under swamp's code.
    pub(crate) async fn ask<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        request.await.map_err(|error| match error.kind {
            Kind::Unavailable => error.reported_as(Code::StorageUnreachable),
            _ => error,
        })
    }

    pub(crate) async fn fetch(&self, key: &str) -> Result<Option<Bytes>> {
        match self.ask(self.records.get(key, 0..RECORD_BYTES_MAX + 1)).await? {
            Some(bytes) if bytes.len() as u64 > RECORD_BYTES_MAX => Err(Error::of(
                Code::BucketRecordTooLarge,
                format!(
                    "{key} in {} is over the limit of {RECORD_BYTES_MAX} bytes for a record",
                    self.root
                ),
            )
            .with_hint("neither swamp nor swamp-sidecar wrote it: put the record back")),
            found => Ok(found),
        }
    }

    /// Creates a record, and tells whether the key now holds it.
    pub(crate) async fn create(&self, key: &str, record: &impl Serialize) -> Result<bool> {
        self.holds(key, record, self.put_new(key, record).await?).await
    }

    /// The first half of [`Self::create`].
    pub(crate) async fn put_new(&self, key: &str, record: &impl Serialize) -> Result<Written> {
        self.ask(self.records.put(key, encode(record), Put::CREATE)).await
    }

    /// The second half. A key that was taken may hold our own first attempt, whose reply was lost.
    pub(crate) async fn holds(
        &self,
        key: &str,
        record: &impl Serialize,
        written: Written,
    ) -> Result<bool> {
        Ok(written == Written::Stored || self.fetch(key).await? == Some(encode(record)))
    }

    /// Creates a record, unless the key already holds one.
    pub(crate) async fn ensure(&self, key: &str, record: &impl Serialize) -> Result<()> {
        self.put_new(key, record).await.map(drop)
    }

    pub(crate) async fn overwrite(&self, key: &str, record: &impl Serialize) -> Result<()> {
        self.ask(self.records.put(key, encode(record), Put::OVERWRITE)).await.map(drop)
    }

    /// With one request, which is not sent again.
    pub(crate) async fn overwrite_once(&self, key: &str, record: &impl Serialize) -> Result<()> {
        self.ask(self.records.put_once(key, encode(record), Put::OVERWRITE)).await.map(drop)
    }

    pub(crate) async fn delete(&self, keys: &[String]) -> Result<()> {
        match keys.is_empty() {
            true => Ok(()),
            false => self.ask(self.records.delete(keys)).await,
        }
    }
}
