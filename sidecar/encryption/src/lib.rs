//! Encryption on the client, with [age](https://age-encryption.org).
//!
//! Whoever writes content calls [`seal`], and whoever reads it asks [`Envelope::of`] whether the
//! object is encrypted. age's reader and writer are generic, and so are compiled here: this crate
//! is apart so that they are optimised for speed.

mod envelope;
mod key_text;
mod keys;
mod names;
mod seal;
#[cfg(test)]
mod tests;

pub use self::envelope::{Envelope, Opener};
pub use self::key_text::KeyText;
pub use self::keys::{IDENTITY_VAR, Keys, RECIPIENT_VAR};
pub use self::names::KeyNames;
pub use self::seal::{seal, seal_chunks};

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
