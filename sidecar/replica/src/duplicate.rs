//! Copying an object within a store, also where the store will not do that itself.

use base::{Error, Kind, Result};
use futures::{StreamExt, stream};
use store::{Entry, Pace, Put, SharedStore};

const RANGE_BYTES: u64 = 4 << 20;

/// As [`store::Store::copy`]. If that is denied or not supported, the bytes pass through this process.
pub async fn duplicate(store: &SharedStore, from: &Entry, to: &str) -> Result<()> {
    match store.copy(from, to).await {
        Err(error) if matches!(error.kind, Kind::Failed | Kind::Refused) => {
            tracing::debug!(%error, "the store does not copy");
        }
        outcome => return outcome,
    }
    let (source, Entry { key, size, .. }) = (store.clone(), from.clone());
    let content = stream::iter((0..size).step_by(RANGE_BYTES as usize)).then(move |start| {
        let (source, key, end) = (source.clone(), key.clone(), size.min(start + RANGE_BYTES));
        async move {
            let bytes = source.get(&key, start..end).await?;
            let bytes = bytes.filter(|bytes| bytes.len() as u64 == end - start);
            bytes.ok_or_else(|| Error::not_found(format!("{key} has gone since it was listed")))
        }
    });
    let how = Put { pace: Pace::Frugal, bytes_max: Some(size), ..Put::OVERWRITE };
    store.put_chunks(to, content.boxed(), how).await.map(drop)
}
