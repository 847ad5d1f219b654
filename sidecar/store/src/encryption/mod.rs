//! Encryption on the client, with [age](https://age-encryption.org).
//!
//! A store carries its [`Keys`], and does not apply them: its listings, ranges and copies are those
//! of the stored bytes. Whoever writes content calls [`seal`], and whoever reads it asks
//! [`Envelope::of`] whether the object is encrypted.

mod envelope;
mod key_text;
mod keys;
mod names;
mod seal;
#[cfg(test)]
mod tests;

use base::Result;

pub use self::envelope::{Envelope, Opener};
pub use self::key_text::KeyText;
pub use self::keys::{IDENTITY_VAR, Keys, RECIPIENT_VAR};
pub use self::names::KeyNames;
pub use self::seal::{seal, seal_chunks};
use crate::layer::{Attempt, Layer, wrap};
use crate::{Call, SharedStore};

/// The longest header that is read. The limit on recipients keeps ours below it.
pub const HEADER_BYTES_MAX: u64 = 32 << 10;
/// age encrypts this much content at a time, and adds a tag to it.
const CHUNK_BYTES: u64 = 64 << 10;
const TAG_BYTES: u64 = 16;
const STORED_CHUNK_BYTES: u64 = CHUNK_BYTES + TAG_BYTES;

/// The most that content of this size takes once it is encrypted.
pub fn stored_bytes_max(content: u64) -> u64 {
    content.saturating_add(HEADER_BYTES_MAX + (content / CHUNK_BYTES + 1) * TAG_BYTES)
}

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
