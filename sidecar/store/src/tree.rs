//! What servers of files have in common: folders that are listed one by one, and temporary names.

use std::collections::BTreeSet;

use async_trait::async_trait;
use base::clock::{Clock, SystemClock};
use base::{Code, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};

use crate::Entry;
use crate::objects::{self, Listing};

const FOLDERS_AT_ONCE: usize = 16;
const TEMP_PREFIX: &str = ".swamp-sidecar-";
const TEMP_SUFFIX: &str = ".part";
/// No lock shows whether the writer of a temporary file is alive, so its age decides.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_hours(1);

#[async_trait]
pub trait Tree: Sync {
    /// The files and folders directly under `prefix`, by their keys. A missing folder is empty.
    async fn read_folder(&self, prefix: &str) -> Result<Listing>;

    /// A missing file is no error.
    async fn remove(&self, key: &str) -> Result<()>;
}

/// Up to the last slash, and with it.
pub fn folder_of(path: &str) -> &str {
    &path[..path.rfind('/').map_or(0, |slash| slash + 1)]
}

/// `folder` and those above it, from the top down, each with its slash.
pub fn folders_down_to(folder: &str) -> Vec<&str> {
    folder.match_indices('/').map(|(slash, _)| &folder[..=slash]).collect()
}

/// A new name in the same folder. It has the time, since the file's own may be set to its stamp.
pub fn temp_beside(path: &str) -> String {
    let (now, id) = (SystemClock.now().as_second(), SystemClock.uuid());
    format!("{}{TEMP_PREFIX}{now}-{id}{TEMP_SUFFIX}", folder_of(path))
}

/// When a temporary file was last known to be in use. `None` for any other file.
fn temp_time(file: &Entry) -> Option<Timestamp> {
    let name = &file.key[folder_of(&file.key).len()..];
    let (began, _) = name.strip_prefix(TEMP_PREFIX)?.strip_suffix(TEMP_SUFFIX)?.split_once('-')?;
    Some(Timestamp::from_second(began.parse().ok()?).ok()?.max(file.time))
}

async fn read_visible(tree: &dyn Tree, prefix: String) -> Result<Listing> {
    let mut listing = tree.read_folder(&prefix).await?;
    listing.entries.retain(|file| temp_time(file).is_none());
    Ok(listing)
}

/// One round of requests for each depth.
pub async fn list(tree: &dyn Tree, prefix: &str) -> Result<Vec<Entry>> {
    let mut all = Listing { folders: vec![prefix.into()], ..Listing::default() };
    while !all.folders.is_empty() {
        let folders = stream::iter(std::mem::take(&mut all.folders));
        let mut found = folders.map(|it| read_visible(tree, it)).buffer_unordered(FOLDERS_AT_ONCE);
        while let Some(listing) = found.try_next().await? {
            all.entries.extend(listing.entries);
            all.folders.extend(listing.folders);
        }
    }
    Ok(all.objects(""))
}

pub async fn children(tree: &dyn Tree, prefix: &str) -> Result<Vec<String>> {
    let mut listing = read_visible(tree, prefix.into()).await?;
    let folders = stream::iter(listing.folders.clone());
    let looks = folders.map(|folder| has_files(tree, folder)).buffered(FOLDERS_AT_ONCE);
    let mut verdicts = looks.try_collect::<Vec<bool>>().await?.into_iter();
    listing.folders.retain(|_| verdicts.next() == Some(true));
    Ok(listing.names(prefix))
}

fn has_files(tree: &dyn Tree, prefix: String) -> BoxFuture<'_, Result<bool>> {
    async move {
        let listing = match read_visible(tree, prefix).await {
            // One that cannot be read, such as lost+found, may well hold something.
            Err(error) if error.has_code(Code::BucketAccessDenied) => return Ok(true),
            listing => listing?,
        };
        if !listing.entries.is_empty() {
            return Ok(true);
        }
        let looks = stream::iter(listing.folders).map(|folder| has_files(tree, folder));
        looks.buffer_unordered(FOLDERS_AT_ONCE).try_any(std::future::ready).await
    }
    .boxed()
}

/// Also removes the abandoned temporary files beside the keys. Returns the folders that it empties.
pub async fn delete(tree: &dyn Tree, keys: &[String]) -> Result<Vec<String>> {
    let removals = objects::delete_each(keys, |key| tree.remove(key));
    let doomed: BTreeSet<&str> = keys.iter().map(String::as_str).collect();
    let folders: BTreeSet<String> = keys.iter().map(|key| folder_of(key).into()).collect();
    let sweeps = stream::iter(folders).map(|folder| sweep(tree, folder, &doomed));
    let (removed, emptied) =
        tokio::join!(removals, sweeps.buffer_unordered(FOLDERS_AT_ONCE).collect::<Vec<_>>());
    removed.map(|()| emptied.into_iter().flatten().collect())
}

/// The folder, if nothing but `doomed` is left in it. A file that cannot be removed harms nothing.
async fn sweep(tree: &dyn Tree, folder: String, doomed: &BTreeSet<&str>) -> Option<String> {
    let listing = tree.read_folder(&folder).await.ok()?;
    let mut is_empty = listing.folders.is_empty();
    for file in &listing.entries {
        let age = temp_time(file).map(|time| SystemClock.now().duration_since(time));
        is_empty &= doomed.contains(&*file.key)
            || (age > Some(ABANDONED_AFTER) && tree.remove(&file.key).await.is_ok());
    }
    is_empty.then_some(folder)
}
