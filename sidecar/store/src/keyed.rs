//! A store that carries keys. It does not apply them: its listings, ranges and copies are those of
//! the stored bytes.

use base::Result;

use crate::layer::{Attempt, Layer, wrap};
use crate::{Call, Keys, SharedStore};

/// The same store, whose [`Store::keys`](crate::Store::keys) are these.
pub fn with_keys(store: SharedStore, keys: Keys) -> SharedStore {
    if keys.is_empty() { store } else { wrap(store, keys) }
}

impl Layer for Keys {
    async fn around<T: Send + 'static>(&self, _: Call<'_>, attempt: Attempt<'_, T>) -> Result<T> {
        attempt().await
    }

    fn keys(&self) -> Option<&Keys> {
        Some(self)
    }
}
