//! What a listing tells: whether the replica is still ours, and whether it is whole.

use std::time::Duration;

use base::{Context, Result};
use replica::{Catalog, FileId, Level};

use super::ownership::other_writer;
use super::round::Shipper;
use super::send::Claim;
use super::shared::Shared;
use super::upload::Upload;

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
    /// Renews the proof and the catalog. It clears `tie` if there is an upload to adopt.
    pub(super) async fn list(&mut self) -> Result<()> {
        let mut listing = Listing::take(&self.shared).await?;
        if let Some((upload, _)) = self.unsettled.clone() {
            if listing.files.newest() > Some(upload.header.max) {
                return self.check_not_overtaken(&upload, false, &listing.files).await;
            }
            // Sending it again would show whose the file is, but not where that overwrites it.
            if listing.files.remove(upload.id()).is_some()
                && !self.shared.replica.store.has_create_only()
                && let Claim::Adopted = self.read_claim(&upload).await?
            {
                return Ok(());
            }
        }
        match listing.files.newest().filter(|&newest| Some(newest) > self.position) {
            Some(newest) if Some(newest) > self.adoptable => return Err(other_writer(newest)),
            Some(_) => self.abandon(),
            None => self.accept(listing),
        }
        Ok(())
    }

    /// Our file must be the newest, and the only one that ends at its TXID.
    pub(super) async fn check_not_overtaken(
        &self,
        upload: &Upload,
        just_stored: bool,
        listed: &Catalog,
    ) -> Result<()> {
        let ours = upload.id();
        let others = listed.iter().map(|file| file.id).filter(|&id| id != ours);
        let Some(theirs) = others.clone().map(|id| id.max).filter(|&max| max >= ours.max).max()
        else {
            return Ok(());
        };
        // A file in a name that their retention had freed must not stay. But if they built on ours,
        // their next file follows it for as long as it lasts.
        let spans = |id: FileId| {
            ![Level::ZERO, Level::SNAPSHOT].contains(&id.level)
                && (id.min..=id.max).contains(&ours.max)
        };
        let built_on = !just_stored && listed.get(FileId::level0(ours.max.next())).is_some();
        if ours.level == Level::ZERO && theirs > ours.max && others.clone().any(spans) && !built_on
        {
            let replica = &self.shared.replica;
            let take_back = async {
                match replica.header(ours).await? {
                    Some(header) if upload.is(&header) => replica.delete(&[ours]).await,
                    _ => Ok(()),
                }
            };
            if let Err(error) = take_back.await {
                tracing::warn!(%error, "cannot take back {ours}");
            }
        }
        Err(other_writer(theirs))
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
        let plan = self.position.map(|txid| files.plan(txid));
        if let Some(Err(error)) = &plan {
            tracing::warn!(%error, "the replica has lost files; writing a new snapshot");
        }
        let mut needed = plan.iter().flatten().flatten();
        if let Some(file) = needed.find(|file| file.is_cut_short()) {
            tracing::warn!("{} has been cut short in the replica", file.id);
            self.damaged = true;
        }
        books.whole = matches!(plan, Some(Ok(_)));
        books.ownership.listed(sent);
        books.replace(files);
        drop(books);
        self.list_first = false;
        self.announce();
    }
}
