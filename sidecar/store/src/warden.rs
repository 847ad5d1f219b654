//! Leaving it to somebody else whether a store may be written.

use std::fmt::{self, Debug};
use std::sync::Arc;

use async_trait::async_trait;
use base::Result;

use crate::layer::{Attempt, Layer, wrap};
use crate::{Call, Entry, SharedStore};

#[async_trait]
pub trait Warden: Send + Sync {
    /// Fails unless the writer had the right to the store at some moment during the call.
    async fn permit(&self) -> Result<()>;

    /// Sees each listing, and may fail it. `store` is not guarded.
    async fn listed(&self, store: &SharedStore, prefix: &str, entries: &[Entry]) -> Result<()>;

    /// Whether the writer's right comes from a lease that it holds.
    fn holds_lease(&self) -> bool {
        false
    }
}

impl Debug for dyn Warden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Warden")
    }
}

tokio::task_local! {
    /// Of the write that is under way, for the retries and the parts that are sent beneath this layer.
    static WARDEN: Option<Arc<dyn Warden>>;
}

/// Gets a permit for one more request of a guarded write. Outside one, it does nothing.
pub(super) async fn permit_again() -> Result<()> {
    match WARDEN.try_with(Option::clone).ok().flatten() {
        // The warden's own requests are no part of that write.
        Some(warden) => WARDEN.scope(None, warden.permit()).await,
        None => Ok(()),
    }
}

/// Each write waits for the warden's permit, and so does each repetition and each part of it.
pub fn guarded(store: SharedStore, warden: Arc<dyn Warden>) -> SharedStore {
    wrap(store, Guarded(warden))
}

struct Guarded(Arc<dyn Warden>);

impl Layer for Guarded {
    async fn around<T: Send + 'static>(
        &self,
        call: Call<'_>,
        attempt: Attempt<'_, T>,
    ) -> Result<T> {
        if !call.operation.writes() {
            return attempt().await;
        }
        self.0.permit().await?;
        WARDEN.scope(Some(self.0.clone()), attempt()).await
    }

    async fn listed(&self, inner: &SharedStore, prefix: &str, entries: &[Entry]) -> Result<()> {
        self.0.listed(inner, prefix, entries).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    use base::clock::SystemClock;
    use base::{Code, Error};

    use super::*;
    use crate::{Backend, Fault, Memory, Put, RetryPolicy, faulty, retrying};

    struct Twice(AtomicU32);

    #[async_trait]
    impl Warden for Twice {
        async fn permit(&self) -> Result<()> {
            let fenced = Error::unavailable("replaced").with_code(Code::WriterFenced);
            if self.0.fetch_add(1, Relaxed) < 2 { Ok(()) } else { Err(fenced) }
        }

        async fn listed(&self, _: &SharedStore, _: &str, _: &[Entry]) -> Result<()> {
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_is_not_repeated_once_the_warden_refuses() {
        let (clock, sent) = (SystemClock::shared(), Arc::new(AtomicU32::new(0)));
        let count = sent.clone();
        let lossy = faulty(Memory::new(clock.clone(), Backend::S3), move |_| {
            count.fetch_add(1, Relaxed);
            Some(Fault::lost_request())
        });
        let store = guarded(retrying(lossy, RetryPolicy::Long, clock), Arc::new(Twice(0.into())));
        let error = store.put("a", "b".into(), Put::CREATE).await.unwrap_err();
        assert_eq!((error.code, sent.load(Relaxed)), (Some(Code::WriterFenced), 2));
    }
}
