//! What an uploader writes to the state folder, and remembers of it.
//!
//! A failure to write is logged and no more. The next start then has to read the replica.

use std::collections::VecDeque;
use std::sync::Arc;

use base::clock::blocking;
use base::paths::{companion, real_path};
use base::{Pgno, Result, Txid, files};
use futures::FutureExt;
use ltx::Header;
use ltx::digest::Digest;
use ltx::page_table::PageTable;

use super::diff::Position;
use super::upload::Upload;
use crate::capture::Attachment;
use crate::settings::Settings;
use crate::state_dir::{AppendBudget, ORIGINS_KEPT, SavedTable};

pub struct Records {
    settings: Arc<Settings>,
    saved: Option<SavedTable>,
    budget: Option<AppendBudget>,
    /// The latest uploads of this copy, oldest first. Any that was not stored may yet be.
    attempts: VecDeque<Attempt>,
}

struct Attempt {
    txid: Txid,
    digest: Digest,
    /// `None` if an earlier process made it.
    captured_in: Option<Attachment>,
}

impl Records {
    pub fn new(settings: &Arc<Settings>) -> Self {
        Self { settings: settings.clone(), saved: None, budget: None, attempts: VecDeque::new() }
    }

    pub async fn load(&mut self) {
        let dir = self.settings.state_dir.clone();
        let (table, origins) = blocking(move || (dir.resume_table(), dir.origins())).await;
        (self.saved, self.budget) =
            table.map_or((None, None), |(saved, budget)| (Some(saved), budget));
        let attempts = origins.iter().map(|it| Attempt {
            txid: it.txid,
            digest: it.digest,
            captured_in: None,
        });
        self.attempts = attempts.collect();
    }

    /// The replica's state after the last upload or restore.
    pub fn saved_table(&self) -> Option<&SavedTable> {
        self.saved.as_ref()
    }

    /// The saved table, if it has the position's TXID and the page size that was hashed last.
    pub fn table_at(&self, position: &Position) -> Option<PageTable> {
        let SavedTable { txid, table } = self.saved.clone()?;
        let fits = table.page_size() == position.hashed.as_ref()?.page_size();
        (fits && Some(txid) == position.txid).then_some(table)
    }

    pub fn note_place(&self) {
        self.settings.place.iter().for_each(|place| self.settings.state_dir.note_place(place));
    }

    fn attempt(&self, file: &Header) -> Option<&Attempt> {
        self.attempts.iter().rfind(|it| (it.txid, Some(it.digest)) == (file.max, file.digest))
    }

    /// Whether this copy has sent that very state under that TXID. The node id cannot tell, since
    /// a clone of the disk has the same.
    pub fn has_attempt(&self, file: &Header) -> bool {
        self.attempt(file).is_some()
    }

    /// `None` unless it shows that an earlier upload was stored.
    pub fn last_attempt(&self) -> Option<Txid> {
        self.attempts.back().map(|it| it.txid).filter(|&txid| txid > Txid::FIRST)
    }

    pub fn has_attempt_at(&self, txid: Txid) -> bool {
        self.attempts.iter().any(|it| it.txid == txid)
    }

    pub fn captured_in(&self, file: &Header) -> Option<Attachment> {
        self.attempt(file)?.captured_in
    }

    /// Called before an upload is first sent, so that a kill leaves no upload without its record.
    pub fn note_attempt(&mut self, upload: &Upload) {
        let origin = upload.origin;
        self.attempts.drain(..self.attempts.len().saturating_sub(ORIGINS_KEPT));
        let captured_in = Some(upload.attachment);
        self.attempts.push_back(Attempt { txid: origin.txid, digest: origin.digest, captured_in });
        self.settings.state_dir.note_origin(origin, upload.header.node);
    }

    /// Puts the last attempt's record on disk, and the commits that it was captured from, which an
    /// application with `synchronous = NORMAL` has not synced. If a power cut took either, the
    /// database would no longer be known to follow from the replica, and might be refused.
    pub fn flush(&self) -> impl Future<Output = Result<()>> + use<> {
        let (db, dir) = (self.settings.db.clone(), self.settings.state_dir.clone());
        let wal = blocking(move || files::flush(&companion(&real_path(&db)?, "-wal")));
        let origins = blocking(move || dir.flush_origins());
        futures::future::join(wal, origins).map(|(wal, origins)| wal.and(origins))
    }

    /// `changed` lists the pages that differ from the table saved last, if the caller knows them.
    pub async fn save_table(&mut self, position: &Position, changed: Option<&[Pgno]>) {
        let Some((txid, table)) = position.txid.zip(position.table.clone()) else { return };
        let is_saved =
            |saved: &SavedTable| (saved.txid, saved.table.digest()) == (txid, table.digest());
        if self.saved.as_ref().is_some_and(is_saved) {
            return;
        }
        let saved = SavedTable { txid, table };
        let previous = self.saved.replace(saved.clone());
        let follows = previous.as_ref().is_some_and(|previous| previous.txid.next() == txid);
        let appended = self.budget.take().zip(changed.filter(|_| follows));
        self.budget = appended.and_then(|(budget, changed)| budget.append(&saved, changed));
        if self.budget.is_none() {
            let dir = self.settings.state_dir.clone();
            let written = blocking(move || dir.save_tables(previous.as_ref(), &saved)).await;
            self.budget =
                written.inspect_err(|error| tracing::warn!(%error, "cannot save local state")).ok();
        }
    }
}
