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
}

impl Debug for dyn Warden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Warden")
    }
}

/// Each write waits for the warden's permit.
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
        if call.operation.writes() {
            self.0.permit().await?;
        }
        attempt().await
    }

    async fn listed(&self, inner: &SharedStore, prefix: &str, entries: &[Entry]) -> Result<()> {
        self.0.listed(inner, prefix, entries).await
    }
}
