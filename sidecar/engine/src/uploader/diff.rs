//! Capturing the database, and finding the pages that the replica lacks.

use std::sync::Arc;

use base::clock::IN_PLACE_BYTES_MAX;
use base::{PageSize, Pgno, Result, Txid};
use ltx::digest::Digest;
use ltx::page_table::PageTable;
use replica::Level;

use super::destination::Destination;
use super::upload::{Image, Upload};
use crate::admission::{Admitted, check_page_size};
use crate::capture::{Attachment, Capture, Captured};

/// Where the replica stands.
#[derive(Clone, Default)]
pub struct Position {
    /// The highest TXID that has been used.
    pub txid: Option<Txid>,
    pub page_size: Option<PageSize>,
    /// The digest in the header of that TXID's file. Litestream's files have none.
    pub digest: Option<Digest>,
    /// The replica's pages at that TXID. Without it, every page is uploaded.
    pub table: Option<PageTable>,
    /// The database's pages when they were last hashed, if that is not `table`.
    pub hashed: Option<PageTable>,
    /// The attachment whose database was admitted. `None` under a lease, where any is.
    pub admitted: Option<Attachment>,
    /// Another replica has been sent a later state than this one's newest.
    pub is_outdated: bool,
}

impl Position {
    pub fn admit(&mut self, admitted: Admitted, newest: Option<Txid>) {
        self.table = admitted.replica_table.filter(|_| self.txid == newest);
        self.hashed = Some(admitted.hashed);
        self.admitted = Some(admitted.attachment);
        self.is_outdated = admitted.is_outdated;
    }

    pub fn after(self, stored: &Upload) -> Self {
        Self {
            txid: Some(stored.header.max),
            page_size: Some(stored.header.page_size),
            digest: stored.header.digest,
            table: Some(stored.table.clone()),
            hashed: None,
            admitted: self.admitted,
            is_outdated: false,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Wanted {
    /// Upload a file even if no page has changed.
    pub new_txid: bool,
    pub image: bool,
}

pub struct Diff {
    /// The same position, with what the hashing has taught.
    pub position: Position,
    pub upload: Option<Upload>,
    pub image: Option<Image>,
}

/// `None` if the database has been attached again, and must first be admitted.
pub async fn find(
    capture: &Arc<Capture>,
    destination: &Arc<Destination>,
    last: Position,
    wanted: Wanted,
) -> Result<Option<Diff>> {
    let subscriber = &destination.subscriber;
    // A few pages are hashed sooner than a thread wakes. They may be many by the time of the capture.
    let is_light = |bytes| bytes <= IN_PLACE_BYTES_MAX as u64;
    let looks_light =
        last.hashed.is_none() && capture.bytes_to_hash(subscriber).is_some_and(is_light);
    let found = match looks_light.then(|| capture.take(subscriber)).transpose()? {
        Some(captured) if is_light(suspect_bytes(&captured, &last)) => {
            compare(capture, destination, captured, last, wanted)
        }
        captured => {
            let destination = destination.clone();
            let work = move |capture: &Capture| {
                let captured =
                    captured.map_or_else(|| capture.take(&destination.subscriber), Ok)?;
                compare(capture, &destination, captured, last, wanted)
            };
            capture.off_thread(work).await
        }
    };
    found.inspect_err(|_| subscriber.suspect_all())
}

fn suspect_bytes(captured: &Captured, last: &Position) -> u64 {
    let before = last.table.as_ref().map(PageTable::pages).unwrap_or_default();
    captured.dirty.count(before, captured.view.pages()) * u64::from(captured.view.page_size().get())
}

fn compare(
    capture: &Capture,
    destination: &Destination,
    captured: Captured,
    mut position: Position,
    wanted: Wanted,
) -> Result<Option<Diff>> {
    if position.admitted.is_some_and(|admitted| admitted != captured.attachment) {
        return Ok(None);
    }
    let (view, size) = (&captured.view, captured.view.page_size());
    check_page_size(size, position.page_size)?;

    let hashed = position.hashed.take().filter(|table| table.page_size() == size);
    let earlier = hashed.as_ref().or(position.table.as_ref());
    let (table, written) = view.rehash(earlier, &captured.dirty, &destination.status().progress)?;
    let all = || table.pages().pages(size).collect::<Arc<[Pgno]>>();
    let pages = match &position.table {
        Some(_) if hashed.is_none() => written.into(),
        Some(replica) => table.differing_from(replica).collect(),
        None if position.digest == Some(table.digest()) => {
            position.table = Some(table.clone());
            Arc::default()
        }
        None => all(),
    };
    let differs = position.table.as_ref().map(PageTable::digest) != Some(table.digest());
    position.hashed = differs.then(|| table.clone());

    let image_of = |pages| Image::new(capture, &captured, pages, &table);
    let level = if position.txid.is_some() { Level::ZERO } else { Level::SNAPSHOT };
    // Commits may have led back to this replica's state, through one that another replica was sent.
    // Without a file of a later time, that one would pass for the newest.
    position.is_outdated |= capture.has_several_replicas() && !captured.dirty.is_empty();
    let upload = (differs || wanted.new_txid || position.is_outdated)
        .then(|| destination.prepare(level, Txid::after(position.txid), image_of(pages)?))
        .transpose()?;
    let image = wanted.image.then(|| image_of(all())).transpose()?;
    Ok(Some(Diff { position, upload, image }))
}
