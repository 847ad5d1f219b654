//! The index at the end of a file, through which single pages are read.

use std::ops::Range;

use base::{Error, Pgno, Result};

use super::{END_MARKER, Header, TRAILER_BYTES};

/// Where the record of each page is. Records ascend, and each ends where the next begins.
pub struct Index {
    pages: Vec<Pgno>,
    /// The offset of each record, and then that of the end marker.
    offsets: Vec<u64>,
}

impl Index {
    /// How many of a file's last bytes [`Self::parse`] needs. `tail` is some of those.
    pub fn tail_bytes(tail: &[u8], file_size: u64) -> Result<u64> {
        let trailer = tail.last_chunk::<TRAILER_BYTES>().and_then(|it| it.first_chunk());
        let frame = (Header::BYTES + END_MARKER.len()) as u64;
        trailer
            .and_then(|&length| u64::from_be_bytes(length).checked_add(TRAILER_BYTES as u64))
            .filter(|&bytes| bytes <= file_size.saturating_sub(frame))
            .ok_or_else(|| Error::damaged("the trailer does not lead to an index"))
    }

    /// Accepts only an index that accounts for every byte between the header and the end marker.
    pub fn parse(tail: &[u8], file_size: u64) -> Result<Self> {
        let bytes = Self::tail_bytes(tail, file_size)?;
        let unfit = || Error::damaged("the index does not fit the file");
        let start = (tail.len() as u64).checked_sub(bytes).ok_or_else(unfit)? as usize;
        let mut rest = &tail[start..tail.len() - TRAILER_BYTES];
        let mut number = || take_varint(&mut rest).ok_or_else(unfit);

        let mut end = Header::BYTES as u64;
        let mut index = Self { pages: Vec::new(), offsets: vec![end] };
        while let Some(page) = Pgno::new(number()?.try_into().map_err(|_| unfit())?) {
            if number()? != end || index.pages.last() >= Some(&page) {
                return Err(unfit());
            }
            end = end.checked_add(number()?).ok_or_else(unfit)?;
            index.pages.push(page);
            index.offsets.push(end);
        }
        if !rest.is_empty() || end != file_size - bytes - END_MARKER.len() as u64 {
            return Err(unfit());
        }
        index.pages.shrink_to_fit();
        index.offsets.shrink_to_fit();
        Ok(index)
    }

    /// The bytes of a page's record, if the file has the page.
    pub fn find(&self, page: Pgno) -> Option<Range<u64>> {
        let at = self.pages.binary_search(&page).ok()?;
        Some(self.offsets[at]..self.offsets[at + 1])
    }

    /// The bytes of all records.
    pub fn records(&self) -> Range<u64> {
        self.offsets[0]..self.offsets[self.pages.len()]
    }

    /// The first offset from `offset` on at which a record begins, or else the end of the last.
    pub fn boundary_from(&self, offset: u64) -> u64 {
        self.offsets[self.offsets.partition_point(|&start| start < offset).min(self.pages.len())]
    }
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(9).position(|byte| byte & 0x80 == 0)? + 1;
    let digits = bytes.split_off(..length)?;
    Some(digits.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}
