//! A write whose caller must know whether an attempt at it may still land.

use base::{Error, Kind, Result};
use bytes::Bytes;

use crate::{Put, SharedStore, Written};

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub written: Written,
    /// The first attempt went unanswered, so it may yet arrive, after any later write or deletion.
    pub in_doubt: bool,
}

/// Sends `first` once. If that gets no answer, it sends `again` with the usual retries.
pub async fn put_noting_doubt(
    store: &SharedStore,
    key: &str,
    [first, again]: [Bytes; 2],
    how: Put,
) -> Result<Sent> {
    match store.put_once(key, first, how).await {
        Err(Error { kind: Kind::Unavailable, .. }) => {
            Ok(Sent { written: store.put(key, again, how).await?, in_doubt: true })
        }
        answered => Ok(Sent { written: answered?, in_doubt: false }),
    }
}
