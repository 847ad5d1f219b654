//! One compressed page, as an LZ4 block or as the LZ4 frame that Litestream wrote up to 0.5.15.

use std::io::Read;

use base::{Error, PageSize, Pgno, Result};
use bytes::{BufMut, Bytes};
use lz4_flex::frame::FrameDecoder;

use super::{Crc, END_MARKER, new_crc};

/// The page number and the flags.
const HEAD_BYTES: usize = 6;
/// The page number, the flags and the length of the block.
const BLOCK_HEAD_BYTES: usize = 10;
const FLAG_FRAME: u16 = 0;
const FLAG_BLOCK: u16 = 1;
const FRAME_MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];

/// A record as it is stored, whose framing has been checked and whose content has not.
#[derive(Clone, Debug)]
pub struct Record {
    pub page: Pgno,
    pub(super) bytes: Bytes,
}

impl Record {
    /// No page takes less room in a file.
    pub const BYTES_MIN: u64 = BLOCK_HEAD_BYTES as u64 + 1;

    /// The content of `page`, from the bytes that a file's index gives for it. No checksum covers a
    /// single record, so this proves only that they are that page's record and expand to a page.
    pub fn read_alone(bytes: Bytes, page: Pgno, size: PageSize) -> Result<Vec<u8>> {
        let is_whole = measure(&bytes, size)? == bytes.len();
        let record = Self::new(bytes).filter(|record| is_whole && record.page == page);
        let record =
            record.ok_or_else(|| Error::damaged(format!("the index misplaces page {page}")))?;
        let mut content = vec![0; size.bytes()];
        record.expand(&mut content, &mut new_crc()).map(|()| content)
    }

    /// `None` for the end marker. `bytes` has the length that [`measure`] gave.
    pub(super) fn new(bytes: Bytes) -> Option<Self> {
        Some(Self { page: Pgno::new(u32::from_be_bytes(*bytes.first_chunk()?))?, bytes })
    }

    pub(super) fn is_block(&self) -> bool {
        self.bytes[4..HEAD_BYTES] == FLAG_BLOCK.to_be_bytes()
    }

    /// Fills `page`, and adds to `crc` what the file checksum covers of this record.
    pub(super) fn expand(&self, page: &mut [u8], crc: &mut Crc) -> Result<()> {
        let block = self.is_block();
        let (head, body) = self.bytes.split_at(if block { BLOCK_HEAD_BYTES } else { HEAD_BYTES });
        let whole = if block {
            lz4_flex::block::decompress_into(body, page).is_ok_and(|length| length == page.len())
        } else {
            let mut frame = FrameDecoder::new(body);
            frame.read_exact(page).is_ok() && frame.read(&mut [0]).is_ok_and(|more| more == 0)
        };
        if !whole {
            return Err(Error::damaged(format!("page {} does not decompress", self.page)));
        }
        crc.update(head);
        crc.update(page);
        Ok(())
    }
}

/// Appends the record of a page to `out`, and adds it to `crc`. `scratch` is reused between calls.
pub(super) fn compress(
    page: Pgno,
    content: &[u8],
    scratch: &mut Vec<u8>,
    out: &mut Vec<u8>,
    crc: &mut Crc,
) {
    scratch.resize(lz4_flex::block::get_maximum_output_size(content.len()), 0);
    let length = lz4_flex::block::compress_into(content, scratch).expect("room for the worst case");
    let start = out.len();
    out.put_u32(page.get());
    out.put_u16(FLAG_BLOCK);
    out.put_u32(length as u32);
    crc.update(&out[start..]);
    crc.update(content);
    out.put_slice(&scratch[..length]);
}

/// The length of the record or end marker that `bytes` starts with. A result above `bytes.len()` is
/// a lower bound: ask again with that many.
pub(super) fn measure(bytes: &[u8], size: PageSize) -> Result<usize> {
    let Some((&head, body)) = bytes.split_first_chunk::<HEAD_BYTES>() else {
        return Ok(HEAD_BYTES);
    };
    // LZ4 grows a page by under 1%, and a frame adds a few dozen bytes.
    let limit = 2 * size.bytes();
    let length = match head {
        END_MARKER => 0,
        [0, 0, 0, 0, ..] => return Err(Error::damaged("a record has page number 0")),
        [.., high, low] => match u16::from_be_bytes([high, low]) {
            FLAG_BLOCK => body.first_chunk().map_or(4, |&n| 4 + u32::from_be_bytes(n) as usize),
            FLAG_FRAME => measure_frame(body, limit)?,
            flags => return Err(Error::damaged(format!("invalid page flags: {flags:#06x}"))),
        },
    };
    if length > limit {
        return Err(Error::damaged(format!("a record of {length} bytes for a page of {size}")));
    }
    Ok(HEAD_BYTES + length)
}

/// An LZ4 frame carries no length, so its blocks are walked.
fn measure_frame(bytes: &[u8], limit: usize) -> Result<usize> {
    let Some(&[magic @ .., flags]) = bytes.first_chunk::<5>() else { return Ok(5) };
    if magic != FRAME_MAGIC {
        return Err(Error::damaged("a page is not an LZ4 frame"));
    }
    let optional = |flag: u8, length: usize| if flags & flag == 0 { 0 } else { length };
    let (block_checksum, content_size) = (optional(0x10, 4), optional(0x08, 8));
    let (content_checksum, dictionary) = (optional(0x04, 4), optional(0x01, 4));
    let mut end = 7 + content_size + dictionary;
    while end <= limit {
        let Some(&word) = bytes.get(end..).and_then(<[u8]>::first_chunk) else {
            return Ok(end + 4);
        };
        match u32::from_le_bytes(word) {
            0 => return Ok(end + 4 + content_checksum),
            block => end += 4 + (block & 0x7fff_ffff) as usize + block_checksum,
        }
    }
    Ok(end)
}
