//! The hash of a page, and the digest of a whole database.
//!
//! Both are stored formats: the digest goes into every LTX header that we write.

use std::fmt::{self, Display};

use base::Pgno;
use twox_hash::XxHash3_128;

/// XXH3-128 of a page's bytes, seeded with its number so that moving a page changes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageHash(pub u128);

impl PageHash {
    pub fn of(page: Pgno, content: &[u8]) -> Self {
        Self(XxHash3_128::oneshot_with_seed(page.get().into(), content))
    }
}

/// The wrapping sum of the hashes of every page but the lock page.
///
/// Order plays no part, so a commit updates it in time proportional to the pages that it changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest(pub u128);

impl Digest {
    pub fn add(&mut self, hash: PageHash) {
        self.0 = self.0.wrapping_add(hash.0);
    }

    pub fn remove(&mut self, hash: PageHash) {
        self.0 = self.0.wrapping_sub(hash.0);
    }
}

impl FromIterator<PageHash> for Digest {
    fn from_iter<I: IntoIterator<Item = PageHash>>(hashes: I) -> Self {
        Self(hashes.into_iter().fold(0, |sum, hash| sum.wrapping_add(hash.0)))
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
