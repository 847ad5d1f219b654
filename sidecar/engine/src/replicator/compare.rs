//! Capturing the database, and deciding what the replica lacks of it.

use std::sync::Arc;

use base::clock::IN_PLACE_BYTES_MAX;
use base::{Code, Error, PageSize, Result};
use jiff::Timestamp;
use ltx::page_table::PageTable;
use replica::FileId;

use super::shared::{Attached, Shared};
use super::tie::Tie;
use super::upload::{Change, Image, Upload};
use crate::capture::{Dirty, View};

/// The database at one moment.
struct Taken {
    view: View,
    time: Timestamp,
    node: u64,
    attaches: u64,
}

/// What a capture found.
pub struct Found {
    pub image: Image,
    pub step: Step,
    pub attaches: u64,
}

pub enum Step {
    Nothing,
    /// The replica's newest file has the database's digest, so this is its table.
    Recognise(Change),
    Send(Upload),
}

/// What a capture is compared with.
pub struct Against {
    pub tie: Tie,
    pub table: Option<PageTable>,
    pub dirty: Dirty,
    pub checked: Option<u64>,
    pub next: FileId,
    /// A new level 0 file is needed even if no page has changed.
    pub forced: bool,
}

impl Against {
    pub async fn capture(mut self, shared: &Arc<Shared>) -> Result<Found> {
        // A few pages are compared sooner than a thread wakes. They may be many by the capture.
        let is_light = |bytes| bytes <= IN_PLACE_BYTES_MAX as u64;
        let looks_light = self.dirty.is_empty() && shared.bytes_to_compare().is_some_and(is_light);
        match looks_light.then(|| self.take(shared)).transpose()? {
            Some(taken) if is_light(self.suspect_bytes(&taken.view)) => self.compare(taken, shared),
            taken => {
                let work = move |shared: &Shared| {
                    let taken = taken.map_or_else(|| self.take(shared), Ok)?;
                    self.compare(taken, shared)
                };
                shared.off_thread(work).await
            }
        }
    }

    fn take(&mut self, shared: &Shared) -> Result<Taken> {
        shared.capture_here(|Attached { source, home, attaches }| {
            self.dirty.absorb(source.take_changes());
            shared.update(|state| state.unshipped_since = None);
            let (view, time) = (source.view(), shared.clock.now());
            Ok(Taken { view, time, node: home.node, attaches })
        })
    }

    fn suspect_bytes(&self, view: &View) -> u64 {
        let before = self.table.as_ref().map(PageTable::pages).unwrap_or_default();
        self.dirty.count(before, view.pages()) * u64::from(view.page_size().get())
    }

    fn compare(self, taken: Taken, shared: &Shared) -> Result<Found> {
        let Taken { view, time, node, attaches } = taken;
        let table = self.table.as_ref();
        // Every time, since an adopted upload may be from before the database changed its page size.
        let replica = table.map(PageTable::page_size).or(self.tie.shape.map(|(size, _)| size));
        if let Some(size) = replica.filter(|&size| size != view.page_size()) {
            return Err(other_page_size(view.page_size(), size));
        }

        let change = Change::find(&view, &self.dirty, table, &shared.progress)?;
        let digest = change.table.digest();
        let image = Image { view, table: change.table.clone(), node, time };
        let is_same = table.map(PageTable::digest).or(self.tie.digest) == Some(digest);
        if self.checked != Some(attaches)
            && !is_same
            && !shared.settings.allow_bury
            && shared.lineage.is_none()
        {
            self.tie.refuse_to_bury(&image.view, table, &shared.settings.db)?;
        }
        let step = match table {
            None if is_same => Step::Recognise(change),
            Some(_) if is_same && !self.forced => Step::Nothing,
            _ => {
                let FileId { level, max, .. } = self.next;
                Step::Send(Upload::new(level, max, &image, change, shared)?)
            }
        };
        Ok(Found { image, step, attaches })
    }
}

fn other_page_size(local: PageSize, replica: PageSize) -> Error {
    Error::of(Code::ReplicaPageSizeDiffers, format!(
        "the database has pages of {local} bytes and the replica has pages of {replica}; one history cannot hold both, and nothing was uploaded"
    ))
    .with_hint("replicate to a new path")
}
