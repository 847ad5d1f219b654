//! The header and the frames of SQLite's WAL, each of which has a checksum of all before it.

use base::{Error, PageCount, PageSize, Pgno, Result};
use bytes::Buf;

pub const HEADER_BYTES: usize = 32;
pub const FRAME_HEADER_BYTES: usize = 24;
/// With its last bit set, the checksums are of big-endian words.
const MAGIC: u32 = 0x377f_0682;

pub struct Wal {
    is_big_endian: bool,
    salts: u64,
    sum: [u32; 2],
}

impl Wal {
    pub fn start(header: &[u8; HEADER_BYTES], page_size: PageSize) -> Result<Self> {
        let mut fields = &header[..];
        let (magic, _version, size) = (fields.get_u32(), fields.get_u32(), fields.get_u32());
        let (_restarts, salts) = (fields.get_u32(), fields.get_u64());
        let mut wal = Self { is_big_endian: magic & 1 == 1, salts, sum: [0; 2] };
        wal.add(&header[..24]);
        if magic & !1 != MAGIC || wal.sum != [fields.get_u32(), fields.get_u32()] {
            return Err(Error::damaged("it does not start with the header of a WAL"));
        }
        if size != page_size.get() {
            let cause = format!("it has pages of {size} bytes, and the snapshot of {page_size}");
            return Err(Error::damaged(cause));
        }
        Ok(wal)
    }

    /// The page of the next frame, and the size of the database if it ends a transaction.
    pub fn next(&mut self, frame: &[u8]) -> Result<(Pgno, Option<PageCount>)> {
        let (mut fields, content) = frame.split_at(FRAME_HEADER_BYTES);
        self.add(&fields[..8]);
        self.add(content);
        let (page, commit, salts) = (fields.get_u32(), fields.get_u32(), fields.get_u64());
        let follows = salts == self.salts && self.sum == [fields.get_u32(), fields.get_u32()];
        match Pgno::new(page).filter(|_| follows) {
            Some(page) => Ok((page, (commit != 0).then_some(PageCount(commit)))),
            None => {
                Err(Error::damaged("the checksum of a frame does not follow from those before it"))
            }
        }
    }

    fn add(&mut self, bytes: &[u8]) {
        let [mut first, mut second] = self.sum;
        for &pair in bytes.as_chunks().0 {
            let words = match self.is_big_endian {
                true => u64::from_be_bytes(pair).rotate_left(32),
                false => u64::from_le_bytes(pair),
            };
            first = first.wrapping_add(words as u32).wrapping_add(second);
            second = second.wrapping_add((words >> 32) as u32).wrapping_add(first);
        }
        self.sum = [first, second];
    }
}
