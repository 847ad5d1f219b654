//! A replica whose path can be spelled in more ways than one.
//!
//! Litestream uses `path: /app` as typed, slash and all, and escapes the space in `file:///a b`. Our
//! first release tidied both, and some servers tidy keys themselves. So the replica is wherever one
//! of the spellings holds files, and a new one goes to the first spelling that the server keeps.

use std::ops::Range;
use std::sync::{Arc, Once};

use async_trait::async_trait;
use base::{Code, Error, Kind, Result};
use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use tokio::sync::OnceCell;

use crate::create_only::{CreateOnly, probe_content, probe_key};
use crate::{Backend, Chunks, Entry, Put, SharedStore, Store, Written};

/// Two listings of one place differ if a file arrives between them.
const COMPARISONS_MAX: usize = 3;

pub struct Spelling {
    /// For messages.
    pub name: String,
    pub store: SharedStore,
}

pub struct Spellings {
    /// Litestream's first.
    all: Vec<Spelling>,
    /// The first is what the user meant, and the others matter only if it is empty.
    prefers_first: bool,
    chosen: OnceCell<usize>,
    warned: Once,
}

/// What a look at every spelling found.
enum Found {
    Replica(usize),
    /// Those that the server could list.
    Nothing(Vec<usize>),
}

impl Spellings {
    pub fn join(mut all: Vec<Spelling>, prefers_first: bool) -> SharedStore {
        match all.len() {
            1 => all.remove(0).store,
            _ => {
                Arc::new(Self { all, prefers_first, chosen: OnceCell::new(), warned: Once::new() })
            }
        }
    }

    /// While there is no replica, each read looks again, and nothing is written.
    async fn for_reading(&self) -> Result<&SharedStore> {
        let index = match self.chosen.get() {
            Some(&index) => index,
            None => match self.find().await? {
                Found::Replica(index) => *self.chosen.get_or_init(async || index).await,
                Found::Nothing(usable) => usable[0],
            },
        };
        Ok(&self.all[index].store)
    }

    async fn for_writing(&self) -> Result<&SharedStore> {
        let choose = async || -> Result<usize> {
            let usable = match self.find().await? {
                Found::Replica(index) => vec![index],
                Found::Nothing(usable) => usable,
            };
            for &index in &usable[..usable.len() - 1] {
                if keeps_keys(&self.all[index].store).await? {
                    return Ok(index);
                }
            }
            Ok(usable[usable.len() - 1])
        };
        let index = *self.chosen.get_or_try_init(choose).await?;
        self.warned.call_once(|| self.warn_of(index));
        Ok(&self.all[index].store)
    }

    fn warn_of(&self, index: usize) {
        let (name, first) = (&self.all[index].name, &self.all[0].name);
        if index > 0 {
            tracing::warn!("writing to {name}; Litestream would look for this replica in {first}");
        } else if !self.capabilities().remote {
            tracing::warn!(
                "writing to {name}, as Litestream does; `path` takes a folder's name as it is"
            );
        }
    }

    async fn find(&self) -> Result<Found> {
        let listings = join_all(self.all.iter().map(|spelling| spelling.store.children(""))).await;
        let (mut holders, mut usable, mut failure) = (Vec::new(), Vec::new(), None);
        for (index, listing) in listings.into_iter().enumerate() {
            match listing {
                Ok(names) if names.iter().any(|name| is_replica_folder(name)) => {
                    holders.push(index)
                }
                Ok(_) => usable.push(index),
                Err(error) if error.kind == Kind::Unavailable => return Err(error),
                Err(_) if self.prefers_first && index > 0 => {}
                Err(error) if is_bad_name(&error) && index + 1 < self.all.len() => {}
                // Credentials may be limited to one spelling, which is fine if the replica is there.
                Err(error) => failure = Some(error),
            }
        }
        match holders[..] {
            [] if failure.is_none() && !usable.is_empty() => Ok(Found::Nothing(usable)),
            [] => Err(failure.unwrap_or_else(|| Error::failed("the store refuses this path"))),
            [first, ..] if holders.len() == 1 || self.are_one_place(&holders).await? => {
                Ok(Found::Replica(first))
            }
            [first, .., last] => {
                let [first, last] = [first, last].map(|index| &self.all[index].name);
                let message = format!(
                    "both {first} and {last} hold a replica, and this path could mean either"
                );
                Err(Error::of(Code::ReplicaPathAmbiguous, message)
                    .with_hint("move the one that you do not want to another path"))
            }
            [only] => Ok(Found::Replica(only)),
        }
    }

    /// As with a server that tidies both keys and listings, or a symlink.
    async fn are_one_place(&self, indexes: &[usize]) -> Result<bool> {
        for _ in 0..COMPARISONS_MAX {
            let listings = indexes.iter().map(|&index| self.all[index].store.list(""));
            if try_join_all(listings).await?.windows(2).all(|pair| pair[0] == pair[1]) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn current(&self) -> &SharedStore {
        &self.all[self.chosen.get().copied().unwrap_or(0)].store
    }
}

/// The objects under all the spellings. One that is refused does not matter if another has objects.
pub async fn list_each(all: &[Spelling]) -> Result<Vec<Entry>> {
    let (mut entries, mut failure) = (Vec::new(), None);
    for (index, listing) in
        join_all(all.iter().map(|it| it.store.list(""))).await.into_iter().enumerate()
    {
        match listing {
            Ok(listed) => entries.extend(listed),
            Err(error) if error.kind == Kind::Unavailable => return Err(error),
            Err(error) if is_bad_name(&error) && index + 1 < all.len() => {}
            Err(error) => failure = Some(error),
        }
    }
    failure.filter(|_| entries.is_empty()).map_or(Ok(entries), Err)
}

/// The top folders of a replica, in either [`Layout`](crate::Layout) or in Litestream 0.3's.
fn is_replica_folder(name: &str) -> bool {
    matches!(name.as_bytes(), b"ltx/" | b"generations/" | [b'0', b'0', b'0', b'0'..=b'9', b'/'])
}

/// A refusal that is neither an outage nor about credentials, rights or the bucket.
fn is_bad_name(error: &Error) -> bool {
    error.kind == Kind::Failed && error.code.is_none()
}

/// Whether an object can be listed under the key that it was written with.
async fn keeps_keys(store: &SharedStore) -> Result<bool> {
    if !store.capabilities().remote {
        return Ok(true);
    }
    let key = probe_key("");
    match store.put(&key, probe_content(), Put::OVERWRITE).await {
        Err(error) if is_bad_name(&error) => return Ok(false),
        written => drop(written?),
    }
    let listed = store.children("").await.map(|names| names.contains(&key));
    store.delete(&[key]).await.ok();
    listed
}

#[async_trait]
impl Store for Spellings {
    fn backend(&self) -> Backend {
        self.current().backend()
    }

    fn has_create_only(&self) -> bool {
        self.current().has_create_only()
    }

    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        self.current().create_only().await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        if self.prefers_first && !self.chosen.initialized() {
            let entries = self.all[0].store.list(prefix).await?;
            if !entries.is_empty() {
                self.chosen.set(0).ok();
            }
            self.for_reading().await?;
            if self.chosen.get().is_none_or(|&index| index == 0) {
                return Ok(entries);
            }
        }
        self.for_reading().await?.list(prefix).await
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        self.for_reading().await?.children(prefix).await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.for_reading().await?.get(key, range).await
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        self.for_reading().await?.stamp(key).await
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.for_writing().await?.put(key, content, how).await
    }

    async fn put_once(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.for_writing().await?.put_once(key, content, how).await
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        self.for_writing().await?.put_chunks(key, content, how).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        self.for_writing().await?.copy(from, to).await
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        self.for_reading().await?.delete(keys).await
    }
}
