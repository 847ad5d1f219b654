//! What the files are called.

use std::fmt::{self, Display};
use std::str::FromStr;

use base::{Error, Result};

pub(crate) const FOLDER: &str = "generations/";
const SNAPSHOT: &str = ".snapshot.lz4";
const SEGMENT: &str = ".wal.lz4";
/// Starts the id of a point, which must start with a digit and must not look like a TXID.
const ID_START: &str = "0.3-";

/// The name of a generation. It is random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(u64);

/// A byte of one generation's WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub index: u32,
    pub offset: u64,
}

/// Where a file starts. It is also the id of the state that the file leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub generation: Name,
    pub at: Position,
}

impl Position {
    pub fn start_of(index: u32) -> Self {
        Self { index, offset: 0 }
    }

    pub fn end_of(index: u32) -> Self {
        Self { index, offset: u64::MAX }
    }

    fn parse(text: &str) -> Option<Self> {
        let (index, offset) = text.split_once('_')?;
        Some(Self { index: hex(index, 8, 8)? as u32, offset: hex(offset, 8, 16)? })
    }
}

impl Place {
    pub fn reaches(self, other: Self) -> bool {
        self.generation == other.generation && self.at >= other.at
    }

    pub fn parse(id: &str) -> Option<Self> {
        let (generation, at) = id.strip_prefix(ID_START)?.split_once('-')?;
        Some(Self { generation: generation.parse().ok()?, at: Position::parse(at)? })
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = hex(text.trim(), 16, 16).map(Self);
        name.ok_or_else(|| Error::usage("the name of a generation has 16 hex digits"))
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}_{:08x}", self.index, self.offset)
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{ID_START}{}-{}", self.generation, self.at)
    }
}

fn hex(text: &str, digits_min: usize, digits_max: usize) -> Option<u64> {
    let is_hex = text.bytes().all(|digit| digit.is_ascii_hexdigit());
    u64::from_str_radix(text, 16)
        .ok()
        .filter(|_| is_hex && (digits_min..=digits_max).contains(&text.len()))
}

/// The generation of a key and the rest of it, if it has the shape of a snapshot's or a segment's in
/// any version. What people and their tools leave beside those, such as `._NAME`, has not.
pub(super) fn split(key: &str) -> Option<(Name, &str)> {
    let (name, rest) = key.strip_prefix(FOLDER)?.split_once('/')?;
    let (_, file) = rest.split_once('/')?;
    let numbers = file.strip_suffix(SNAPSHOT).or(file.strip_suffix(SEGMENT))?;
    let is_numbers = numbers.chars().all(|it| it.is_ascii_hexdigit() || matches!(it, '_' | '/'));
    is_numbers.then_some((Name(hex(name, 16, 16)?), rest))
}

pub(super) fn snapshot(rest: &str) -> Option<Position> {
    let index = rest.strip_prefix("snapshots/")?.strip_suffix(SNAPSHOT)?;
    Some(Position::start_of(hex(index, 8, 8)? as u32))
}

pub(super) fn segment(rest: &str) -> Option<Position> {
    Position::parse(rest.strip_prefix("wal/")?.strip_suffix(SEGMENT)?)
}
