//! Copies that a server cannot make itself, so that the bytes pass through this process.

use std::sync::Arc;

use base::clock::SystemClock;
use base::{Error, Result};
use futures::{StreamExt, stream};

use crate::retry::{Progress, Retry, retrying};
use crate::{Chunks, Entry, Pace, Put, SharedStore, Store, failure};

const RANGE_BYTES: u64 = 4 << 20;

/// [`Store::copy`], for a back end to call.
pub(crate) async fn through_us(
    store: impl Store + 'static,
    retry: &Retry,
    from: &Entry,
    to: &str,
) -> Result<()> {
    let store = retrying(Arc::new(store), retry.policy, SystemClock::shared());
    let copy = async {
        let stamp = store.stamp(&from.key).await?.ok_or_else(|| failure::no_source(&from.key))?;
        let (stamp, bytes_max) = ((from.key != to).then_some(stamp), Some(from.size));
        let how = Put { stamp, pace: Pace::Frugal, bytes_max, ..Put::OVERWRITE };
        store.put_chunks(to, ranges_of(&store, from), how).await.map(drop)
    };
    Progress::left_to(copy).await
}

/// The stored bytes of an object. It is `Kind::NotFound` if another of a different size has taken
/// its place by the last read, which asks for one byte more to find that out.
pub fn ranges_of(store: &SharedStore, object: &Entry) -> Chunks {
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
