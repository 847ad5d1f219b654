//! Behaviour around every operation of a store, written once for all of them.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use base::Result;
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use jiff::Timestamp;

use crate::create_only::CreateOnly;
use crate::{Backend, Chunks, Entry, Keys, Put, SharedStore, Store, Written, clip};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    List,
    Get,
    Stamp,
    Put,
    /// Its content is a stream, so it can be attempted only once.
    PutChunks,
    Copy,
    Delete,
}

impl Operation {
    pub fn writes(self) -> bool {
        !matches!(self, Self::List | Self::Get | Self::Stamp)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub operation: Operation,
    /// The prefix of a listing, the target of a copy, the first key of a deletion.
    pub key: &'a str,
}

/// Starts one attempt at an operation on the inner store.
pub(super) type Attempt<'a, T> = &'a (dyn Fn() -> BoxFuture<'static, Result<T>> + Sync);

pub(super) trait Layer: Send + Sync + 'static {
    fn around<T: Send + 'static>(
        &self,
        call: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> impl Future<Output = Result<T>> + Send;

    /// The same for an operation that its caller does not want repeated.
    fn around_once<T: Send + 'static>(
        &self,
        call: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> impl Future<Output = Result<T>> + Send {
        self.around(call, attempt)
    }

    /// An object that the layer has itself, so that no operation is needed to read it.
    fn object(&self, _key: &str) -> Option<&Bytes> {
        None
    }

    /// Sees each listing of the `inner` store, and may fail it.
    fn listed(
        &self,
        _inner: &SharedStore,
        _prefix: &str,
        _entries: &[Entry],
    ) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Keys in place of the inner store's.
    fn keys(&self) -> Option<&Keys> {
        None
    }

    /// Called with the size of content that was read or written.
    fn transferred(&self, _operation: Operation, _bytes: usize) {}
}

pub(super) fn wrap(inner: SharedStore, layer: impl Layer) -> SharedStore {
    Arc::new(Layered { inner, layer: Arc::new(layer) })
}

struct Layered<L> {
    inner: SharedStore,
    layer: Arc<L>,
}

impl<L: Layer> Layered<L> {
    /// Each attempt owns its arguments, so that a layer can run it on a task of its own.
    async fn run<T, F>(
        &self,
        operation: Operation,
        key: &str,
        attempt: impl Fn(SharedStore, String) -> F + Sync + Send,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let attempt = || attempt(self.inner.clone(), key.to_owned()).boxed();
        self.layer.around(Call { operation, key }, &attempt).await
    }
}

#[async_trait]
impl<L: Layer> Store for Layered<L> {
    fn backend(&self) -> Backend {
        self.inner.backend()
    }

    fn keys(&self) -> &Keys {
        self.layer.keys().unwrap_or_else(|| self.inner.keys())
    }

    fn has_create_only(&self) -> bool {
        self.inner.has_create_only()
    }

    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        self.inner.create_only().await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let list = |store: SharedStore, key: String| async move { store.list(&key).await };
        let entries = self.run(Operation::List, prefix, list).await?;
        self.layer.listed(&self.inner, prefix, &entries).await.map(|()| entries)
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        self.run(Operation::List, prefix, |store, key| async move { store.children(&key).await })
            .await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        if let Some(object) = self.layer.object(key) {
            return Ok(Some(clip(object, &range)));
        }
        let Range { start, end } = range;
        let get =
            |store: SharedStore, key: String| async move { store.get(&key, start..end).await };
        let content = self.run(Operation::Get, key, get).await?;
        self.layer.transferred(Operation::Get, content.as_ref().map_or(0, Bytes::len));
        Ok(content)
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        self.run(Operation::Stamp, key, |store, key| async move { store.stamp(&key).await }).await
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        let put = |store: SharedStore, key: String| {
            let content = content.clone();
            async move { store.put(&key, content, how).await }
        };
        let written = self.run(Operation::Put, key, put).await?;
        self.layer.transferred(Operation::Put, content.len());
        Ok(written)
    }

    async fn put_once(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        let put = || {
            let (store, key, content) = (self.inner.clone(), key.to_owned(), content.clone());
            async move { store.put_once(&key, content, how).await }.boxed()
        };
        let written = self.layer.around_once(Call { operation: Operation::Put, key }, &put).await?;
        self.layer.transferred(Operation::Put, content.len());
        Ok(written)
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let layer = self.layer.clone();
        let content =
            content.inspect_ok(move |chunk| layer.transferred(Operation::Put, chunk.len()));
        let content = Mutex::new(Some(content.boxed()));
        let put = |store: SharedStore, key: String| {
            let content = content.lock().unwrap().take().expect("no layer repeats a stream");
            async move { store.put_chunks(&key, content, how).await }
        };
        self.run(Operation::PutChunks, key, put).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        let copy = |store: SharedStore, to: String| {
            let from = from.clone();
            async move { store.copy(&from, &to).await }
        };
        self.run(Operation::Copy, to, copy).await
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        let Some(first) = keys.first() else { return Ok(()) };
        let delete = |store: SharedStore, _| {
            let keys = keys.to_vec();
            async move { store.delete(&keys).await }
        };
        self.run(Operation::Delete, first, delete).await
    }
}
