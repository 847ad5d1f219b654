//! The files of one point, shown as a replica, so that whatever reads a replica reads a point.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use base::{Error, Result};
use bytes::Bytes;
use jiff::Timestamp;
use replica::timeline::State;
use replica::{FileId, FileInfo, Level, Replica};
use store::{Backend, Chunks, Entry, Keys, Put, SharedStore, Store, Written};

use super::record::File;
use crate::Datastore;

/// Nothing is stored there.
const PREFIX: &str = "_history/view/";
const INCREMENTS: Level = Level::new(1).unwrap();

/// `files` is not empty.
pub fn state(datastore: &Datastore, files: &[File]) -> State {
    let info = |file: &File| {
        let id = FileId { level: INCREMENTS, min: file.min, max: file.max };
        let level = if id.is_image() { Level::SNAPSHOT } else { id.level };
        FileInfo { id: FileId { level, ..id }, size: file.size, time: file.time }
    };
    let plan: Vec<_> = files.iter().map(info).collect();
    let names = Replica::new(datastore.store().clone(), PREFIX);
    let stored = |file: &File| Entry { key: file.key(), size: file.size, time: file.time };
    let files = plan.iter().map(|file| names.key(file.id)).zip(files.iter().map(stored)).collect();
    let replica = Replica::new(store(datastore, files), PREFIX);
    State { replica, txid: plan[plan.len() - 1].id.max, plan, before: None }
}

/// The datastore's prefix, with each of `files` under another key.
pub fn store(datastore: &Datastore, files: BTreeMap<String, Entry>) -> SharedStore {
    Arc::new(View { inner: datastore.store().clone(), files })
}

/// It can be read, and copied from to any key of the store beneath.
struct View {
    inner: SharedStore,
    files: BTreeMap<String, Entry>,
}

impl View {
    fn stored<'a>(&'a self, key: &'a str) -> &'a str {
        self.files.get(key).map_or(key, |file| &file.key)
    }
}

fn read_only<T>() -> Result<T> {
    Err(Error::failed("a point of the history can only be read"))
}

#[async_trait]
impl Store for View {
    fn backend(&self) -> Backend {
        self.inner.backend()
    }

    fn keys(&self) -> &Keys {
        self.inner.keys()
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let listed = self.files.iter().filter(|(key, _)| key.starts_with(prefix));
        Ok(listed.map(|(key, file)| Entry { key: key.clone(), ..*file }).collect())
    }

    async fn children(&self, _: &str) -> Result<Vec<String>> {
        read_only()
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.inner.get(self.stored(key), range).await
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        self.inner.stamp(self.stored(key)).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        self.inner.copy(&Entry { key: self.stored(&from.key).into(), ..*from }, to).await
    }

    async fn put(&self, _: &str, _: Bytes, _: Put) -> Result<Written> {
        read_only()
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        self.inner.put_chunks(key, content, how).await
    }

    async fn delete(&self, _: &[String]) -> Result<()> {
        read_only()
    }
}
