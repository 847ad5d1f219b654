//! From a view of the database to the file that brings the replica up to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use base::{Error, Pgno, Result, Txid};
use bytes::Bytes;
use futures::stream;
use jiff::Timestamp;
use ltx::digest::PageHash;
use ltx::page_table::PageTable;
use ltx::{self, Batch, Header};
use replica::{Created, FileId, Level};
use store::Pace;

use super::budget::Share;
use super::shared::Shared;
use crate::capture::{Dirty, View};

/// Up to this many bytes of pages are encoded at once and sent from memory. More are streamed.
const IN_MEMORY_BYTES_MAX: usize = 4 << 20;

/// A state of the database, and the stamp that a file ending in it carries.
#[derive(Clone)]
pub struct Image {
    pub view: View,
    pub table: PageTable,
    pub node: u64,
    /// Taken after the capture, so that no commit in the view is younger.
    pub time: Timestamp,
}

/// A state of the database as its table, and the pages in which it differs from an earlier one.
pub struct Change {
    pub pages: Vec<Pgno>,
    pub table: PageTable,
}

impl Change {
    /// With no earlier table, every page differs.
    pub fn find(
        view: &View,
        dirty: &Dirty,
        earlier: Option<&PageTable>,
        progress: &AtomicU64,
    ) -> Result<Self> {
        let mut table = earlier.cloned().unwrap_or_else(|| PageTable::new(view.page_size()));
        let suspects = dirty.suspects(table.pages(), view.pages(), view.page_size());
        table.resize(view.pages());
        let mut pages = Vec::new();
        view.hash_each(suspects, progress, |page, hash| {
            if earlier.and_then(|earlier| earlier.get(page)) != Some(hash) {
                table.set(page, hash);
                pages.push(page);
            }
        })?;
        Ok(Self { pages, table })
    }

    /// Reads some of the pages again. The header already promises their hashes.
    fn read(&self, view: &View, part: std::ops::Range<usize>) -> Result<Vec<u8>> {
        let pages = &self.pages[part];
        let content = view.read(pages)?;
        let mut found = pages.iter().zip(content.chunks(view.page_size().bytes()));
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
    pub level: Level,
    pub header: Header,
    pub change: Arc<Change>,
    body: Body,
}

enum Body {
    Encoded { file: Bytes, _share: Option<Share> },
    Streamed(View),
}

impl Upload {
    pub fn new(
        level: Level,
        txid: Txid,
        image: &Image,
        change: Change,
        shared: &Shared,
    ) -> Result<Self> {
        let view = &image.view;
        let header = Header {
            page_size: view.page_size(),
            commit: view.pages(),
            min: if level == Level::SNAPSHOT { Txid::FIRST } else { txid },
            max: txid,
            time: image.time,
            node: image.node,
            digest: Some(image.table.digest()),
        };
        let bytes = change.pages.len() * view.page_size().bytes();
        let is_whole = change.pages.len() == view.pages().0 as usize;
        // Without create-only writes a stream cannot be given up, and would pin the WAL in an outage.
        let needs_share = is_whole && shared.replica.store.has_create_only();
        let share = needs_share.then(|| shared.settings.budget.image(bytes)).flatten();
        let body = if bytes <= IN_MEMORY_BYTES_MAX && (!needs_share || share.is_some()) {
            let content = change.read(view, 0..change.pages.len())?;
            Body::Encoded { file: ltx::encode(&header, &change.pages, &content)?, _share: share }
        } else {
            Body::Streamed(view.clone())
        };
        Ok(Self { level, header, change: Arc::new(change), body })
    }

    /// Every page of a state that the replica already has under `txid`.
    pub fn snapshot(txid: Txid, image: &Image, shared: &Shared) -> Result<Self> {
        let pages = image.view.pages().pages(image.view.page_size()).collect();
        Self::new(
            Level::SNAPSHOT,
            txid,
            image,
            Change { pages, table: image.table.clone() },
            shared,
        )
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
            Body::Encoded { file, .. } => {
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
        let file = replica::encode_stream(self.header, stream::iter(jobs));
        shared.replica.create_chunks(self.level, &self.header, file, Pace::Fast).await
    }
}
