//! A bound on the requests in flight, shared by many stores.

use std::sync::Arc;

use base::{Error, Result};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use crate::layer::{Attempt, Layer, wrap};
use crate::{Call, Operation, SharedStore};

/// Each streamed upload holds buffers, so their number bounds memory.
pub const STREAMS_MAX: usize = 8;
const REQUESTS_MAX: usize = 64;

/// Streams queue apart from other requests: a stream may be fed by reads, and a small upload must
/// not wait behind another database's snapshot.
#[derive(Clone)]
pub struct Limits {
    streams: Arc<Semaphore>,
    requests: Arc<Semaphore>,
}

impl Default for Limits {
    fn default() -> Self {
        Self::of_requests(REQUESTS_MAX)
    }
}

impl Limits {
    pub fn of_requests(most: usize) -> Self {
        let [streams, requests] = [STREAMS_MAX, most].map(Semaphore::new).map(Arc::new);
        Self { streams, requests }
    }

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
        let permits = if is_stream { &self.streams } else { &self.requests }.clone();
        let request = attempt();
        let admitted = async move {
            let _permit = permits.acquire().await;
            request.await
        };
        if call.operation != Operation::Get {
            return admitted.await;
        }
        // A read-ahead is not polled while the upload that it feeds waits for a permit. On a task of
        // its own it still finishes, and gives its permit back.
        AbortOnDropHandle::new(tokio::spawn(admitted)).await.map_err(Error::failed)?
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use base::clock::SystemClock;
    use futures::{FutureExt, StreamExt, stream};

    use super::*;
    use crate::{Backend, Memory, Put};

    #[tokio::test(start_paused = true)]
    async fn streams_queue_and_neither_they_nor_parked_reads_hold_up_other_requests() {
        let store = Limits::default().apply(Memory::new(SystemClock::shared(), Backend::File));
        let upload = |content| store.put_chunks("big", content, Put::OVERWRITE);
        let mut stuck: Vec<_> =
            (0..STREAMS_MAX).map(|_| upload(stream::pending().boxed())).collect();
        assert!(stuck.iter_mut().all(|upload| upload.now_or_never().is_none()));
        let mut parked: Vec<_> = (0..2 * REQUESTS_MAX).map(|_| store.get("big", 0..1)).collect();
        assert!(parked.iter_mut().all(|read| read.now_or_never().is_none()));

        let limit = Duration::from_secs(1);
        let small = store.put("small", "x".into(), Put::CREATE);
        assert!(tokio::time::timeout(limit, small).await.is_ok());
        let mut queued = upload(stream::empty().boxed());
        assert!(tokio::time::timeout(limit, &mut queued).await.is_err());
        stuck.pop();
        assert!(tokio::time::timeout(limit, queued).await.is_ok());
    }
}
