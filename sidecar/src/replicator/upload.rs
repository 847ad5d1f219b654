//! From a view of the database to the file that brings the replica up to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use futures::stream;
use jiff::Timestamp;

use super::shared::Shared;
use crate::capture::{Dirty, View};
use crate::digest::{Digest, PageHash};
use crate::ltx::{self, Batch, Header};
use crate::page_table::PageTable;
use crate::replica::{Created, FileId, Level};
use crate::{Error, PageCount, Pgno, Result, Txid};

/// Up to this many bytes of pages are encoded at once and sent from memory. More are streamed.
const IN_MEMORY_BYTES_MAX: usize = 4 << 20;

/// A state of the database, and the stamp that a file ending in it carries.
#[derive(Clone)]
pub struct Image {
    pub view: View,
    pub digest: Digest,
    pub node: u64,
    /// Taken after the capture, so that no commit in the view is younger.
    pub time: Timestamp,
}

/// The pages of a view that differ from a table.
#[derive(Default)]
pub struct Change {
    pub pages: Vec<Pgno>,
    hashes: Vec<PageHash>,
}

impl Change {
    /// Also gives the digest of the whole view. With no table, every page differs.
    pub fn find(
        view: &View,
        dirty: &Dirty,
        table: Option<&PageTable>,
        progress: &AtomicU64,
    ) -> Result<(Self, Digest)> {
        let before = table.map_or(PageCount(0), PageTable::pages);
        let shipped = |page| table.and_then(|table| table.get(page));
        let mut pages = dirty.suspects(before, view.pages(), view.page_size());
        let mut hashes = view.hashes(&pages, progress)?;
        let mut digest = table.map(PageTable::digest).unwrap_or_default();
        let mut kept = 0;
        for at in 0..pages.len() {
            let (page, hash) = (pages[at], hashes[at]);
            if shipped(page) != Some(hash) {
                digest.remove(shipped(page).unwrap_or_default());
                digest.add(hash);
                (pages[kept], hashes[kept]) = (page, hash);
                kept += 1;
            }
        }
        pages.truncate(kept);
        hashes.truncate(kept);
        for dropped in before.pages_above(view.pages(), view.page_size()) {
            digest.remove(shipped(dropped).unwrap_or_default());
        }
        Ok((Self { pages, hashes }, digest))
    }

    pub fn apply(&self, table: &mut PageTable, size: PageCount) {
        table.resize(size);
        self.pages.iter().zip(&self.hashes).for_each(|(&page, &hash)| table.set(page, hash));
    }

    /// Reads some of the pages again. The header already promises their hashes.
    fn read(&self, view: &View, part: std::ops::Range<usize>) -> Result<Vec<u8>> {
        let pages = &self.pages[part.clone()];
        let content = view.read(pages)?;
        // A snapshot has no hashes here: the writer checks its sum against the digest.
        let promised = pages.iter().zip(self.hashes.get(part).unwrap_or_default());
        match promised
            .zip(content.chunks(view.page_size().bytes()))
            .find(|&((&page, &hash), content)| PageHash::of(page, content) != hash)
        {
            Some(((page, _), _)) => {
                Err(Error::damaged(format!("page {page} changed under a read transaction")))
            }
            None => Ok(content),
        }
    }
}

/// A file whose content is fixed, however often it is sent.
pub struct Upload {
    pub level: Level,
    pub header: Header,
    pub change: Arc<Change>,
    body: Body,
}

enum Body {
    Encoded(Bytes),
    Streamed(View),
}

impl Upload {
    pub fn new(level: Level, txid: Txid, image: &Image, change: Change) -> Result<Self> {
        let view = &image.view;
        let header = Header {
            page_size: view.page_size(),
            commit: view.pages(),
            min: if level == Level::SNAPSHOT { Txid::FIRST } else { txid },
            max: txid,
            time: image.time,
            node: image.node,
            digest: Some(image.digest),
        };
        let body = if change.pages.len() * view.page_size().bytes() <= IN_MEMORY_BYTES_MAX {
            Body::Encoded(ltx::encode(
                &header,
                &change.pages,
                &change.read(view, 0..change.pages.len())?,
            )?)
        } else {
            Body::Streamed(view.clone())
        };
        Ok(Self { level, header, change: Arc::new(change), body })
    }

    /// Every page of a state that the replica already has under `txid`.
    pub fn snapshot(txid: Txid, image: &Image) -> Result<Self> {
        let pages = image.view.pages().pages(image.view.page_size()).collect();
        Self::new(Level::SNAPSHOT, txid, image, Change { pages, hashes: Vec::new() })
    }

    pub fn id(&self) -> FileId {
        FileId::of(self.level, &self.header)
    }

    /// Whether it holds a view, and so holds back checkpoints.
    pub fn is_streamed(&self) -> bool {
        matches!(self.body, Body::Streamed(_))
    }

    /// Whether a header that was read back is this file's.
    pub fn is(&self, stored: &Header) -> bool {
        (stored.node, stored.digest) == (self.header.node, self.header.digest)
    }

    pub fn page_bytes(&self) -> u64 {
        self.change.pages.len() as u64 * u64::from(self.header.page_size.get())
    }

    /// One attempt. `progress` counts the bytes of pages read.
    pub async fn create(&self, shared: &Shared, progress: Arc<AtomicU64>) -> Result<Created> {
        let view = match &self.body {
            Body::Encoded(file) => {
                return shared.replica.create(self.level, &self.header, file.clone()).await;
            }
            Body::Streamed(view) => view.clone(),
        };
        let change = self.change.clone();
        let (count, step) = (change.pages.len(), ltx::batch_pages(view.page_size()));
        let jobs = (0..count).step_by(step).map(move |start| {
            let (view, change, progress) = (view.clone(), change.clone(), progress.clone());
            let part = start..count.min(start + step);
            Ok(move || {
                let content = change.read(&view, part.clone())?;
                progress.fetch_add(content.len() as u64, Ordering::Relaxed);
                Batch::encode(view.page_size(), &change.pages[part], &content)
            })
        });
        shared
            .replica
            .create_chunks(self.level, &self.header, ltx::stream(self.header, stream::iter(jobs)))
            .await
    }
}
