//! Objects that were downloaded before they were needed.

use std::collections::HashMap;

use base::Result;
use bytes::Bytes;

use crate::layer::{Attempt, Layer, wrap};
use crate::{Call, SharedStore};

/// Reads of these keys send no request. The objects must be whole. A write does not replace them.
pub fn with_fetched(store: SharedStore, objects: HashMap<String, Bytes>) -> SharedStore {
    wrap(store, Fetched(objects))
}

struct Fetched(HashMap<String, Bytes>);

impl Layer for Fetched {
    async fn around<T: Send + 'static>(&self, _: Call<'_>, attempt: Attempt<'_, T>) -> Result<T> {
        attempt().await
    }

    fn object(&self, key: &str) -> Option<&Bytes> {
        self.0.get(key)
    }
}
