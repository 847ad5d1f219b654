//! Many replicas under one path, as a directory of databases has, and the marker of a deleted one.
//!
//! The marker is an empty object, `deleted-TXID`, beside the levels. It names the last TXID, so
//! any later upload overrules it, even one by a program that knows nothing of markers.

use std::collections::BTreeMap;

use base::{Result, Txid};
use bytes::Bytes;
use jiff::Timestamp;
use store::{Entry, Layout, Put};

use crate::generations::Generations;
use crate::{FileId, Level, Replica, layout};

const MARKER: &str = "deleted-";

/// What a listing from above shows of one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// The first, if it has only files of Litestream 0.3.
    pub newest: Txid,
    /// Of the newest level 0 file.
    pub written: Option<Timestamp>,
    /// When its database was marked as deleted, unless it has been written since.
    pub deleted: Option<Timestamp>,
}

/// The replicas in a listing, by their paths. Those are the store's words, and may be anything.
pub fn replicas_in(entries: &[Entry]) -> BTreeMap<String, Sighting> {
    let mut found = BTreeMap::<&str, (Txid, Option<Timestamp>)>::new();
    let mut markers = BTreeMap::new();
    for Entry { key, time, .. } in entries {
        if let Some((path, id)) = split(key) {
            let (newest, written) = found.entry(path).or_insert((id.max, None));
            *newest = id.max.max(*newest);
            *written = Some(*time).filter(|_| id.level == Level::ZERO).max(*written);
        } else if let Some(path) = Generations::replica_of(key) {
            found.entry(path).or_insert((Txid::FIRST, None));
        } else if let Some((path, name)) = key.rsplit_once('/') {
            markers.extend(marked(name).map(|txid| ((path, txid), *time)));
        }
    }
    let sighting = |(path, (newest, written)): (&str, _)| {
        let deleted = markers.range((path, newest)..).next().filter(|(at, _)| at.0 == path);
        (path.to_owned(), Sighting { newest, written, deleted: deleted.map(|(_, time)| *time) })
    };
    found.into_iter().filter(|(path, _)| !is_tag_copies(path)).map(sighting).collect()
}

/// A file in the wrong layout counts too, so that restoring its replica says what is wrong.
fn split(key: &str) -> Option<(&str, FileId)> {
    let slashes = key.rmatch_indices('/').skip(1);
    slashes.zip([Layout::Flat, Layout::Nested]).find_map(|((slash, _), layout)| {
        Some((&key[..slash], layout::parse(layout, &key[slash + 1..])?))
    })
}

/// A tag's copies look like a replica of their own. Their folder is a time, a dash and a random number.
fn is_tag_copies(path: &str) -> bool {
    let folder = path.rsplit_once("/_tags/files/").and_then(|(_, folder)| folder.split_once('-'));
    let is_number = |it: &str| !it.is_empty() && it.bytes().all(|digit| digit.is_ascii_hexdigit());
    folder.is_some_and(|(time, random)| is_number(time) && is_number(random))
}

fn marked(name: &str) -> Option<Txid> {
    name.strip_prefix(MARKER)?.parse().ok()
}

/// Records that the database was deleted after `last`, the last TXID that this process knows. If
/// another writer has gone on from there, the marker says nothing.
pub async fn mark_deleted(replica: &Replica, last: Txid) -> Result<()> {
    let key = format!("{}{MARKER}{last}", replica.prefix);
    replica.store.put(&key, Bytes::new(), Put::OVERWRITE).await.map(drop)
}

/// Takes that back. With no marker it only lists.
pub async fn unmark_deleted(replica: &Replica) -> Result<()> {
    let names = replica.store.children(&replica.prefix).await?.into_iter();
    let markers = names.filter(|name| marked(name).is_some());
    match &markers.map(|name| format!("{}{name}", replica.prefix)).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        keys => replica.store.delete(keys).await,
    }
}
