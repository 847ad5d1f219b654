//! Reading a listing of a store as a catalog.

use std::time::Duration;

use base::{Code, Error, Result};
use bytes::Bytes;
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
