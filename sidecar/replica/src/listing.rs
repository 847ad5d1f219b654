//! Reading a listing of a store as a catalog.

use std::time::Duration;

use base::{Code, Error, Result};
use bytes::Bytes;
use jiff::Timestamp;
use store::{Entry, Layout};
use tokio::time::Instant;

use crate::catalog::Catalog;
use crate::layout::{FileInfo, parse};

/// A listing that was made beside other requests, before it was needed.
#[derive(Clone, Debug)]
pub struct Listed {
    pub catalog: Catalog,
    /// The content of some of its files.
    pub(super) files: Vec<(FileInfo, Bytes)>,
    at: Instant,
}

impl Listed {
    pub fn now(catalog: Catalog) -> Self {
        Self { catalog, files: Vec::new(), at: Instant::now() }
    }

    /// Adds what [`Replica::fetch_ahead`](crate::Replica::fetch_ahead) got, if those files are still there.
    pub fn add_files(&mut self, files: Vec<(FileInfo, Bytes)>) {
        let is_listed = |(file, _): &(FileInfo, Bytes)| self.catalog.get(file.id) == Some(file);
        self.files = files.into_iter().filter(is_listed).collect();
    }

    /// Compaction deletes files, so an older one would cost more than it saves.
    pub(super) fn is_recent(&self) -> bool {
        self.at.elapsed() < Duration::from_secs(5)
    }
}

pub(super) fn catalog(layout: Layout, prefix: &str, entries: &[Entry]) -> Result<Catalog> {
    let keys = || entries.iter().filter_map(|entry| Some((entry.key.strip_prefix(prefix)?, entry)));
    let catalog: Catalog = keys()
        .filter_map(|(key, entry)| {
            Some(FileInfo { id: parse(layout, key)?, size: entry.size, time: entry.time })
        })
        .collect();
    if !catalog.is_empty() {
        return Ok(catalog);
    }
    if let Some(old) = last_write_by_0_3(prefix, entries) {
        refuse_newer_0_3(old, None)?;
    }
    let (other, found, wanted) = match layout {
        Layout::Flat => (Layout::Nested, "ltx/0/ to ltx/9/", "0000/ to 0009/"),
        Layout::Nested => (Layout::Flat, "0000/ to 0009/", "ltx/0/ to ltx/9/"),
    };
    if keys().any(|(key, _)| parse(other, key).is_some()) {
        return Err(Error::of(
            Code::ReplicaLayoutUnsupported,
            format!("the replica has another back end's layout: its levels are in {found}"),
        )
        .with_hint(format!("rename those folders to {wanted}")));
    }
    Ok(catalog)
}

pub(super) fn written_by_0_3<'a>(
    prefix: &str,
    entries: &'a [Entry],
) -> impl Iterator<Item = &'a Entry> {
    let is_old = |key: &str| key.starts_with("generations/") && key.ends_with(".lz4");
    entries.iter().filter(move |entry| entry.key.strip_prefix(prefix).is_some_and(is_old))
}

/// When Litestream 0.3 last wrote under the prefix, if ever.
pub(super) fn last_write_by_0_3(prefix: &str, entries: &[Entry]) -> Option<Timestamp> {
    written_by_0_3(prefix, entries).map(|entry| entry.time).max()
}

/// Refuses a replica whose newest data is not in its LTX files, the last of which is from `ltx`.
pub(super) fn refuse_newer_0_3(old: Timestamp, ltx: Option<Timestamp>) -> Result<()> {
    let hint = "restore it with Litestream, then replicate the database to a new path";
    let (message, hint) = match ltx {
        Some(ltx) if ltx >= old => return Ok(()),
        Some(ltx) => (
            format!(
                "the replica has files of Litestream 0.3 (generations/), which is not supported, and they \
                 are newer ({old:.0}) than its LTX files ({ltx:.0})"
            ),
            format!(
                "{hint}; or, if the LTX files hold the data that you want, move generations/ away"
            ),
        ),
        None => (
            "the replica is in the layout of Litestream 0.3 (generations/), which is not supported"
                .into(),
            hint.into(),
        ),
    };
    Err(Error::of(Code::ReplicaLayoutUnsupported, message).with_hint(hint))
}
