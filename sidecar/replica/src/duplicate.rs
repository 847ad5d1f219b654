//! Copying an object within a store, also where the store will not do that itself.

use base::{Kind, Result};
use store::{Entry, Pace, Put, SharedStore, ranges_of};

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
