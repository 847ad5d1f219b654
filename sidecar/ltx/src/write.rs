//! Writing a file: batches are made on any thread, and appended in order.

use base::{Error, PageSize, Pgno, Result};
use bytes::{BufMut, Bytes};

use super::record::{self, Record};
use super::{CHECKSUM_FLAG, Crc, END_MARKER, Header, PageOrder, new_crc};
use crate::digest::{Digest, PageHash};

/// The records of some ascending pages, ready to be appended to a file.
pub struct Batch {
    page_size: PageSize,
    bytes: Vec<u8>,
    /// Each page, and the length of its record.
    lengths: Vec<(Pgno, usize)>,
    crc: Crc,
    digest: Digest,
}

impl Batch {
    /// `content` holds the pages end to end.
    pub fn encode(page_size: PageSize, pages: &[Pgno], content: &[u8]) -> Result<Self> {
        Self::new(page_size, content.len(), new_crc()).compress(pages, content)
    }

    /// Takes records from other files without compressing them again, unless they are frames.
    pub fn reuse(page_size: PageSize, records: &[Record]) -> Result<Self> {
        let bytes = records.iter().map(|record| record.bytes.len()).sum();
        let mut batch = Self::new(page_size, bytes, new_crc());
        let mut content = vec![0; page_size.bytes()];
        for record in records {
            if record.is_block() {
                record.expand(&mut content, &mut batch.crc)?;
                batch.bytes.put_slice(&record.bytes);
                batch.add_page(record.page, &content, record.bytes.len());
            } else {
                record.expand(&mut content, &mut new_crc())?;
                batch = batch.compress(&[record.page], &content)?;
            }
        }
        Ok(batch)
    }

    fn new(page_size: PageSize, capacity: usize, crc: Crc) -> Self {
        let bytes = Vec::with_capacity(capacity);
        Self { page_size, bytes, lengths: Vec::new(), crc, digest: Digest::default() }
    }

    fn compress(mut self, pages: &[Pgno], content: &[u8]) -> Result<Self> {
        let (count, bytes, size) = (pages.len(), content.len(), self.page_size);
        if count * size.bytes() != bytes {
            return Err(Error::failed(format!("{bytes} bytes are not {count} pages of {size}")));
        }
        let mut scratch = Vec::new();
        for (&page, content) in pages.iter().zip(content.chunks_exact(size.bytes())) {
            let start = self.bytes.len();
            record::compress(page, content, &mut scratch, &mut self.bytes, &mut self.crc);
            self.add_page(page, content, self.bytes.len() - start);
        }
        Ok(self)
    }

    fn add_page(&mut self, page: Pgno, content: &[u8], length: usize) {
        self.lengths.push((page, length));
        self.digest.add(PageHash::of(page, content));
    }
}

/// Puts a file together, and refuses to finish one that a reader would refuse.
pub struct Writer {
    order: PageOrder,
    offset: u64,
    index: Vec<u8>,
    crc: Crc,
    digest: Digest,
}

impl Writer {
    /// The writer, and the first bytes of the file.
    pub fn start(header: &Header) -> Result<(Self, Bytes)> {
        let bytes = header.to_bytes();
        let order = PageOrder::new(Header::parse(&bytes)?);
        let mut crc = new_crc();
        crc.update(&bytes);
        let (offset, digest) = (bytes.len() as u64, Digest::default());
        Ok((Self { order, offset, index: Vec::new(), crc, digest }, bytes.into()))
    }

    /// The next bytes of the file.
    pub fn append(&mut self, batch: Batch) -> Result<Bytes> {
        self.index(&batch)?;
        self.crc.combine(&batch.crc);
        Ok(batch.bytes.into())
    }

    /// The last bytes of the file.
    pub fn finish(mut self) -> Result<Bytes> {
        self.order.finish()?;
        if self.order.header.is_image() {
            self.order.header.check_digest(self.digest)?;
        }
        self.index.put_u8(0);
        let index_bytes = self.index.len() as u64;
        let mut tail = self.index;
        tail.splice(..0, END_MARKER);
        tail.put_u64(index_bytes);
        tail.put_u64(0); // database checksum after the file
        self.crc.update(&tail);
        tail.put_u64(self.crc.finalize() | CHECKSUM_FLAG);
        Ok(tail.into())
    }

    fn index(&mut self, batch: &Batch) -> Result<()> {
        if batch.page_size != self.order.header.page_size {
            return Err(Error::failed("a batch and its file have mismatched page sizes"));
        }
        for &(page, length) in &batch.lengths {
            self.order.add(page)?;
            for number in [page.get().into(), self.offset, length as u64] {
                put_varint(&mut self.index, number);
            }
            self.offset += length as u64;
        }
        self.digest.add(PageHash(batch.digest.0));
        Ok(())
    }
}

fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// A whole file, on this thread. `content` holds the ascending `pages` end to end.
pub fn encode(header: &Header, pages: &[Pgno], content: &[u8]) -> Result<Bytes> {
    let (mut writer, start) = Writer::start(header)?;
    // Combining two CRCs is slower than summing a few pages, so the batch continues the file's CRC.
    let mut batch = Batch::new(header.page_size, content.len() + 256, writer.crc);
    batch.bytes.put_slice(&start);
    let mut batch = batch.compress(pages, content)?;
    writer.index(&batch)?;
    writer.crc = batch.crc;
    batch.bytes.put_slice(&writer.finish()?);
    batch.bytes.shrink_to_fit();
    Ok(batch.bytes.into())
}
