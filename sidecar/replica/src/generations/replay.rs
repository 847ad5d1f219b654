//! Building a database file from a snapshot and the segments after it.
//!
//! Within an index, offsets and checksums prove that nothing is lost. Nothing says where an index
//! ends, so the loss of its last segment shows only if a transaction is cut in two, or if the
//! database had grown meanwhile. The caller must have SQLite check the rest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use base::sys::fs::FileExt;
use base::{Code, Context, Error, Kind, PageCount, PageSize, Pgno, Result};
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use lz4_flex::frame::FrameDecoder;

use super::names::Position;
use super::plan::{Plan, Stored};
use super::wal::{FRAME_HEADER_BYTES, HEADER_BYTES, Wal};

const DATABASE_MAGIC: &[u8] = b"SQLite format 3\0";
/// A multiple of every page size.
const BATCH_BYTES: usize = 512 << 10;
/// Pages wait in memory up to this much, so that one that is often rewritten is written seldom.
const PENDING_BYTES_MAX: usize = 4 << 20;
/// LZ4 cannot compress further.
const RATIO_MAX: u64 = 256;

pub struct Replay {
    file: Arc<File>,
    /// Of the pages in the file. One that nothing has supplied has the default hash.
    table: PageTable,
    pending: BTreeMap<Pgno, Vec<u8>>,
    /// More than the files can hold, whatever a frame claims.
    pages_max: u64,
    /// After the last commit.
    size: PageCount,
    wal: Option<Wal>,
    /// Where the next frame starts, and where the one after the last commit does.
    reached: Position,
    committed: Position,
    /// Where the last index ended, until the first commit after that.
    restarted_at: Option<Position>,
    /// Frames from here on are left out.
    pub limit: Option<Position>,
}

impl Replay {
    /// Fills the empty `file` from the plan's snapshot.
    pub fn start(plan: &Plan, snapshot: impl Read, file: Arc<File>) -> Result<Self> {
        let (mut content, mut batch) = (Content::new(snapshot), vec![0; BATCH_BYTES]);
        let in_file = |error: Error| error.during(&plan.snapshot.key);
        let mut length = content.fill(&mut batch).map_err(in_file)?;
        let page_size = page_size(&batch).map_err(in_file)?;
        let mut table = PageTable::new(page_size);
        while length > 0 {
            if !length.is_multiple_of(page_size.bytes()) {
                return Err(in_file(Error::damaged("it ends in the middle of a page")));
            }
            let before = table.pages();
            write(&file, &batch[..length], before.bytes(page_size))?;
            table.resize(PageCount(before.0.saturating_add((length / page_size.bytes()) as u32)));
            let pages = (before.0..table.pages().0).filter_map(|index| Pgno::new(index + 1));
            let hashes: Vec<_> = (pages.zip(batch.chunks(page_size.bytes())))
                .filter(|&(page, _)| page != page_size.lock_page())
                .map(|(page, content)| (page, PageHash::of(page, content)))
                .collect();
            table.set_all(&hashes);
            length = content.fill(&mut batch).map_err(in_file)?;
        }
        Ok(Self {
            file,
            size: table.pages(),
            table,
            pending: BTreeMap::new(),
            pages_max: plan.bytes().saturating_mul(RATIO_MAX) / u64::from(page_size.get()),
            wal: None,
            reached: plan.snapshot.at,
            committed: plan.snapshot.at,
            restarted_at: None,
            limit: None,
        })
    }

    /// The first bytes of a snapshot, which are the database's header.
    pub fn header_of(snapshot: impl Read) -> Result<[u8; 100]> {
        let mut header = [0; 100];
        Content::new(snapshot).fill(&mut header)?;
        page_size(&header).map(|_| header)
    }

    /// Where the segment after this one starts, unless the WAL restarts.
    pub fn end_of(segment: &Stored, stored: impl Read) -> Result<Position> {
        let (mut content, mut batch, mut end) =
            (Content::new(stored), vec![0; BATCH_BYTES], segment.at);
        while let length @ 1.. = content.fill(&mut batch)? {
            end.offset = end.offset.saturating_add(length as u64);
        }
        Ok(end)
    }

    /// Applies the plan's next segment.
    pub fn apply(&mut self, plan: &Plan, segment: &Stored, stored: impl Read) -> Result<()> {
        self.check_next(plan, segment.at)?;
        if segment.at.index > self.reached.index {
            (self.restarted_at, self.wal) = (Some(self.reached), None);
            (self.reached, self.committed) = (segment.at, segment.at);
        }
        self.read_frames(plan, Content::new(stored)).map_err(|error| match error.code {
            None if error.kind == Kind::Damaged => {
                Error { hint: plan.way_back(segment.at), ..error.during(&segment.key) }
            }
            Some(Code::ReplicaHasGap) => error,
            _ => error.during(&segment.key),
        })
    }

    /// Fails if something is lost between the frames so far and a segment that starts at `next`.
    pub fn check_next(&self, plan: &Plan, next: Position) -> Result<()> {
        let Self { reached, .. } = *self;
        if next == reached {
            return Ok(());
        }
        if next.index <= reached.index {
            return Err(
                plan.lost(reached, &format!("is not in the replica, which has {next} next"))
            );
        }
        let restart = Position::start_of(reached.index + 1);
        match self.unfinished() {
            Some(_) => Err(plan.lost(reached, "is lost: the one before ends within a transaction")),
            None if next != restart => Err(plan.lost(restart, "is not in the replica")),
            None => Ok(()),
        }
    }

    /// Where the last transaction starts, if its commit has not been seen. The file then has part of
    /// it, and only another replay with that [`Self::limit`] gives a state.
    pub fn unfinished(&self) -> Option<Position> {
        (self.committed < self.reached && self.limit.is_none_or(|limit| self.committed < limit))
            .then_some(self.committed)
    }

    /// Brings the file up to the last commit, and returns its table.
    pub fn settle(&mut self) -> Result<&PageTable> {
        self.flush()?;
        let page_size = self.table.page_size();
        self.table.resize(self.size);
        self.file.set_len(self.size.bytes(page_size)).during(|| "size the restored database")?;
        let mut content = vec![0; page_size.bytes()];
        // A free page may never have been written.
        for page in self.table.page_numbers() {
            if !self.has(page) {
                let read = self.file.read_exact_at(&mut content, page_size.offset_of(page));
                read.during(|| "read the restored database")?;
                self.table.set(page, PageHash::of(page, &content));
            }
        }
        Ok(&self.table)
    }

    fn read_frames(&mut self, plan: &Plan, mut content: Content<impl Read>) -> Result<()> {
        let page_size = self.table.page_size();
        let mut wal = match self.wal.take() {
            Some(wal) => wal,
            None => {
                let mut header = [0; HEADER_BYTES];
                content.fill(&mut header)?;
                self.reached.offset = HEADER_BYTES as u64;
                self.committed = self.reached;
                Wal::start(&header, page_size)?
            }
        };
        let mut frame = vec![0; FRAME_HEADER_BYTES + page_size.bytes()];
        while let length @ 1.. = content.fill(&mut frame)? {
            if length < frame.len() {
                return Err(Error::damaged("it ends in the middle of a frame"));
            }
            let (page, commit) = wal.next(&frame)?;
            let highest = page.get().max(commit.unwrap_or_default().0);
            if u64::from(highest) > self.pages_max {
                return Err(Error::damaged(format!("the replica cannot hold {highest} pages")));
            }
            let is_wanted = self.limit.is_none_or(|limit| self.reached < limit);
            self.reached.offset += length as u64;
            if is_wanted {
                self.put(page, &frame[FRAME_HEADER_BYTES..])?;
                commit.map_or(Ok(()), |size| self.commit(plan, size))?;
            }
        }
        self.wal = Some(wal);
        Ok(())
    }

    fn put(&mut self, page: Pgno, content: &[u8]) -> Result<()> {
        if self.pending.len() * content.len() >= PENDING_BYTES_MAX {
            self.flush()?;
        }
        content.clone_into(self.pending.entry(page).or_default());
        Ok(())
    }

    fn commit(&mut self, plan: &Plan, size: PageCount) -> Result<()> {
        if let Some(end) = self.restarted_at.take() {
            let mut added = size.pages_above(self.size, self.table.page_size());
            if let Some(page) = added.find(|&page| !self.has(page)) {
                return Err(plan.lost(end, &format!("is lost: no other file has page {page}")));
            }
        }
        if size < self.table.pages() {
            self.table.resize(size);
        }
        while self.pending.last_key_value().is_some_and(|(&page, _)| !size.holds(page)) {
            self.pending.pop_last();
        }
        (self.size, self.committed) = (size, self.reached);
        Ok(())
    }

    fn has(&self, page: Pgno) -> bool {
        self.pending.contains_key(&page)
            || self.table.get(page).is_some_and(|it| it != PageHash::default())
    }

    fn flush(&mut self) -> Result<()> {
        let size = self.table.page_size();
        self.pending.remove(&size.lock_page());
        let pages: Vec<_> = std::mem::take(&mut self.pending).into_iter().collect();
        for run in pages.chunk_by(|a, b| a.0.get() + 1 == b.0.get()) {
            let content: Vec<_> = run.iter().map(|(_, content)| &content[..]).collect();
            write(&self.file, &content.concat(), size.offset_of(run[0].0))?;
            run.iter()
                .for_each(|(page, content)| self.table.set(*page, PageHash::of(*page, content)));
        }
        Ok(())
    }
}

fn write(file: &File, content: &[u8], offset: u64) -> Result<()> {
    file.write_all_at(content, offset).during(|| "write the restored database")
}

fn page_size(header: &[u8]) -> Result<PageSize> {
    let size = match u16::from_be_bytes([header[16], header[17]]) {
        1 => 65536,
        size => size.into(),
    };
    let size = PageSize::new(size).filter(|_| header.starts_with(DATABASE_MAGIC));
    size.ok_or_else(|| Error::damaged("it does not hold a SQLite database"))
}

/// What a file holds. It is one LZ4 frame, whose checksum is verified at its end.
struct Content<R: Read> {
    decoder: FrameDecoder<R>,
    has_begun: bool,
    has_ended: bool,
}

impl<R: Read> Content<R> {
    fn new(stored: R) -> Self {
        Self { decoder: FrameDecoder::new(stored), has_begun: false, has_ended: false }
    }

    /// Fills the buffer, or as much of it as there is content left.
    fn fill(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut length = 0;
        while length < buffer.len() && !self.has_ended {
            let more = self.decoder.read(&mut buffer[length..]).map_err(unreadable)?;
            if more == 0 && !self.has_begun {
                return Err(Error::damaged("it is empty"));
            }
            if more == 0 && self.decoder.get_mut().read(&mut [0])? > 0 {
                return Err(Error::damaged("it goes on after its LZ4 frame"));
            }
            (length, self.has_begun, self.has_ended) = (length + more, true, more == 0);
        }
        Ok(length)
    }
}

/// An error of the store passes through the decoder as it is.
fn unreadable(error: io::Error) -> Error {
    let damaged =
        |error| Error::damaged(format!("its LZ4 frame is damaged or cut short ({error})"));
    error.downcast().unwrap_or_else(damaged)
}
