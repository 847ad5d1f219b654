//! Reading a listing of a store as a catalog.

use base::{Code, Error, Result};
use store::{Entry, Layout};

use crate::catalog::Catalog;
use crate::layout::{FileInfo, parse};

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
    if keys().any(|(key, _)| key.starts_with("generations/") && key.ends_with(".lz4")) {
        return Err(Error::of(
            Code::ReplicaLayoutUnsupported,
            "the replica is in the layout of Litestream 0.3 (generations/), which is not supported",
        )
        .with_hint("restore it with Litestream, then replicate the database to a new path"));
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
