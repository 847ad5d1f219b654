//! From captured pages to the LTX file that holds them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use base::{Error, Pgno, Result, Txid};
use bytes::Bytes;
use futures::stream;
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use ltx::{self, Batch, Header};
use replica::{Created, FileId, Level, Replica};
use store::Pace;

use crate::budget::{Budget, Share};
use crate::capture::{Attachment, Capture, Captured, Retained};
use crate::db_header::Counters;
use crate::state_dir::{Event, Origin};

/// Up to this many bytes of pages are encoded at once and sent from memory. More are streamed.
const IN_MEMORY_BYTES_MAX: u64 = 4 << 20;

/// Some or all of the pages of one state of the database.
#[derive(Clone)]
pub struct Image {
    content: Arc<Retained>,
    /// Of the whole state.
    table: PageTable,
    node: u64,
    attachment: Attachment,
    origin: Origin,
}

impl Image {
    pub(super) fn new(
        capture: &Capture,
        captured: &Captured,
        pages: Arc<[Pgno]>,
        table: &PageTable,
    ) -> Result<Self> {
        let Captured { ref view, time, attachment, node, file, wal, .. } = *captured;
        let counters = Counters::of(&view.read(&[Pgno::FIRST])?, view.pages());
        let (event, txid, digest) = (Event::Captured, Txid::FIRST, table.digest());
        let origin = Origin { event, txid, digest, time, file, counters, wal, ..Origin::NONE };
        Ok(Self {
            content: capture.retain(captured, pages),
            table: table.clone(),
            node,
            attachment,
            origin,
        })
    }

    /// Reads pages again, and checks them against the hashes that the header's digest promises.
    fn read(&self, pages: &[Pgno]) -> Result<Vec<u8>> {
        let content = self.content.read(pages)?;
        let mut found = pages.iter().zip(content.chunks(self.table.page_size().bytes()));
        match found
            .find(|&(&page, content)| self.table.get(page) != Some(PageHash::of(page, content)))
        {
            Some((page, _)) => {
                Err(Error::damaged(format!("page {page} changed under a read transaction")))
            }
            None => Ok(content),
        }
    }
}

/// A file whose content is fixed, however often it is sent.
pub struct Upload {
    level: Level,
    pub header: Header,
    pub pages: Arc<[Pgno]>,
    /// Of the state that the file leads to.
    pub table: PageTable,
    pub attachment: Attachment,
    pub origin: Origin,
    body: Body,
}

enum Body {
    Encoded { file: Bytes, _share: Option<Share> },
    Streamed(Box<Image>),
}

impl Upload {
    /// A small file is encoded here, so this may take a few milliseconds.
    pub fn new(level: Level, txid: Txid, image: Image, budget: &Budget) -> Result<Self> {
        let Image { table, node, attachment, origin, .. } = image.clone();
        let header = Header {
            page_size: table.page_size(),
            commit: table.pages(),
            min: if level == Level::SNAPSHOT { Txid::FIRST } else { txid },
            max: txid,
            time: origin.time,
            node,
            digest: Some(table.digest()),
        };
        let (pages, bytes) = (image.content.pages.clone(), image.content.bytes());
        // Many databases upload all their pages at once when a daemon starts.
        let is_whole = pages.len() as u64 == header.stored_pages();
        let share = is_whole.then(|| budget.image(bytes)).flatten();
        let body = if bytes <= IN_MEMORY_BYTES_MAX && (!is_whole || share.is_some()) {
            Body::Encoded {
                file: ltx::encode(&header, &pages, &image.read(&pages)?)?,
                _share: share,
            }
        } else {
            Body::Streamed(Box::new(image))
        };
        Ok(Self {
            level,
            header,
            pages,
            table,
            attachment,
            origin: Origin { txid, ..origin },
            body,
        })
    }

    pub fn id(&self) -> FileId {
        FileId::of(self.level, &self.header)
    }

    /// Whether it reads the database as it is sent, which holds back checkpoints.
    pub fn is_streamed(&self) -> bool {
        matches!(self.body, Body::Streamed(_))
    }

    /// Whether a header that was read back is this file's.
    pub fn is(&self, stored: &Header) -> bool {
        (stored.node, stored.digest) == (self.header.node, self.header.digest)
    }

    pub fn page_bytes(&self) -> u64 {
        self.pages.len() as u64 * u64::from(self.header.page_size.get())
    }

    /// Sends the file once. `progress` counts the bytes of pages read.
    pub async fn create(&self, replica: &Replica, progress: Arc<AtomicU64>) -> Result<Created> {
        let image = match &self.body {
            Body::Encoded { file, .. } => {
                return replica.create(self.level, &self.header, file.clone()).await;
            }
            Body::Streamed(image) => image.clone(),
        };
        let (count, size) = (self.pages.len(), self.header.page_size);
        let step = ltx::batch_pages(size);
        let jobs = (0..count).step_by(step).map(move |start| {
            let (image, progress) = (image.clone(), progress.clone());
            Ok(move || {
                let pages = &image.content.pages[start..count.min(start + step)];
                let content = image.read(pages)?;
                progress.fetch_add(content.len() as u64, Ordering::Relaxed);
                Batch::encode(size, pages, &content)
            })
        });
        let file = replica::encode_stream(self.header, stream::iter(jobs));
        replica.create_chunks(self.level, &self.header, file, Pace::Fast).await
    }
}
