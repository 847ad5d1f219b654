//! LTX files: a header, compressed pages in ascending order, an index and a checksum.
//!
//! The work that grows with the file is done on a [`Batch`] or a [`Piece`], which any thread may
//! take. What must happen in order ([`Writer`], [`Reader`], [`Checksum`]) touches no page content.
//! The layout is in `docs/formats.md`.

pub mod digest;
mod header;
pub mod index;
pub mod page_table;
mod read;
mod record;
#[cfg(test)]
mod tests;
mod write;

use crc_fast::CrcAlgorithm;

pub use header::Header;
pub use read::{Checksum, Decoded, Piece, Reader, decode};
pub use record::Record;
pub use write::{Batch, Writer, encode};

use base::{Error, PageCount, PageSize, Pgno, Result};

const BATCH_BYTES: usize = 512 << 10;
const END_MARKER: [u8; 6] = [0; 6];
/// The length of the index, a database checksum that is always zero, and the file checksum.
const TRAILER_BYTES: usize = 24;
/// Set in every checksum, so that zero can mean "none".
const CHECKSUM_FLAG: u64 = 1 << 63;

/// A batch of this many pages is worth a thread, and still fits the processor's cache.
pub fn batch_pages(size: PageSize) -> usize {
    BATCH_BYTES / size.bytes()
}

type Crc = crc_fast::Digest;

fn new_crc() -> Crc {
    Crc::new(CrcAlgorithm::Crc64GoIso)
}

/// The rules for which pages a file holds, applied when it is written and again when it is read.
struct PageOrder {
    header: Header,
    last: Option<Pgno>,
    count: u64,
}

impl PageOrder {
    fn new(header: Header) -> Self {
        Self { header, last: None, count: 0 }
    }

    fn add(&mut self, page: Pgno) -> Result<()> {
        let PageCount(commit) = self.header.commit;
        if let Some(last) = self.last.filter(|&last| last >= page) {
            return Err(Error::damaged(format!("page {page} follows page {last}")));
        }
        if page.get() > commit {
            return Err(Error::damaged(format!("page {page} lies beyond the {commit} pages")));
        }
        if page == self.header.page_size.lock_page() {
            return Err(Error::damaged(format!("page {page} is the lock page")));
        }
        self.last = Some(page);
        self.count += 1;
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        let (count, all) = (self.count, self.header.stored_pages());
        if self.header.is_image() && count != all {
            return Err(Error::damaged(format!(
                "nonsequential page numbers in snapshot transaction: {count} of {all} pages"
            )));
        }
        Ok(())
    }
}
