//! A store in memory, for tests and the simulation.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use base::Result;
use base::clock::SharedClock;
use bytes::Bytes;
use futures::TryStreamExt;
use jiff::Timestamp;

use crate::{Backend, Chunks, Entry, Put, Store, Written, clip, failure};

pub struct Memory {
    clock: SharedClock,
    backend: Backend,
    objects: Mutex<BTreeMap<String, Object>>,
}

#[derive(Clone)]
struct Object {
    content: Bytes,
    stamp: Option<Timestamp>,
    uploaded: Timestamp,
}

impl Memory {
    /// An empty store with the name and the capabilities of `backend`.
    pub fn new(clock: SharedClock, backend: Backend) -> Arc<Self> {
        Arc::new(Self { clock, backend, objects: Mutex::default() })
    }

    fn objects(&self) -> MutexGuard<'_, BTreeMap<String, Object>> {
        self.objects.lock().unwrap()
    }
}

#[async_trait]
impl Store for Memory {
    fn backend(&self) -> Backend {
        self.backend
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let lists_stamps = self.capabilities().lists_stamps;
        let objects = self.objects();
        let under =
            objects.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        Ok(under
            .map(|(key, object)| Entry {
                key: key.clone(),
                size: object.content.len() as u64,
                time: object.stamp.filter(|_| lists_stamps).unwrap_or(object.uploaded),
            })
            .collect())
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        let entries = self.list(prefix).await?;
        let mut names: Vec<String> = entries
            .iter()
            .filter_map(|entry| entry.key[prefix.len()..].split_inclusive('/').next())
            .map(String::from)
            .collect();
        names.dedup();
        Ok(names)
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        Ok(self.objects().get(key).map(|object| clip(&object.content, &range)))
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        Ok(self.objects().get(key).map(|object| object.stamp.unwrap_or(object.uploaded)))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        let mut objects = self.objects();
        if how.create_only && objects.contains_key(key) {
            return Ok(Written::Exists);
        }
        objects
            .insert(key.into(), Object { content, stamp: how.stamp, uploaded: self.clock.now() });
        Ok(Written::Stored)
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let chunks: Vec<Bytes> = content.try_collect().await?;
        self.put(key, chunks.concat().into(), how).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        let mut objects = self.objects();
        let source = objects.get(&from.key).ok_or_else(|| failure::no_source(&from.key))?.clone();
        objects.insert(to.into(), Object { uploaded: self.clock.now(), ..source });
        Ok(())
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        let mut objects = self.objects();
        for key in keys {
            objects.remove(key);
        }
        Ok(())
    }
}
