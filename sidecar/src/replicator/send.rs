//! Claiming a TXID, and keeping the catalog true.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::ownership::other_writer;
use super::round::Shipper;
use super::saved;
use super::shared::Shared;
use super::ship::Want;
use super::upload::{Change, Upload};
use crate::capture::Dirty;
use crate::page_table::PageTable;
use crate::replica::{Catalog, Created, FileId, Level, Target};
use crate::{Context, Error, Kind, PageCount, PageSize, Result};

/// How long a streamed upload of unknown outcome may hold back checkpoints.
const STREAM_PATIENCE: Duration = Duration::from_secs(30);

/// A listing, and the uptime at which it was sent.
pub struct Listing {
    pub sent: Duration,
    pub files: Catalog,
}

impl Listing {
    pub async fn take(shared: &Shared) -> Result<Self> {
        let sent = shared.clock.uptime();
        shared.books().begin_listing();
        Ok(Self { sent, files: shared.replica.list().await.during(|| "list the replica")? })
    }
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
            Created::Exists => match shared.replica.header(id).await? {
                Some(header) if upload.is(&header) => None,
                Some(header)
                    if header.node == upload.header.node && Some(id.max) <= self.adoptable =>
                {
                    self.abandon();
                    self.tie = None;
                    return Ok(());
                }
                Some(_) => return Err(other_writer(id.max)),
                None => {
                    return Err(Error::unavailable(format!(
                        "{id} can be neither created nor read"
                    )));
                }
            },
        };
        clock.reach("upload: stored, not yet recorded").await;

        // The file is there, but it counts only if the name was not one that another writer had freed.
        let mut listing = listing?;
        let proved = match &listing {
            Some(listing) => shared.books().ownership.is_young(Some(listing.sent), clock.uptime()),
            None => shared.books().ownership.created(sent, clock.uptime()),
        };
        if !proved || stored.is_none() {
            listing = Some(Listing::take(&shared).await?);
        }
        if let Some(listing) = &listing {
            self.check_not_overtaken(id, &listing.files).await?;
        }

        self.unsettled = None;
        self.position = Some(id.max);
        if let Some(file) = stored {
            shared.books().stored(file);
        }
        if id.level == Level::SNAPSHOT {
            shared.books().whole = true;
            self.damaged = false;
            tracing::info!(txid = %id.max, size = stored.map(|file| file.size), "snapshot complete");
        }
        tracing::debug!(txid = %id.max, pages = upload.change.pages.len(), "ltx file uploaded");
        self.advance(&upload.change, (upload.header.page_size, upload.header.commit)).await;
        if let Some(listing) = listing {
            self.accept(listing);
        }
        Ok(())
    }

    /// Our file must be the newest, and the only one that ends at its TXID.
    async fn check_not_overtaken(&self, ours: FileId, listed: &Catalog) -> Result<()> {
        let Some(theirs) = listed
            .iter()
            .map(|file| file.id)
            .filter(|&id| id != ours && id.max >= ours.max)
            .max_by_key(|id| id.max)
        else {
            return Ok(());
        };
        // Where their compacted file spans our TXID, we wrote into a freed name and must not stay there.
        let spans = |id: FileId| {
            ![Level::RAW, Level::SNAPSHOT].contains(&id.level)
                && (id.min..=id.max).contains(&ours.max)
        };
        if ours.level == Level::RAW
            && listed.iter().any(|file| spans(file.id))
            && listed.last(Level::RAW).is_some_and(|newest| newest.id != ours)
            && let Err(error) = self.shared.replica.delete(&[ours]).await
        {
            tracing::warn!(%error, "cannot take back {ours}");
        }
        Err(other_writer(theirs.max))
    }

    /// Renews the proof and the catalog. It clears `tie` if there is an upload to adopt.
    pub(super) async fn list(&mut self) -> Result<()> {
        let mut listing = Listing::take(&self.shared).await?;
        self.list_first = false;
        if let Some((upload, _)) = &self.unsettled {
            let id = upload.id();
            if listing.files.newest() > Some(id.max) {
                return self.check_not_overtaken(id, &listing.files).await;
            }
            // Whose it is comes out when it is sent again.
            listing.files.remove(id);
        }
        match listing.files.newest().filter(|&newest| Some(newest) > self.position) {
            Some(newest) if Some(newest) > self.adoptable => return Err(other_writer(newest)),
            Some(_) => {
                self.abandon();
                self.tie = None;
            }
            None => self.accept(listing),
        }
        Ok(())
    }

    /// Takes a listing that shows nothing above our position as the truth.
    pub(super) fn accept(&mut self, Listing { sent, mut files }: Listing) {
        let mut books = self.shared.books();
        books.end_listing(&mut files);
        let resized = files
            .iter()
            .find(|file| books.catalog().get(file.id).is_some_and(|known| known.size != file.size));
        if let Some(file) = resized {
            tracing::warn!("{} has changed size in the replica", file.id);
            self.damaged = true;
        }
        let plan = self.position.map(|txid| files.plan(Target::Txid(txid)));
        if let Some(Err(error)) = &plan {
            tracing::warn!(%error, "the replica has lost files; writing a new snapshot");
        }
        books.whole = matches!(plan, Some(Ok(_)));
        books.ownership.listed(sent);
        books.replace(files);
        drop(books);
        self.announce();
    }

    /// Moves the table to the state at `position`, in memory and on disk.
    pub(super) async fn advance(
        &mut self,
        change: &Change,
        (page_size, size): (PageSize, PageCount),
    ) {
        let table =
            Arc::make_mut(self.table.get_or_insert_with(|| Arc::new(PageTable::new(page_size))));
        change.apply(table, size);
        let dir = &self.shared.settings.state_dir;
        self.room = self
            .room
            .take()
            .zip(self.position)
            .and_then(|(room, txid)| room.append(dir, txid, table, &change.pages));
        if self.room.is_none() {
            self.save().await;
        }
        self.announce();
    }

    pub(super) async fn save(&mut self) {
        let Some((txid, table)) = self.position.zip(self.table.clone()) else { return };
        let written = self
            .shared
            .off_thread(move |shared| saved::rewrite(&shared.settings.state_dir, txid, &table))
            .await;
        self.room =
            written.inspect_err(|error| tracing::warn!(%error, "cannot save local state")).ok();
    }

    fn announce(&self) {
        let snapshot = self.shared.books().catalog().last(Level::SNAPSHOT).map(|file| file.id.max);
        self.shared.update(|state| (state.txid, state.snapshot) = (self.position, snapshot));
        self.shared.catalogued.notify_one();
    }

    /// Lets go of an unsettled upload. If it lands after all, its name is taken and we adopt it.
    fn abandon(&mut self) {
        if let Some((upload, _)) = self.unsettled.take() {
            self.adoptable = self.adoptable.max(Some(upload.header.max));
            self.dirty = Dirty::all();
        }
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
