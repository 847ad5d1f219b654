//! What files are called, and where each back end keeps them.

use std::fmt::{self, Display};

use base::{Error, Result, Txid};
use jiff::Timestamp;
use ltx::Header;
use store::Layout;

/// 0 holds what was captured, 1 to 8 what was compacted, and 9 snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Level(u8);

impl Level {
    pub const ZERO: Self = Self(0);
    pub const SNAPSHOT: Self = Self(9);

    pub const fn new(level: u8) -> Option<Self> {
        if level <= Self::SNAPSHOT.0 { Some(Self(level)) } else { None }
    }

    pub fn get(self) -> u8 {
        self.0
    }

    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        (0..=Self::SNAPSHOT.0).map(Self)
    }
}

impl Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId {
    pub level: Level,
    pub min: Txid,
    pub max: Txid,
}

impl FileId {
    /// The level 0 file of one TXID.
    pub fn level0(txid: Txid) -> Self {
        Self { level: Level::ZERO, min: txid, max: txid }
    }

    pub fn of(level: Level, header: &Header) -> Self {
        Self { level, min: header.min, max: header.max }
    }

    pub fn name(self) -> String {
        format!("{}-{}.ltx", self.min, self.max)
    }

    /// Whether the file holds every page.
    pub fn is_image(self) -> bool {
        self.min == Txid::FIRST
    }

    /// Whether the file can be applied to the state at `position`, and leads further.
    pub fn continues(self, position: Option<Txid>) -> bool {
        self.min <= Txid::after(position) && Some(self.max) > position
    }

    pub fn vanished(self) -> Error {
        Error::not_found(format!("{self} was deleted after it was listed"))
    }

    /// Plans are made from file names, so a header that disagrees with the name is damage.
    pub(super) fn check(self, header: Header) -> Result<Header> {
        if Self::of(self.level, &header) != self {
            return Err(Error::damaged(format!("it holds TXIDs {}-{}", header.min, header.max)));
        }
        Ok(header)
    }
}

impl Display for FileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "level {} file {}", self.level, self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileInfo {
    pub id: FileId,
    pub size: u64,
    /// The header's time, except in a listing of S3, which shows the time of the upload.
    pub time: Timestamp,
}

impl FileInfo {
    /// The size of a file with no pages, such as the level 0 file that follows a first snapshot.
    pub const EMPTY_BYTES: u64 = 131;

    /// Whether the file is too short to hold anything but a header.
    pub fn is_cut_short(&self) -> bool {
        self.size <= Header::BYTES as u64
    }
}

pub fn total_size(files: &[FileInfo]) -> u64 {
    files.iter().map(|file| file.size).fold(0, u64::saturating_add)
}

pub(super) fn key(layout: Layout, id: FileId) -> String {
    match layout {
        Layout::Flat => format!("{:04x}/{}", id.level.0, id.name()),
        Layout::Nested => format!("ltx/{}/{}", id.level, id.name()),
    }
}

/// Accepts only the exact key that [`key`] gives, so that one file never has two names.
pub(super) fn parse(layout: Layout, text: &str) -> Option<FileId> {
    let (folder, name) = text.rsplit_once('/')?;
    let (min, max) = name.strip_suffix(".ltx")?.split_once('-')?;
    let level = Level::new(folder.trim_start_matches("ltx/").parse().ok()?)?;
    let id = FileId { level, min: min.parse().ok()?, max: max.parse().ok()? };
    (id.min <= id.max && key(layout, id) == text).then_some(id)
}
