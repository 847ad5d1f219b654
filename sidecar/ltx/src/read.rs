//! Reading a file: it is cut into pieces in order, and the pieces are decoded on any thread.

use base::{Error, Pgno, Result};
use bytes::{Buf, Bytes};

use super::record::{self, Record};
use super::{CHECKSUM_FLAG, Crc, Header, PageOrder, TRAILER_BYTES, batch_pages, new_crc};

/// A page's number, offset and length, each as a varint.
const INDEX_ENTRY_BYTES_MAX: u64 = 30;

/// Cuts a file of known size into [`Piece`]s, from chunks of any length. It does no I/O.
pub struct Reader {
    input: Input,
    /// `None` until the header is read.
    order: Option<PageOrder>,
    part: Part,
    /// The header's bytes, which the first piece adds to the checksum.
    lead: Bytes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Records,
    Index { length: u64 },
    Done,
}

impl Reader {
    pub fn new(size: u64) -> Self {
        let input = Input { chunk: Bytes::new(), carry: Vec::new(), left: size };
        Self { input, order: None, part: Part::Records, lead: Bytes::new() }
    }

    /// Supplies the next bytes of the file, after [`Self::piece`] has answered `None`.
    pub fn feed(&mut self, chunk: Bytes) {
        assert!(self.input.chunk.is_empty(), "the previous chunk is not used up");
        self.input.chunk = chunk;
    }

    pub fn is_done(&self) -> bool {
        self.part == Part::Done
    }

    /// The next piece, or `None` if the file is done or more of it is needed.
    pub fn piece(&mut self) -> Result<Option<Piece>> {
        let order = match &mut self.order {
            Some(order) => order,
            None => {
                let Some(lead) = self.input.take(|_| Ok(Header::BYTES))? else { return Ok(None) };
                self.lead = lead;
                self.order.insert(PageOrder::new(Header::parse(&self.lead)?))
            }
        };
        let header = order.header;

        let mut records = Vec::new();
        let mut trail = Vec::new();
        while self.part == Part::Records && records.len() < batch_pages(header.page_size) {
            let measure = |bytes: &[u8]| record::measure(bytes, header.page_size);
            let Some(bytes) = self.input.take(measure)? else { break };
            if let Some(record) = Record::new(bytes.clone()) {
                order.add(record.page)?;
                records.push(record);
                continue;
            }
            order.finish()?;
            let length = self.input.left.saturating_sub(TRAILER_BYTES as u64);
            if !(1..=order.count * INDEX_ENTRY_BYTES_MAX + 1).contains(&length) {
                return Err(Error::damaged("the file's size does not fit its pages"));
            }
            trail.push(bytes);
            self.part = Part::Index { length };
        }

        let mut checksum = None;
        if let Part::Index { length } = self.part {
            trail.extend(self.input.take_until_left(TRAILER_BYTES as u64));
            if self.input.left == TRAILER_BYTES as u64
                && let Some(mut trailer) = self.input.take(|_| Ok(TRAILER_BYTES))?
            {
                let mut covered = trailer.split_to(16);
                trail.push(covered.clone());
                if covered.get_u64() != length {
                    return Err(Error::damaged("file checksum mismatch: the trailer is misplaced"));
                }
                checksum = Some(trailer.get_u64());
                self.part = Part::Done;
            }
        }
        if records.is_empty() && trail.is_empty() {
            return Ok(None);
        }
        Ok(Some(Piece { header, records, lead: std::mem::take(&mut self.lead), trail, checksum }))
    }
}

/// Hands out whole headers, records and trailers, copying only those that straddle two chunks.
struct Input {
    chunk: Bytes,
    /// The start of a unit that the previous chunk ended in.
    carry: Vec<u8>,
    /// The bytes of the file that are not yet handed out.
    left: u64,
}

impl Input {
    /// `measure` gives the length of the unit, or a lower bound of it, from its first bytes.
    fn take(&mut self, measure: impl Fn(&[u8]) -> Result<usize>) -> Result<Option<Bytes>> {
        loop {
            let straddles = !self.carry.is_empty();
            let known = if straddles { &self.carry[..] } else { &self.chunk[..] };
            let length = measure(known)?;
            if length as u64 > self.left {
                return Err(Error::damaged("the file is cut short"));
            }
            if length <= known.len() {
                self.left -= length as u64;
                let carried = std::mem::take(&mut self.carry);
                return Ok(Some(if straddles {
                    carried.into()
                } else {
                    self.chunk.split_to(length)
                }));
            }
            if self.chunk.is_empty() {
                return Ok(None);
            }
            let moved = self.chunk.len().min(length - self.carry.len());
            self.carry.extend_from_slice(&self.chunk.split_to(moved));
        }
    }

    /// As much of the chunk as lies before the file's last `left` bytes.
    fn take_until_left(&mut self, left: u64) -> Option<Bytes> {
        let length = (self.chunk.len() as u64).min(self.left - left);
        self.left -= length;
        (length > 0).then(|| self.chunk.split_to(length as usize))
    }
}

/// A part of a file: at most [`batch_pages`] records, with any header, index or trailer next to them.
pub struct Piece {
    pub header: Header,
    pub records: Vec<Record>,
    lead: Bytes,
    trail: Vec<Bytes>,
    /// The file checksum, on the last piece.
    checksum: Option<u64>,
}

/// What a piece adds to its file's [`Checksum`].
pub struct Decoded {
    crc: Crc,
    checksum: Option<u64>,
}

impl Piece {
    /// The content of the records, end to end. It may be damaged, until the [`Checksum`] passes.
    pub fn decode(&self) -> Result<(Vec<u8>, Decoded)> {
        let size = self.header.page_size.bytes();
        let mut content = vec![0; self.records.len() * size];
        let mut crc = new_crc();
        crc.update(&self.lead);
        for (record, page) in self.records.iter().zip(content.chunks_exact_mut(size)) {
            record.expand(page, &mut crc)?;
        }
        for bytes in &self.trail {
            crc.update(bytes);
        }
        Ok((content, Decoded { crc, checksum: self.checksum }))
    }
}

/// Takes the pieces of a file in order, and checks its checksum at the last. Then it starts over.
#[derive(Default)]
pub struct Checksum(Option<Crc>);

impl Checksum {
    pub fn add(&mut self, piece: Decoded) -> Result<()> {
        let crc = self.0.take().map_or(piece.crc, |mut crc| {
            crc.combine(&piece.crc);
            crc
        });
        match piece.checksum {
            None => self.0 = Some(crc),
            Some(stored) if stored == crc.finalize() | CHECKSUM_FLAG => {}
            Some(_) => return Err(Error::damaged("file checksum mismatch")),
        }
        Ok(())
    }
}

/// A whole file, on this thread: its header, its pages, and their content end to end.
pub fn decode(file: Bytes) -> Result<(Header, Vec<Pgno>, Vec<u8>)> {
    let header = Header::parse(&file)?;
    let mut reader = Reader::new(file.len() as u64);
    reader.feed(file);
    let (mut pages, mut content, mut checksum) = (Vec::new(), Vec::new(), Checksum::default());
    while let Some(piece) = reader.piece()? {
        let (bytes, decoded) = piece.decode()?;
        checksum.add(decoded)?;
        pages.extend(piece.records.iter().map(|record| record.page));
        content.extend(bytes);
    }
    Ok((header, pages, content))
}
