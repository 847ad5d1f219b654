//! The numbers that must not be mistaken for one another.

use std::fmt::{self, Display};
use std::num::{NonZeroU32, NonZeroU64};
use std::str::FromStr;

use crate::{Error, Result};

/// The position of a file in a replica's history. It counts uploads, not SQLite transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Txid(NonZeroU64);

impl Txid {
    pub const FIRST: Self = Self(NonZeroU64::MIN);

    pub fn new(value: u64) -> Option<Self> {
        NonZeroU64::new(value).map(Self)
    }

    pub fn get(self) -> u64 {
        self.0.get()
    }

    /// Saturates, so that a forged name in a bucket causes a refused upload and not a wrap to zero.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    pub fn previous(self) -> Option<Self> {
        Self::new(self.get() - 1)
    }

    /// The TXID that follows a position, where `None` is an empty history.
    pub fn after(position: Option<Self>) -> Self {
        position.map_or(Self::FIRST, Self::next)
    }
}

impl Display for Txid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Exactly 16 hex digits.
impl FromStr for Txid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; 8];
        hex::decode_to_slice(text, &mut bytes)
            .ok()
            .and_then(|()| Self::new(u64::from_be_bytes(bytes)))
            .ok_or_else(|| Error::usage("invalid txid format"))
    }
}

/// A page number, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pgno(NonZeroU32);

impl Pgno {
    pub const FIRST: Self = Self(NonZeroU32::MIN);

    pub fn new(value: u32) -> Option<Self> {
        NonZeroU32::new(value).map(Self)
    }

    pub fn get(self) -> u32 {
        self.0.get()
    }

    /// How many pages come before this one.
    pub fn index(self) -> usize {
        self.get() as usize - 1
    }
}

impl Display for Pgno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The size of a database in pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageCount(pub u32);

impl PageCount {
    pub fn holds(self, page: Pgno) -> bool {
        page.get() <= self.0
    }

    /// The pages that a database of this size has beyond one of `smaller`, less the lock page.
    pub fn pages_above(self, smaller: Self, size: PageSize) -> impl Iterator<Item = Pgno> + Clone {
        (smaller.0..self.0)
            .filter_map(|index| Pgno::new(index + 1))
            .filter(move |&page| page != size.lock_page())
    }

    /// Every page but the lock page, ascending.
    pub fn pages(self, size: PageSize) -> impl Iterator<Item = Pgno> + Clone {
        self.pages_above(Self(0), size)
    }

    pub fn bytes(self, size: PageSize) -> u64 {
        u64::from(self.0) * u64::from(size.get())
    }
}

/// A power of two from 512 to 65536.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageSize(u32);

impl PageSize {
    pub fn new(bytes: u32) -> Option<Self> {
        (bytes.is_power_of_two() && (512..=65536).contains(&bytes)).then_some(Self(bytes))
    }

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn bytes(self) -> usize {
        self.0 as usize
    }

    /// The page at 1 GiB that holds SQLite's lock bytes. It has no content and is never stored.
    pub fn lock_page(self) -> Pgno {
        Pgno(NonZeroU32::MIN.saturating_add(0x4000_0000 / self.0))
    }

    /// Where a page starts in the database file.
    pub fn offset_of(self, page: Pgno) -> u64 {
        page.index() as u64 * u64::from(self.0)
    }
}

impl Display for PageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
