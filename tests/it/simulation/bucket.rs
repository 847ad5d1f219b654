//! The store, with a judge who looks at it after every single change.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use base::Result;
use bytes::Bytes;
use futures::TryStreamExt;
use jiff::Timestamp;
use store::{Backend, Chunks, Entry, Memory, Put, SharedStore, Store, Written};

use super::litestream::{File, Files, Name};
use super::process::Process;
use super::world::{Promise, World, lock};

pub trait Judge: Send + Sync {
    /// `key` has just been written or deleted, by a process or by an accident.
    fn changed(&self, objects: &Objects, key: &str, by: Option<&Process>);

    /// A create was refused, and the file that has the name holds the very same pages.
    fn sent_again(&self, _name: Name, _by: &Process) {}

    /// An upload has met a fault, so its sender may never learn what became of it.
    fn sent_in_vain(&self, _name: Name, _by: &Process) {}
}

#[derive(Default)]
pub struct Objects {
    pub records: BTreeMap<String, Bytes>,
    /// By prefix. None is empty.
    pub replicas: BTreeMap<String, Files>,
}

pub struct Bucket {
    world: Arc<World>,
    memory: Arc<Memory>,
    objects: Mutex<Objects>,
    judge: Arc<dyn Judge>,
}

impl Bucket {
    pub fn new(world: &Arc<World>, backend: Backend, judge: Arc<dyn Judge>) -> Arc<Self> {
        let memory = Memory::new(world.clone(), backend);
        Arc::new(Self { world: world.clone(), memory, objects: Mutex::default(), judge })
    }

    pub fn door(self: &Arc<Self>, process: &Arc<Process>) -> SharedStore {
        Arc::new(Door { bucket: self.clone(), process: process.clone() })
    }

    pub fn objects(&self) -> MutexGuard<'_, Objects> {
        lock(&self.objects)
    }

    pub async fn remove(&self, key: &str, by: Option<&Process>) {
        self.memory.delete(&[key.to_owned()]).await.expect("memory does not fail");
        let objects = &mut *self.objects();
        let existed = match Name::of_key(key) {
            Some((prefix, name)) => {
                let removed = objects.replicas.get_mut(prefix).and_then(|it| it.0.remove(&name));
                objects.replicas.retain(|_, files| !files.0.is_empty());
                removed.is_some()
            }
            None => objects.records.remove(key).is_some(),
        };
        if existed {
            self.world.note(format_args!("  - {key}"));
            self.judge.changed(objects, key, by);
        }
    }

    pub fn missed(&self, key: &str, by: &Process) {
        Name::of_key(key).inspect(|&(_, name)| self.judge.sent_in_vain(name, by));
    }

    fn refused(&self, key: &str, content: Bytes, by: &Process) {
        let Some((prefix, name)) = Name::of_key(key) else { return };
        let objects = self.objects();
        let stored = objects.replicas.get(prefix).and_then(|files| files.0.get(&name));
        if stored.zip(File::read(name, key, content).ok()).is_some_and(|(a, b)| a.has_pages_of(&b))
        {
            self.judge.sent_again(name, by);
        }
    }

    fn stored(&self, key: &str, content: Bytes, by: &Process) {
        let (world, objects) = (&self.world, &mut *self.objects());
        world.note(format_args!("  + {key}, {} bytes from {by}", content.len()));
        if let Some((prefix, name)) = Name::of_key(key) {
            let file = match File::read(name, key, content) {
                Ok(file) => file,
                Err(flaw) => return world.fail(Promise::GoBack, format!("{key}: {flaw}")),
            };
            let files = objects.replicas.entry(prefix.to_owned()).or_default();
            if files.0.get(&name).is_some_and(|earlier| earlier.bytes != file.bytes) {
                world.fail(Promise::OneHistory, format!("{key} is overwritten by {by}"));
            }
            files.0.insert(name, file);
        } else {
            objects.records.insert(key.to_owned(), content);
        }
        self.judge.changed(objects, key, Some(by));
    }
}

/// The bucket as one process reaches it.
struct Door {
    bucket: Arc<Bucket>,
    process: Arc<Process>,
}

#[async_trait]
impl Store for Door {
    fn backend(&self) -> Backend {
        self.bucket.memory.backend()
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.bucket.memory.list(prefix).await
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        self.bucket.memory.children(prefix).await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let found = self.bucket.memory.get(key, range.clone()).await?;
        if found.is_none() && key.ends_with(".ltx") && range.end > 100 {
            self.bucket.world.count("a file goes between its listing and its download");
        }
        Ok(found)
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        self.bucket.memory.stamp(key).await
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        let written = self.bucket.memory.put(key, content.clone(), how).await?;
        if written == Written::Stored {
            self.bucket.stored(key, content, &self.process);
            if let Some((_, Name { level: level @ 1.., .. })) = Name::of_key(key) {
                self.bucket.world.count(format!("a file is written to level {level}"));
            }
        } else {
            self.bucket.refused(key, content, &self.process);
        }
        Ok(written)
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let chunks: Vec<Bytes> = content.try_collect().await?;
        self.put(key, chunks.concat().into(), how).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        let Bucket { world, memory, .. } = &*self.bucket;
        memory
            .copy(from, to)
            .await
            .inspect_err(|_| world.count("a seeding copy loses its parent"))?;
        let content = memory.get(to, 0..u64::MAX).await?.expect("it has just been copied");
        self.bucket.stored(to, content, &self.process);
        Ok(())
    }

    /// A deletion of many keys is no single step, and can be cut short after any of them.
    async fn delete(&self, keys: &[String]) -> Result<()> {
        let mut keys = keys.to_vec();
        self.bucket.world.shuffle(&mut keys);
        for key in keys {
            self.bucket.remove(&key, Some(&self.process)).await;
        }
        Ok(())
    }
}
