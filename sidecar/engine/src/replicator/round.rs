//! One round: bring the replica up to the database as it is now, and prove it.
//!
//! What a TXID holds is settled by the one create-only write that claims it. That is a level 0
//! file with the pages that differ from the table, or with all of them where there is no table.
//! Only an empty history starts with a level 9 file, followed by a level 0 file for Litestream's
//! sake. A replica that has lost files is mended by a snapshot of the TXID just claimed: a level 9
//! file at a TXID of its own would not collide with another writer's level 0, and so claim nothing.

use std::sync::Arc;

use base::{Result, Txid};
use ltx::page_table::PageTable;
use replica::{FileId, Level};
use tokio::time::Instant;

use super::chores;
use super::compare::{Against, Found, Step};
use super::shared::Shared;
use super::ship::{Reached, Want};
use super::tie::Tie;
use super::upload::{Image, Upload};
use crate::capture::Dirty;
use crate::state_dir::AppendBudget;

pub struct Shipper {
    pub(super) shared: Arc<Shared>,
    /// How the database relates to the replica. `None` until the replica has been looked at, and
    /// again when it turns out to hold an upload of this copy that we do not know.
    pub(super) tie: Option<Tie>,
    /// The highest TXID that has been used.
    pub(super) position: Option<Txid>,
    /// The replica's state at `position`.
    pub(super) table: Option<PageTable>,
    /// The pages that may differ from the table, apart from those that the source has yet to hand over.
    pub(super) dirty: Dirty,
    /// An upload whose outcome is unknown, and when it was first tried.
    pub(super) unsettled: Option<(Arc<Upload>, Instant)>,
    /// The highest TXID at which an upload of this copy that we no longer have may yet land.
    pub(super) adoptable: Option<Txid>,
    /// After a failure, a listing is a cheap way to learn that the store is back.
    pub(super) list_first: bool,
    /// A file is damaged, so the replica needs a snapshot however whole its listing looks.
    pub(super) damaged: bool,
    pub(super) room: Option<AppendBudget>,
    pub(super) streamed: bool,
    /// The attach whose database has been checked against the replica.
    checked: Option<u64>,
}

impl Shipper {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            tie: None,
            position: None,
            table: None,
            dirty: Dirty::all(),
            unsettled: None,
            adoptable: None,
            list_first: false,
            damaged: false,
            room: None,
            streamed: false,
            checked: None,
        }
    }

    pub fn position(&self) -> Option<Txid> {
        self.position
    }

    pub fn take_streamed(&mut self) -> bool {
        std::mem::take(&mut self.streamed)
    }

    pub async fn round(&mut self, want: Want) -> Result<Reached> {
        self.damaged |= want.repair;
        self.list_first |= want.listing;
        loop {
            match self.pass(want).await {
                Ok(Some(reached)) => return Ok(reached),
                Ok(None) => {}
                Err(error) => {
                    self.list_first = true;
                    self.give_up_on_a_stale_stream(&error);
                    return Err(error);
                }
            }
        }
    }

    /// `None` means that something was learnt or settled, and the database must be captured again.
    async fn pass(&mut self, want: Want) -> Result<Option<Reached>> {
        let Some(tie) = self.tie else {
            self.tie().await?;
            return Ok(None);
        };
        if self.list_first {
            self.list().await?;
            return Ok(None);
        }
        if let Some((upload, _)) = &self.unsettled {
            self.send(upload.clone(), want).await?;
            return Ok(None);
        }

        let Found { image, step, attaches } = self.capture(tie).await?;
        if self.checked.replace(attaches).is_none() {
            self.shared.settings.state_dir.clear_overtaken();
        }
        // A view holds back checkpoints, so it is kept over the network only for a snapshot.
        // After a base, the database is captured again.
        let is_base = self.position.is_none();
        let image = ((want.image || self.needs_mending()) && !is_base).then_some(image);
        if let Step::Recognise(change) = &step {
            self.advance(change).await;
        }
        if let Step::Send(upload) = step {
            self.send(Arc::new(upload), want).await?;
        } else if want.proof && !self.shared.books().ownership.is_fresh(self.shared.clock.uptime())
        {
            self.list().await?;
        }

        let Some(txid) = self.position.filter(|_| self.tie.is_some() && self.has_level0()) else {
            return Ok(None);
        };
        if self.needs_mending() {
            let Some(image) = image.as_ref().filter(|_| !self.has_snapshot()) else {
                return Ok(None);
            };
            self.mend(txid, image).await?;
        }
        Ok(Some(Reached { txid, image: image.filter(|_| want.image) }))
    }

    fn needs_mending(&self) -> bool {
        self.damaged || !self.shared.books().whole
    }

    fn has_level0(&self) -> bool {
        self.position
            .is_some_and(|txid| self.shared.books().catalog().get(FileId::level0(txid)).is_some())
    }

    fn has_snapshot(&self) -> bool {
        self.shared
            .books()
            .catalog()
            .last(Level::SNAPSHOT)
            .is_some_and(|file| Some(file.id.max) == self.position)
    }

    async fn mend(&mut self, txid: Txid, image: &Image) -> Result<()> {
        // A lineage that has been collected looks like a replica that has lost its files.
        self.shared.head().await?;
        self.streamed = true;
        let file = chores::write_snapshot(&self.shared, txid, image.clone()).await?;
        self.shared.books().stored(file);
        chores::announce_snapshot(&self.shared, file);
        self.shared.books().whole = true;
        self.damaged = false;
        tracing::warn!(%txid, "the replica has been mended with a new snapshot");
        Ok(())
    }

    async fn capture(&mut self, tie: Tie) -> Result<Found> {
        let next = match self.position {
            Some(txid) => FileId::level0(txid.next()),
            None => FileId { level: Level::SNAPSHOT, ..FileId::level0(Txid::FIRST) },
        };
        let against = Against {
            tie,
            table: self.table.clone(),
            // If anything below fails, every page is compared next time.
            dirty: std::mem::replace(&mut self.dirty, Dirty::all()),
            checked: self.checked,
            next,
            forced: !self.has_level0() || (self.needs_mending() && self.has_snapshot()),
        };
        let found = against.capture(&self.shared).await?;
        self.dirty = Dirty::default();
        Ok(found)
    }
}
