//! A bound on the requests in flight, shared by many stores.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::layer::{Attempt, Layer, wrap};
use super::{Call, Operation, SharedStore};
use crate::Result;

/// Each streamed upload holds buffers, so their number bounds memory.
const STREAMS_MAX: usize = 8;
const REQUESTS_MAX: usize = 64;

/// Streams queue apart from other requests: a stream may be fed by reads, and an acknowledgement
/// must not wait behind another database's snapshot.
#[derive(Clone)]
pub struct Limits {
    streams: Arc<Semaphore>,
    requests: Arc<Semaphore>,
}

impl Default for Limits {
    fn default() -> Self {
        let [streams, requests] = [STREAMS_MAX, REQUESTS_MAX].map(Semaphore::new).map(Arc::new);
        Self { streams, requests }
    }
}

impl Limits {
    pub fn apply(&self, store: SharedStore) -> SharedStore {
        wrap(store, self.clone())
    }
}

impl Layer for Limits {
    async fn around<T: Send + 'static>(
        &self,
        call: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> Result<T> {
        let is_stream = call.operation == Operation::PutChunks;
        let _permit = if is_stream { &self.streams } else { &self.requests }.acquire().await;
        attempt().await
    }
}
