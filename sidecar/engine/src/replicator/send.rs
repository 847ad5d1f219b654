//! Claiming a TXID, and recording that it is ours.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use base::{Context, Error, Kind, Result};
use replica::{Created, Level};
use tokio::time::Instant;

use super::listing::Listing;
use super::ownership::other_writer;
use super::round::Shipper;
use super::ship::Want;
use super::upload::{Change, Upload};
use crate::capture::Dirty;
use crate::state_dir::SavedTable;

/// How long a streamed upload of unknown outcome may hold back checkpoints.
const STREAM_PATIENCE: Duration = Duration::from_secs(30);

/// Who has the name of an upload.
pub enum Claim {
    /// The upload itself, from an attempt whose reply was lost.
    Same,
    /// A file that we must go on from. The upload has been abandoned and `tie` cleared.
    Adopted,
}

impl Shipper {
    /// On success the upload is in the replica and the replica is ours, or else `tie` is `None`.
    /// After an error the same bytes are sent again.
    pub(super) async fn send(&mut self, upload: Arc<Upload>, want: Want) -> Result<()> {
        let shared = self.shared.clone();
        let (id, clock) = (upload.id(), &shared.clock);
        if self.unsettled.is_none() {
            // Nothing has been sent, so nothing is fixed, and a failure here only costs a comparison.
            let dirty = std::mem::replace(&mut self.dirty, Dirty::all());
            if !want.in_turn {
                shared.head().await?;
            }
            if !shared.replica.store.has_create_only() {
                self.list().await?;
                if self.tie.is_none() {
                    return Ok(());
                }
            }
            self.dirty = dirty;
            self.unsettled = Some((upload.clone(), Instant::now()));
        }
        self.streamed |= upload.is_streamed();
        shared.progress.store(0, Ordering::Relaxed);
        shared.update(|state| state.uploading = Some((0, upload.page_bytes())));

        clock.reach("upload: about to be sent").await;
        let sent = clock.uptime();
        let listing_is_due = shared.books().ownership.listing_is_due(sent);
        let beside = async {
            if listing_is_due { Listing::take(&shared).await.map(Some) } else { Ok(None) }
        };
        let (created, listing) =
            futures::join!(upload.create(&shared, shared.progress.clone()), beside);
        let stored = match created.during(|| format!("upload {id}"))? {
            Created::Stored(file) => Some(file),
            Created::Exists => match self.read_claim(&upload).await? {
                Claim::Same => None,
                Claim::Adopted => return Ok(()),
            },
        };
        clock.reach("upload: stored, not yet recorded").await;

        // The file is there, but it counts only if the name was not one that another writer had freed.
        let mut listing = listing?;
        let proved = match &listing {
            Some(listing) => shared.books().ownership.is_young(Some(listing.sent), clock.uptime()),
            None => shared.books().ownership.created(sent, clock.uptime()),
        };
        let listed_after = !proved || stored.is_none();
        if listed_after {
            listing = Some(Listing::take(&shared).await?);
        }
        if let Some(listing) = &listing {
            self.check_not_overtaken(&upload, stored.is_some(), &listing.files).await?;
        }

        self.unsettled = None;
        self.position = Some(id.max);
        // A listing from after the reply has the last word: the file may be lost again by then.
        if let Some(file) = stored.filter(|_| !listed_after) {
            shared.books().stored(file);
        }
        if id.level == Level::SNAPSHOT {
            shared.books().whole = true;
            self.damaged = false;
            tracing::info!(txid = %id.max, size = stored.map(|file| file.size), "snapshot complete");
        }
        tracing::debug!(txid = %id.max, pages = upload.change.pages.len(), "ltx file uploaded");
        self.advance(&upload.change).await;
        if let Some(listing) = listing {
            self.accept(listing);
        }
        Ok(())
    }

    /// Reads back the header of the file that has an upload's name.
    pub(super) async fn read_claim(&mut self, upload: &Upload) -> Result<Claim> {
        let id = upload.id();
        match self.shared.replica.header(id).await {
            Ok(Some(header)) if upload.is(&header) => return Ok(Claim::Same),
            Ok(Some(header))
                if header.node == upload.header.node && Some(id.max) <= self.adoptable => {}
            Ok(Some(_)) => return Err(other_writer(id.max)),
            Ok(None) => {
                return Err(Error::unavailable(format!("{id} can be neither created nor read")));
            }
            // The name is spent, and nothing says what it holds.
            Err(error) if error.kind == Kind::Damaged => {
                (self.position, self.table) = (Some(id.max), None)
            }
            Err(error) => return Err(error),
        }
        self.abandon();
        Ok(Claim::Adopted)
    }

    /// Moves the table to the state at `position`, in memory and on disk.
    pub(super) async fn advance(&mut self, change: &Change) {
        let table = self.table.insert(change.table.clone());
        self.room = self
            .room
            .take()
            .zip(self.position)
            .and_then(|(room, txid)| room.append(txid, table, &change.pages));
        if self.room.is_none() {
            self.save().await;
        }
        self.announce();
    }

    pub(super) async fn save(&mut self) {
        let Some((txid, table)) = self.position.zip(self.table.clone()) else { return };
        let written = self.shared.off_thread(move |shared| {
            let room = shared.settings.state_dir.save_table(&SavedTable { txid, table })?;
            // The directory may have been deleted under us.
            shared.home().inspect(|home| home.record_node());
            Result::<_>::Ok(room)
        });
        let written = written.await;
        self.room =
            written.inspect_err(|error| tracing::warn!(%error, "cannot save local state")).ok();
    }

    pub(super) fn announce(&self) {
        if let Some(newest) = self.position {
            self.shared.books().ownership.saw(newest, self.shared.clock.uptime());
        }
        let snapshot = self.shared.books().catalog().last(Level::SNAPSHOT).map(|file| file.id.max);
        self.shared.update(|state| (state.txid, state.snapshot) = (self.position, snapshot));
        self.shared.catalogued.notify_one();
    }

    /// Lets go of any unsettled upload, and looks at the replica afresh. If the upload lands after
    /// all, its name is taken and we adopt it.
    pub(super) fn abandon(&mut self) {
        self.adoptable =
            self.adoptable.max(self.unsettled.take().map(|(upload, _)| upload.header.max));
        self.tie = None;
    }

    /// A streamed upload pins the WAL, which must stay bounded through a long outage. Without
    /// create-only writes it is kept, since it could land on top of whatever replaced it.
    pub(super) fn give_up_on_a_stale_stream(&mut self, error: &Error) {
        let Some((_, since)) = self.unsettled.as_ref().filter(|(upload, _)| upload.is_streamed())
        else {
            return;
        };
        let unreadable = error.kind == Kind::Damaged;
        if unreadable
            || (since.elapsed() >= STREAM_PATIENCE && self.shared.replica.store.has_create_only())
        {
            self.abandon();
        }
    }
}
