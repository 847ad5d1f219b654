//! The memory that the replicators of one process and one service share.
//!
//! A thousand databases start together, and their compactions fall due in the same instant.

use std::sync::Arc;
use std::time::Duration;

use replica::maintain::Task;
use store::STREAMS_MAX;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

/// The other streams are left to uploads that an acknowledgement may be waiting for.
const TASKS_MAX: usize = STREAMS_MAX - 2;
const IMAGES_BYTES: usize = 2 << 20;
const MERGES_BYTES: usize = 2 << 20;
/// A merge streams, so the larger ones all count the same. Four run at once.
const MERGE_BYTES_MAX: u64 = 512 << 10;
/// Work that lasts longer stops counting, or a few huge or unreachable replicas would starve the rest.
const SHARE_LIFE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Budget {
    images: Arc<Semaphore>,
    merges: Arc<Semaphore>,
    tasks: Arc<Semaphore>,
}

/// A part of the budget, until it is dropped or lapses.
pub(crate) struct Share {
    _holder: AbortOnDropHandle<()>,
}

impl Share {
    fn of(permit: OwnedSemaphorePermit) -> Self {
        let holder = tokio::spawn(async move {
            tokio::time::sleep(SHARE_LIFE).await;
            drop(permit);
        });
        Self { _holder: AbortOnDropHandle::new(holder) }
    }
}

impl Default for Budget {
    fn default() -> Self {
        let [images, merges, tasks] =
            [IMAGES_BYTES, MERGES_BYTES, TASKS_MAX].map(Semaphore::new).map(Arc::new);
        Self { images, merges, tasks }
    }
}

impl Budget {
    /// Room for an encoded image of a whole database. It never waits: without room, stream.
    pub(crate) fn image(&self, bytes: u64) -> Option<Share> {
        self.images.clone().try_acquire_many_owned(bytes.try_into().ok()?).ok().map(Share::of)
    }

    /// Waits for room to run a task, which lasts until the result is dropped. A deletion needs none.
    pub(crate) async fn task(&self, task: &Task) -> Option<(OwnedSemaphorePermit, Share)> {
        if let Task::Delete(_) = task {
            return None;
        }
        Some((self.reading().await, self.merge(task.bytes_to_merge()).await))
    }

    /// Waits for room to read a whole replica, as admission may have to.
    pub(crate) async fn reading(&self) -> OwnedSemaphorePermit {
        self.tasks.clone().acquire_owned().await.expect("it is never closed")
    }

    /// Waits for room to merge files of this total size.
    pub(crate) async fn merge(&self, bytes: u64) -> Share {
        let share = self.merges.clone().acquire_many_owned(bytes.min(MERGE_BYTES_MAX) as u32);
        Share::of(share.await.expect("it is never closed"))
    }
}
