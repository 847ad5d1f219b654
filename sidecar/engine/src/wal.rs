//! SQLite's WAL, and the header of its index in `-shm`.
//!
//! The index is the authority on what is committed. A commit frame reaches the WAL before SQLite
//! publishes it there, and is overwritten if the commit then fails.

use std::io;

use base::{Error, PageCount, PageSize, Pgno, Result};

const INDEX_VERSION: u32 = 3_007_000;
const WAL_HEADER_BYTES: u64 = 32;
const FRAME_HEADER_BYTES: usize = 24;

/// A number of frames from the start of the WAL, which is also the number of the last of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frames(pub u32);

impl Frames {
    pub fn since(self, earlier: Self) -> u32 {
        self.0.saturating_sub(earlier.0)
    }

    /// Where the WAL ends when it holds this many frames.
    pub fn end(self, size: PageSize) -> u64 {
        WAL_HEADER_BYTES + u64::from(self.0) * frame_bytes(size)
    }

    /// Where the page in the last of these frames starts.
    pub fn page_offset(self, size: PageSize) -> u64 {
        self.end(size) - u64::from(size.get())
    }
}

pub fn frame_bytes(size: PageSize) -> u64 {
    FRAME_HEADER_BYTES as u64 + u64::from(size.get())
}

/// What SQLite has published about the WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    /// They change whenever the WAL restarts.
    pub salts: [u8; 8],
    pub committed: Frames,
    /// The running checksum stored in the last committed frame.
    checksum: [u32; 2],
    /// Zero until the WAL has had a commit.
    pub pages: PageCount,
    /// The frames that the database file already reflects.
    pub backfilled: Frames,
    /// Above `backfilled` while a checkpoint writes the database file.
    pub backfill_goal: Frames,
}

/// Names one commit in one WAL: its salts, its frame's number, and that frame's checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WalPosition(pub [u8; 20]);

impl WalPosition {
    pub const NONE: Self = Self([0; 20]);

    fn new(salts: &[u8], frame: Frames, checksum: &[u8]) -> Self {
        let bytes = [salts, &frame.0.to_be_bytes(), checksum].concat();
        Self(bytes.try_into().expect("salts and a checksum have eight bytes each"))
    }

    fn frame(self) -> Frames {
        Frames(u32::from_be_bytes(std::array::from_fn(|at| self.0[8 + at])))
    }
}

/// A committed frame.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub number: Frames,
    pub page: Pgno,
    /// The size of the database, on the last frame of a transaction.
    pub commit: Option<PageCount>,
}

impl Index {
    /// Two copies of the header, then the checkpoint's state.
    pub const BYTES: usize = 136;

    /// `None` while a writer is between the two copies, or before recovery has built them.
    pub fn parse(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let word = |at: usize| {
            u32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
        };
        let sum = (0..40).step_by(8).fold([0u32; 2], |[first, second], at| {
            let first = first.wrapping_add(word(at)).wrapping_add(second);
            [first, second.wrapping_add(word(at + 4)).wrapping_add(first)]
        });
        let whole = bytes[..48] == bytes[48..96] && sum == [word(40), word(44)];
        (whole && word(0) == INDEX_VERSION && bytes[12] == 1).then(|| Self {
            salts: std::array::from_fn(|at| bytes[32 + at]),
            committed: Frames(word(16)),
            checksum: [word(24), word(28)],
            pages: PageCount(word(20)),
            backfilled: Frames(word(96)),
            backfill_goal: Frames(word(128)),
        })
    }

    pub fn unbackfilled(&self) -> u32 {
        self.committed.since(self.backfilled)
    }

    /// Whether both name the same commit.
    pub fn same_commit(&self, other: &Self) -> bool {
        (self.salts, self.committed) == (other.salts, other.committed)
    }

    pub fn position(&self) -> WalPosition {
        WalPosition::new(
            &self.salts,
            self.committed,
            self.checksum.map(u32::to_be_bytes).as_flattened(),
        )
    }

    /// The frame at which the WAL still has the commit that `position` names.
    pub fn find(
        &self,
        position: WalPosition,
        size: PageSize,
        read_at: impl Fn(&mut [u8], u64) -> io::Result<()>,
    ) -> Option<Frames> {
        let frame = Some(position.frame()).filter(|&frame| frame <= self.committed)?;
        let mut header = [0; FRAME_HEADER_BYTES];
        read_at(&mut header, Frames(frame.0.checked_sub(1)?).end(size)).ok()?;
        let found = WalPosition::new(&header[8..16], frame, &header[16..]);
        (found == position && header[8..16] == self.salts).then_some(frame)
    }

    /// Visits the committed frames after `from`, and checks that they are the ones published here.
    ///
    /// Pages are not checksummed: SQLite serves them to the application unchecked too.
    pub fn scan(
        &self,
        from: Frames,
        size: PageSize,
        mut read_at: impl FnMut(&mut [u8], u64) -> io::Result<()>,
        mut visit: impl FnMut(Frame),
    ) -> Result<()> {
        let mut header = [0; FRAME_HEADER_BYTES];
        for before in from.0..self.committed.0 {
            let number = Frames(before + 1);
            let disagrees = || {
                Error::damaged(format!(
                    "frame {} of the WAL is not the one that SQLite published",
                    number.0
                ))
            };
            read_at(&mut header, Frames(before).end(size))
                .map_err(|error| disagrees().during(error))?;
            let word = |at: usize| {
                u32::from_be_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]])
            };
            let page =
                Pgno::new(word(0)).filter(|_| header[8..16] == self.salts).ok_or_else(disagrees)?;
            let commit = (word(4) != 0).then(|| PageCount(word(4)));
            if number == self.committed
                && (commit != Some(self.pages) || [word(16), word(20)] != self.checksum)
            {
                return Err(disagrees());
            }
            visit(Frame { number, page, commit });
        }
        Ok(())
    }
}
