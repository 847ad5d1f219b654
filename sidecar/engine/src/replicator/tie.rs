//! Finding out what the replica holds, at the start and when it has an upload that we do not know.
//!
//! Nothing local is taken on trust. A table counts only if its digest is that of the replica's
//! newest file, at once or after the files in between have been applied to it.

use std::path::Path;

use base::{Code, Error, Kind, PageCount, PageSize, Result, Txid};
use ltx::Header;
use ltx::digest::Digest;
use ltx::page_table::PageTable;
use replica::{Catalog, FileId, roll_forward, total_size};

use super::listing::Listing;
use super::ownership::other_writer;
use super::round::Shipper;
use crate::capture::{Dirty, View};
use crate::state_dir::SavedTable;

/// What the replica's newest file said when we met it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tie {
    pub shape: Option<(PageSize, PageCount)>,
    pub digest: Option<Digest>,
    /// The replica has a history, and nothing shows that this database wrote it.
    stranger: bool,
    /// And this copy's last sidecar stopped because that history's writer had taken over.
    overtaken: bool,
}

impl Shipper {
    pub async fn tie(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        let home = shared.capture(|now| Ok(now.home.clone())).await?;
        let known = match self.position.zip(self.table.as_ref()) {
            Some((txid, table)) => Some(SavedTable { txid, table: table.clone() }),
            None => shared.off_thread(|shared| shared.settings.state_dir.saved_table()).await,
        };
        // The newest file is most likely the one that we wrote last, so its header is asked for at once.
        // Even a poor guess opens the second connection, which a listing beside an upload will need.
        // Under a lineage, reading the head does that.
        let poor = shared.lineage.is_none().then_some(Txid::FIRST);
        let likeliest = known.as_ref().map(|known| known.txid).or(poor).map(FileId::level0);
        let guess = async { shared.replica.header(likeliest?).await.ok().flatten() };
        let (listing, head, guess) = futures::join!(Listing::take(&shared), shared.head(), guess);
        let (head, listing) = (head?, listing?);
        let files = &listing.files;

        let newest = files.newest();
        let header = match (guess.filter(|header| Some(header.max) == newest), newest) {
            (Some(header), _) => Some(header),
            (None, Some(newest)) => self.newest_header(files, newest).await?,
            (None, None) => None,
        };
        let is_ours = header.is_some_and(|header| header.node == home.node);
        if let Some(newest) =
            newest.filter(|&newest| self.adoptable.is_some() && Some(newest) > self.position)
            && !(is_ours && Some(newest) <= self.adoptable)
        {
            return Err(other_writer(newest));
        }

        // A TXID that was published or acknowledged is never used again, even if its file is gone.
        let acknowledged = known.as_ref().map(|known| known.txid).filter(|_| newest.is_some());
        let position = newest.max(head).max(acknowledged).max(self.position);
        let shape = header.map(|header| (header.page_size, header.commit));
        let header = header.filter(|_| position == newest);
        let table = match known.zip(header) {
            Some((known, header)) => self.bring_to(header, known, files).await?,
            None => None,
        };
        let left_by_litestream = newest.is_some_and(|newest| home.dir.litestream_reached(newest));
        let has_same_history =
            is_ours || left_by_litestream || table.as_ref().is_some_and(|(_, rolled)| !rolled);
        let stranger = newest.is_some() && !has_same_history;
        let overtaken = stranger && home.dir.was_overtaken();

        shared.off_thread(move |_| home.dir.remove_litestream_cache()).await?;
        self.tie = Some(Tie {
            shape,
            digest: header.and_then(|header| header.digest),
            stranger,
            overtaken,
        });
        self.damaged |= position == newest && newest.is_some() && header.is_none();
        self.position = position;
        self.adoptable = self.adoptable.max(Some(Txid::after(position)));
        self.table = table.map(|(table, _)| table);
        (self.dirty, self.room) = (Dirty::all(), None);
        self.accept(listing);
        self.save().await;
        Ok(())
    }

    /// `None` if it is damaged.
    async fn newest_header(&self, files: &Catalog, newest: Txid) -> Result<Option<Header>> {
        let Some(file) = files.ending_at(newest).next() else { return Ok(None) };
        match self.shared.replica.header(file.id).await {
            Ok(None) => {
                Err(Error::unavailable(format!("{} is listed but cannot be read", file.id)))
            }
            Err(error) if error.kind == Kind::Damaged => {
                tracing::warn!(%error, "the replica's newest file is damaged");
                Ok(None)
            }
            read => read,
        }
    }

    /// The table at the newest file, and whether other files had to be applied to get there.
    async fn bring_to(
        &self,
        newest: Header,
        mut known: SavedTable,
        files: &Catalog,
    ) -> Result<Option<(PageTable, bool)>> {
        if newest.digest == Some(known.table.digest()) {
            return Ok(Some((known.table, false)));
        }
        let onward = files.plan_from(Some(known.txid), newest.max).unwrap_or_default();
        let cheaper_than_an_image = total_size(&onward) <= newest.commit.bytes(newest.page_size);
        if newest.digest.is_none()
            || newest.page_size != known.table.page_size()
            || onward.is_empty()
            || !cheaper_than_an_image
        {
            return Ok(None);
        }
        match roll_forward(&self.shared.replica, &onward, &mut known.table).await {
            Ok(_) => {
                Ok((newest.digest == Some(known.table.digest())).then_some((known.table, true)))
            }
            Err(error) if matches!(error.kind, Kind::Damaged | Kind::NotFound) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Tie {
    /// Called for a newly attached database that is not what the replica holds.
    pub fn refuse_to_bury(&self, view: &View, table: Option<&PageTable>, db: &Path) -> Result<()> {
        let replica =
            table.map(PageTable::pages).or(self.shape.map(|(_, pages)| pages)).unwrap_or_default();
        let local = view.pages();
        let why = if self.overtaken {
            "has fallen behind another writer".to_owned()
        } else if (self.stranger || local < replica) && !view.has_rows()? {
            "has no rows".to_owned()
        } else if self.stranger && local.0 < replica.0.div_ceil(2) {
            format!("has {} pages to the replica's {}", local.0, replica.0)
        } else {
            if self.stranger {
                tracing::warn!(
                    "nothing ties the replica to this database; continuing above its highest TXID"
                );
            }
            return Ok(());
        };
        Err(Error::of(Code::ReplicaWouldBeBuried, format!("{} {why}, and would bury the replica's history; nothing was uploaded", db.display()))
            .with_hint("run `restore` first, or pass -allow-bury to make this database the replica's newest state"))
    }
}
