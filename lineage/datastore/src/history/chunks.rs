//! The large content of a commit log's old states.
//!
//! swamp deletes a chunk a day after the current log has stopped naming it, and none of our
//! processes may be running then. So each chunk is copied as soon as a point could name it. The copy
//! of `_blobs/KEY` is `_history/chunks/KEY_FIRST`, where no point before `FIRST` needs it. Once the
//! original is gone, an empty `KEY_FIRST_LAST` says that no point after `LAST` does.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use base::{Code, Error, Kind, Result, printable};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use replica::duplicate;
use store::{Entry, Put, SharedStore};

use super::names::{CHUNKS, PointId};
use super::view;
use crate::{Datastore, Fence, kept};

const ORIGINALS: &str = "_blobs/";
const REQUESTS_MAX: usize = 16;

/// By the original's key, and the first point that may need the copy.
pub type Saved = BTreeMap<(String, PointId), Copy>;

#[derive(Default)]
pub struct Copy {
    object: Option<Entry>,
    /// Each key that says where the need for it ends.
    ends: BTreeMap<PointId, String>,
}

pub async fn list(datastore: &Datastore) -> Result<Saved> {
    let mut saved = Saved::new();
    for entry in datastore.ask(datastore.store().list(CHUNKS)).await? {
        let Some((folder, name)) = entry.key[CHUNKS.len()..].rsplit_once('/') else { continue };
        let mut parts = name.split('_');
        let original = format!("{ORIGINALS}{folder}/{}", parts.next().unwrap_or_default());
        let Some(first) = parts.next().and_then(PointId::parse) else { continue };
        let copy = saved.entry((original, first)).or_default();
        match parts.next().map(PointId::parse) {
            None => copy.object = Some(entry),
            Some(last) => copy.ends.extend(last.map(|last| (last, entry.key))),
        }
    }
    Ok(saved)
}

async fn originals(datastore: &Datastore) -> Result<BTreeMap<String, Entry>> {
    let entries = datastore.ask(datastore.store().list(ORIGINALS)).await?.into_iter();
    let is_chunk = |entry: &Entry| entry.key.rsplit('/').next().is_some_and(|it| !it.contains('_'));
    Ok(entries.filter(is_chunk).map(|entry| (entry.key.clone(), entry)).collect())
}

/// Copies the chunks that have no copy yet, for these points and all later ones.
pub async fn save(datastore: &Datastore, points: RangeInclusive<PointId>) -> Result<()> {
    let (mut unsaved, saved) = tokio::try_join!(biased; originals(datastore), list(datastore))?;
    let open = saved.iter().filter(|(_, copy)| copy.ends.is_empty());
    let open: Vec<_> =
        open.filter_map(|(name, copy)| Some((name, copy.object.as_ref()?))).collect();
    let gone = open.iter().filter(|((key, _), _)| !unsaved.contains_key(key));
    let ends: Vec<_> = gone.map(|(_, copy)| format!("{}_{}", copy.key, points.end())).collect();
    for ((key, _), _) in open.iter().filter(|((_, first), _)| first <= points.start()) {
        unsaved.remove(key);
    }

    let (store, first) = (datastore.store(), points.start());
    let copy = |from: Entry| async move {
        let to = format!("{CHUNKS}{}_{first}", &from.key[ORIGINALS.len()..]);
        match duplicate(store, &from, &to).await {
            Err(swept) if swept.kind == Kind::NotFound => Ok(()),
            outcome => outcome,
        }
    };
    all(unsaved.into_values().map(copy).collect()).await?;
    let end =
        |key: String| async move { store.put(&key, Bytes::new(), Put::CREATE).await.map(drop) };
    all(ends.into_iter().map(end).collect()).await
}

/// Deletes the copies that neither `points` nor a kept lineage can need. Those after `newest` may be
/// for a point that is being made.
pub async fn sweep(
    datastore: &Datastore,
    saved: Saved,
    points: &BTreeSet<PointId>,
    newest: Option<PointId>,
) -> Result<()> {
    let (mut objects, mut ends) = (Vec::new(), Vec::new());
    let kept = if saved.is_empty() { Vec::new() } else { kept::spans(datastore).await? };
    for ((_, first), copy) in saved {
        let last = copy.ends.keys().next_back();
        let is_within = |point: &PointId| last.is_none_or(|last| point <= last);
        let overlaps = |&(start, end): &(Fence, Option<Fence>)| {
            end.is_none_or(|end| first.writer <= end) && last.is_none_or(|it| it.writer >= start)
        };
        let is_needed = kept.iter().any(overlaps)
            || points.range(first..).next().is_some_and(is_within)
            || newest.is_some_and(|newest| first > newest);
        if !is_needed {
            objects.extend(copy.object.map(|entry| entry.key));
            ends.extend(copy.ends.into_values());
        }
    }
    datastore.delete(&objects).await?;
    datastore.delete(&ends).await
}

/// Each chunk that the datastore has, by its key in `_blobs/`: the original, or else a copy.
async fn sources(datastore: &Datastore) -> Result<BTreeMap<String, Entry>> {
    let (present, saved) = tokio::try_join!(biased; originals(datastore), list(datastore))?;
    let saved = saved.into_iter().filter_map(|((key, _), copy)| Some((key, copy.object?)));
    Ok(saved.chain(present).collect())
}

/// The datastore's prefix for reading an old point, in which the chunks that swamp has swept are back.
pub async fn store_with_old_chunks(datastore: &Datastore) -> Result<SharedStore> {
    Ok(view::store(datastore, sources(datastore).await?))
}

/// Makes sure that `_blobs/` has the chunks that the log has `named`, and `new` ones, the latter with
/// a time so recent that swamp leaves them alone until a commit names them. If one is nowhere, it
/// fails before it writes anything.
pub async fn put_back(
    datastore: &Datastore,
    named: &BTreeSet<String>,
    new: &BTreeSet<String>,
) -> Result<()> {
    if named.is_empty() && new.is_empty() {
        return Ok(());
    }
    let sources = sources(datastore).await?;
    let is_there = |key: &String| sources.get(key).is_some_and(|source| source.key == *key);
    let keys: BTreeSet<_> = named.iter().filter(|key| !is_there(key)).chain(new).cloned().collect();
    let lost: Vec<_> = keys.iter().filter(|key| !sources.contains_key(*key)).collect();
    if let Some(first) = lost.first() {
        let (count, first) = (lost.len(), printable(first));
        let message = format!("{count} chunks are missing, the first being {first}");
        return Err(Error::of(Code::DataBlobDamaged, message)
            .with_hint("a `data put` of the same content stores a chunk again"));
    }
    let (store, sources) = (datastore.store(), &sources);
    let put_back = |key: String| async move {
        let source = &sources[&key];
        if source.key != key {
            duplicate(store, source, &key).await?;
        }
        // In a folder, a copy keeps the time of its source.
        duplicate(store, &Entry { key: key.clone(), ..*source }, &key).await
    };
    all(keys.iter().cloned().map(put_back).collect()).await
}

async fn all(requests: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(requests).buffered(REQUESTS_MAX).try_collect().await
}
