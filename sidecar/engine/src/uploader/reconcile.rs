//! Finding out what the replica holds, at the start and after any doubt.
//!
//! Nothing local is taken on trust. A saved page table counts only if its digest is that of the
//! replica's newest file, at once or after the files in between have been applied to it.

use base::{Error, Kind, Result, Txid};
use ltx::Header;
use ltx::page_table::PageTable;
use replica::{Catalog, FileId, Replica, roll_forward, total_size};

use super::destination::{Destination, Listing};
use super::diff::Position;
use super::ownership::other_writer;
use super::records::Records;
use crate::lineage::Guard;
use crate::state_dir::SavedTable;

pub struct Reconciled {
    pub position: Position,
    /// The header of the newest file, unless that is damaged.
    pub newest: Option<Header>,
    pub listing: Listing,
}

/// `last` is where this process last saw the replica. Anything above it must be an upload of ours.
pub async fn look(
    destination: &Destination,
    last: Option<&Position>,
    records: &Records,
) -> Result<Reconciled> {
    let Destination { replica, terms, .. } = destination;
    let known = records.saved_table();
    // The newest file is most likely the one that we wrote last, so its header is asked for at once.
    // Send this even with no likely TXID: it opens the second connection before the first upload
    // needs it. Under a lease, reading the head does that.
    let fallback = (terms.guard == Guard::Admission).then_some(Txid::FIRST);
    let likeliest = known.map(|known| known.txid).or(fallback).map(FileId::level0);
    let guess = async { replica.header(likeliest?).await.ok().flatten() };
    let (listing, head, guess) = futures::join!(destination.list(), terms.head(), guess);
    let (head, listing) = (head?, listing?);

    let listed = listing.files.newest();
    let newest = match guess.filter(|header| Some(header.max) == listed) {
        Some(header) => Some(header),
        None => newest_header(replica, &listing.files).await?,
    };
    if let Some((last, listed)) = last.zip(listed)
        && Some(listed) > last.txid
        && !newest.is_some_and(|header| records.has_attempt(&header))
    {
        return Err(other_writer(listed));
    }

    // A TXID that was published or acknowledged is never used again, even if every file is gone:
    // a request for the old history may still arrive, and would spoil a new one with its numbers.
    let saved = known.map(|known| known.txid);
    let acknowledged = match listed {
        Some(_) => saved,
        None => {
            saved.or(records.last_attempt()).filter(|_| destination.settings().has_used_replica())
        }
    };
    let txid = listed.max(head).max(acknowledged).max(last.and_then(|last| last.txid));
    let header = newest.filter(|_| txid == listed);
    let table = match known.zip(header) {
        Some((known, header)) => bring_to(replica, header, known, &listing.files).await?,
        None => None,
    };
    destination.cache().damaged |= txid == listed && listed.is_some() && header.is_none();
    let (page_size, digest) = (newest.map(|it| it.page_size), header.and_then(|it| it.digest));
    let position = Position { txid, page_size, digest, table, ..Position::default() };
    Ok(Reconciled { position, newest, listing })
}

async fn newest_header(replica: &Replica, files: &Catalog) -> Result<Option<Header>> {
    let Some(file) = files.newest().and_then(|newest| files.ending_at(newest).next()) else {
        return Ok(None);
    };
    match replica.header(file.id).await {
        Ok(None) => Err(Error::unavailable(format!("{} is listed but cannot be read", file.id))),
        Err(error) if error.kind == Kind::Damaged => {
            tracing::warn!(%error, "the replica's newest file is damaged");
            Ok(None)
        }
        read => read,
    }
}

/// The page table at the newest file, if the known one leads there for less than an image costs.
async fn bring_to(
    replica: &Replica,
    newest: Header,
    known: &SavedTable,
    files: &Catalog,
) -> Result<Option<PageTable>> {
    let mut table = known.table.clone();
    if newest.page_size != table.page_size() {
        return Ok(None);
    }
    if newest.digest == Some(table.digest()) {
        return Ok(Some(table));
    }
    let onward = files.plan_from(Some(known.txid), newest.max).unwrap_or_default();
    if newest.digest.is_none()
        || onward.is_empty()
        || total_size(&onward) > newest.commit.bytes(newest.page_size)
    {
        return Ok(None);
    }
    match roll_forward(replica, &onward, &mut table).await {
        Ok(_) => Ok((newest.digest == Some(table.digest())).then_some(table)),
        Err(error) if matches!(error.kind, Kind::Damaged | Kind::NotFound) => Ok(None),
        Err(error) => Err(error),
    }
}
