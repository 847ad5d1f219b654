//! A store in a bucket of NATS JetStream's object store.
//!
//! An object is a run of chunks in a stream, and one message that describes it. The library's object
//! store reads only from the start, waits for each chunk in turn and cannot write on a condition, so
//! these messages are read and written here, over its connection.

mod bucket;
mod jetstream;
mod settings;
mod upload;

use std::ffi::OsString;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use base::{Result, printable};
use bytes::Bytes;
use futures::TryStreamExt;
use jiff::Timestamp;

use self::bucket::Bucket;
use self::jetstream::JetStream;
pub use self::settings::Settings;
use self::upload::Upload;
use crate::backend::{Capabilities, Description, Driver, Naming, Place, Variables};
use crate::cache::WeakCache;
use crate::link::Link;
use crate::names::{check_bucket, split_host, tidy_spelling};
use crate::objects::{self, Listing};
use crate::retry::{Retry, RetryPolicy};
use crate::setting::Setting;
use crate::{Backend, Chunks, Entry, Put, SharedStore, Store, Written, copy};

pub const DESCRIPTION: Description = Description {
    name: "nats",
    swamp_name: "nats",
    // A server answers before it syncs, and in a cluster a listing may come from one that lags.
    capabilities: Capabilities {
        naming: Naming::Bucket,
        lists_atomically: false,
        may_hold_leases: false,
        ..Capabilities::BUCKET
    },
    variables: Variables { read: &[], routing: &[], paths: &[] },
};

/// How much of a stream is sent before the server's answers are awaited.
const PIECE_BYTES: usize = 2 << 20;

impl Driver for Settings {
    fn settings(&mut self) -> Vec<Setting<'_>> {
        self.all()
    }

    fn login_keys(&self) -> &'static [&'static str] {
        &["username", "password"]
    }

    fn split_url<'a>(&mut self, _: &str, text: &'a str) -> Result<(String, &'a str)> {
        let (host, rest) = split_host(text);
        let (bucket, path) = split_host(rest.trim_start_matches('/'));
        self.host = (!host.is_empty()).then(|| host.into());
        Ok((bucket.into(), path))
    }

    fn origin(&self, bucket: &str) -> Option<String> {
        Some(format!("nats://{}/{bucket}", printable(self.host())))
    }

    fn configured_path(&self, _: &str) -> String {
        String::new()
    }

    fn spellings(&self, typed: Option<&str>, below: &str) -> Vec<OsString> {
        tidy_spelling(typed, below)
    }

    fn validate(&self, bucket: &str) -> Result<()> {
        check_bucket(bucket, "-_").and(self.check())
    }

    fn open(&self, Place { bucket, root, .. }: Place, policy: RetryPolicy) -> SharedStore {
        static LINKS: WeakCache<Settings, Link<JetStream>> = WeakCache::new();
        Arc::new(Nats {
            link: LINKS.get(self.clone(), |settings| Link::new(settings.clone())),
            bucket: bucket.into(),
            root: root.to_string_lossy().into(),
            retry: Retry::new(policy),
        })
    }
}

#[derive(Clone)]
struct Nats {
    link: Arc<Link<JetStream>>,
    bucket: String,
    /// What goes before every key.
    root: String,
    retry: Retry,
}

impl Nats {
    fn name(&self, key: &str) -> String {
        format!("{}{key}", self.root)
    }

    /// Runs `work` on the bucket, and the name of `key` in it.
    async fn at<T, F>(&self, key: &str, work: impl FnOnce(Bucket, String) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.link.run(|server| work(Bucket::new(server, &self.bucket), self.name(key))).await
    }

    async fn delete_one(&self, key: &str) -> Result<()> {
        self.at(key, |bucket, name| async move { bucket.delete(&name).await }).await
    }
}

#[async_trait]
impl Store for Nats {
    fn backend(&self) -> Backend {
        Backend::Nats
    }

    /// Names are encoded in their subjects, so the server cannot pick those with a prefix.
    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        let mut entries = self.at("", |bucket, _| async move { bucket.objects().await }).await?;
        let prefix = self.name(prefix);
        entries.retain(|entry| entry.key.starts_with(&prefix));
        Ok(Listing { entries, ..Listing::default() }.objects(&self.root))
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        let top = |entry: Entry| entry.key[prefix.len()..].split_inclusive('/').take(1).collect();
        let folders = self.list(prefix).await?.into_iter().map(top).collect();
        Ok(Listing { folders, ..Listing::default() }.names(""))
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.at(key, |bucket, name| async move { bucket.read(&name, range).await }).await
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        let object = self.at(key, |bucket, name| async move { bucket.object(&name).await }).await?;
        Ok(object.map(|object| object.stamp()))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.at(key, |bucket, name| Upload::new(bucket, name, how).finish(content)).await
    }

    /// It fails with its connection: a server that restarted may have lost what it had been sent.
    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let mut pieces = objects::parts(content, PIECE_BYTES);
        let mut piece = pieces.try_next().await?.unwrap_or_default();
        if piece.len() < PIECE_BYTES {
            return self.retry.run(|| self.put(key, piece.clone(), how)).await;
        }
        let connection = self.retry.run(|| self.link.connection()).await?;
        let bucket = Bucket::new(connection.session.clone(), &self.bucket);
        let mut upload = Upload::new(bucket, self.name(key), how);
        while piece.len() == PIECE_BYTES {
            let write = self.retry.once(connection.watch(upload.append(piece)));
            piece = futures::try_join!(write, pieces.try_next())?.1.unwrap_or_default();
        }
        self.retry.once(connection.watch(upload.finish(piece))).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        copy::through_us(self.clone(), &self.retry, from, to).await
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        objects::delete_each(keys, |key| self.delete_one(key)).await
    }
}
