//! Copying an object within a store, also where the store will not do that itself.

use base::{Error, Kind, Result};
use futures::{StreamExt, stream};
use store::{Chunks, Entry, Pace, Put, SharedStore};

const RANGE_BYTES: u64 = 4 << 20;

/// As [`store::Store::copy`]. If that is denied or not supported, the bytes pass through this process.
pub async fn duplicate(store: &SharedStore, from: &Entry, to: &str) -> Result<()> {
    match store.copy(from, to).await {
        Err(error) if matches!(error.kind, Kind::Failed | Kind::Refused) => {
            tracing::debug!(%error, "the store does not copy");
        }
        outcome => return outcome,
    }
    let how = Put { pace: Pace::Frugal, bytes_max: Some(from.size), ..Put::OVERWRITE };
    store.put_chunks(to, ranges_of(store, from), how).await.map(drop)
}

/// The stored bytes of an object. It is `Kind::NotFound` if another of a different size has taken
/// its place by the last read, which asks for one byte more to find that out.
pub(crate) fn ranges_of(store: &SharedStore, object: &Entry) -> Chunks {
    let (store, Entry { key, size, .. }) = (store.clone(), object.clone());
    let content = stream::iter((0..size).step_by(RANGE_BYTES as usize)).then(move |start| {
        let (store, key, end) = (store.clone(), key.clone(), size.min(start + RANGE_BYTES));
        async move {
            let bytes = store.get(&key, start..end + u64::from(end == size)).await?;
            let bytes = bytes.filter(|bytes| bytes.len() as u64 == end - start);
            bytes.ok_or_else(|| Error::not_found(format!("{key} has gone since it was listed")))
        }
    });
    content.boxed()
}
