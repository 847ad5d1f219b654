//! Claiming a TXID with a create-only write, and finding out whose it is when that is refused.

use base::{Code, Context, Error, Kind, Result};
use ltx::Header;
use replica::{Catalog, Created, FileId, Level};

use super::destination::{Destination, Listing};
use super::diff::Position;
use super::ownership::other_writer;
use super::records::Records;
use super::upload::Upload;
use crate::lineage::Guard;

pub enum Claim {
    /// The upload is stored and the replica is ours. A listing may have been taken to prove it.
    Ours(Option<Box<Listing>>),
    Taken(Taken),
}

/// What has the name of an upload, if not the upload itself or another writer's file.
pub enum Taken {
    /// An earlier upload of this copy that arrived late. We go on from it.
    ByEarlierUpload,
    /// A file whose header cannot be read. The TXID is spent, and nothing says what it holds.
    ByDamagedFile,
}

impl Taken {
    pub fn leaves(self, last: Position, upload: &Upload) -> Position {
        match self {
            Self::ByEarlierUpload => last,
            Self::ByDamagedFile => Position { txid: Some(upload.header.max), table: None, ..last },
        }
    }
}

/// After an error the upload may have been stored, or may yet be.
pub async fn claim(destination: &Destination, upload: &Upload, records: &Records) -> Result<Claim> {
    let (id, clock) = (upload.id(), &destination.clock);
    let progress = destination.status().start_upload(upload.page_bytes());

    clock.reach("upload: about to be sent").await;
    let sent = clock.uptime();
    let listing_is_due = destination.cache().ownership.listing_is_due(sent);
    let beside =
        async { if listing_is_due { destination.list().await.map(Some) } else { Ok(None) } };
    let (created, listing) = futures::join!(upload.create(&destination.replica, progress), beside);
    let stored = match created.during(|| format!("upload {id}"))? {
        Created::Stored(file) => Some(file),
        Created::Exists => match read_back(destination, upload, records).await? {
            Some(taken) => return Ok(Claim::Taken(taken)),
            None => None,
        },
    };
    clock.reach("upload: stored, not yet recorded").await;

    // The file is there, but it counts only if its name was not one that another writer had freed.
    let unless_refused = async |listing: Result<Option<Listing>>| {
        // As when the replica has become encrypted: these pages must not stay in it.
        if listing.as_ref().is_err_and(|error| error.has_code(Code::EncryptionKeyMissing)) {
            take_back(destination, upload).await;
        }
        listing
    };
    let mut listing = unless_refused(listing).await?;
    let proved = match &listing {
        Some(listing) => destination.is_recent(listing.sent),
        None => destination.cache().ownership.created(sent, clock.uptime()),
    };
    // A listing from after the reply is believed over it, since the file may be lost again by then.
    let reply = stored.filter(|_| proved);
    if reply.is_none() {
        listing = unless_refused(destination.list().await.map(Some)).await?;
    }
    if let Some(listing) = &listing {
        check_not_overtaken(destination, upload, stored.is_some(), &listing.files).await?;
        if let Err(error) =
            check_not_replaced(destination, records, &listing.files, upload.header.node, Some(id))
                .await
        {
            if error.kind == Kind::Refused {
                take_back(destination, upload).await;
            }
            return Err(error);
        }
    }
    if let Some(file) = reply {
        destination.cache().stored(file);
    }
    if id.level == Level::SNAPSHOT {
        destination.cache().mended();
        tracing::info!(txid = %id.max, size = stored.map(|file| file.size), "snapshot complete");
    }
    tracing::debug!(txid = %id.max, pages = upload.pages.len(), "ltx file uploaded");
    Ok(Claim::Ours(listing.map(Box::new)))
}

/// Reads the header of the file that has an upload's name. `None` if it is the upload itself, from
/// an attempt whose reply was lost.
pub async fn read_back(
    destination: &Destination,
    upload: &Upload,
    records: &Records,
) -> Result<Option<Taken>> {
    let id = upload.id();
    match destination.replica.header(id).await {
        Ok(Some(header)) if upload.is(&header) => Ok(None),
        Ok(Some(header)) if records.has_attempt(&header) => Ok(Some(Taken::ByEarlierUpload)),
        Ok(Some(_)) => Err(other_writer(id.max)),
        Ok(None) => Err(Error::unavailable(format!("{id} can be neither created nor read"))),
        Err(error) if error.kind == Kind::Damaged => Ok(Some(Taken::ByDamagedFile)),
        Err(error) => Err(error),
    }
}

/// Fails unless the upload's file is the newest, and the only one that ends at its TXID.
pub async fn check_not_overtaken(
    destination: &Destination,
    upload: &Upload,
    just_stored: bool,
    listed: &Catalog,
) -> Result<()> {
    let ours = upload.id();
    let others = listed.iter().map(|file| file.id).filter(|&id| id != ours);
    let Some(theirs) = others.clone().map(|id| id.max).filter(|&max| max >= ours.max).max() else {
        return Ok(());
    };
    // If the other writer's retention had freed the name, our file is no part of its history and
    // must go. If that writer built on our file, the next level 0 file is there as long as ours is.
    let spans = |id: FileId| {
        ![Level::ZERO, Level::SNAPSHOT].contains(&id.level) && (id.min..=id.max).contains(&ours.max)
    };
    let built_on = !just_stored && listed.get(FileId::level0(ours.max.next())).is_some();
    if ours.level == Level::ZERO && theirs > ours.max && others.clone().any(spans) && !built_on {
        take_back(destination, upload).await;
    }
    Err(other_writer(theirs))
}

/// Fails if files are gone and another writer's have come instead: the replica was emptied, and now
/// holds a shorter history that a snapshot of ours would bury. `ours` is an upload to leave aside.
pub async fn check_not_replaced(
    destination: &Destination,
    records: &Records,
    listed: &Catalog,
    node: u64,
    ours: Option<FileId>,
) -> Result<()> {
    let uploads_overwrite = !destination.replica.store.has_create_only();
    let newcomer = destination.cache().newcomer_after_loss(listed, ours, uploads_overwrite);
    let Some(file) = newcomer.filter(|_| destination.terms.guard == Guard::Admission) else {
        return Ok(());
    };
    // A sidecar that has only taken a snapshot of one of our states has replaced nothing.
    let is_our_state = |it: &Header| records.has_attempt(it) || destination.has_inherited(it);
    match destination.replica.header(file).await {
        Ok(Some(header)) if header.node != node && !is_our_state(&header) => {
            Err(other_writer(header.max))
        }
        Err(error) if error.kind != Kind::Damaged => Err(error),
        _ => Ok(()),
    }
}

async fn take_back(destination: &Destination, upload: &Upload) {
    let (replica, id) = (&destination.replica, upload.id());
    let delete = async {
        match replica.header(id).await? {
            Some(header) if upload.is(&header) => replica.delete(&[id]).await,
            _ => Ok(()),
        }
    };
    if let Err(error) = delete.await {
        tracing::warn!(%error, "cannot take back {id}");
    }
}
