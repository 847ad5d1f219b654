//! Finding a replica's records when the state folder has them under another key.
//!
//! That is so after a second replica is added or the last but one removed, after its URL is spelled
//! another way, and after a restore by URL. Without them it would be read in full.

use base::{Result, Txid};
use replica::Catalog;
use replica::point::{header_at, is_about_one_file};

use super::destination::Destination;
use crate::capture::Capture;
use crate::state_dir::{Event, StateDir};

/// True if it has moved records into place.
pub async fn find(capture: &Capture, destination: &Destination, files: &Catalog) -> Result<bool> {
    let own = &destination.settings().state_dir;
    if !own.is_shared() {
        return Ok(false);
    }
    let is_in_use = |dir: &StateDir| capture.subscribers().any(|it| it.settings.state_dir == *dir);
    let mut best = None;
    for dir in own.of_other_replicas().filter(|dir| !is_in_use(dir)).collect::<Vec<_>>() {
        let found = last_match(destination, files, &dir).await?;
        if found > best.as_ref().map(|&(txid, _)| txid) {
            best = found.map(|txid| (txid, dir));
        }
    }
    let Some((txid, from)) = best else { return Ok(false) };
    if last_match(destination, files, own).await? >= Some(txid) {
        return Ok(false);
    }
    let moved = own.take_records(&from);
    Ok(moved.inspect_err(|error| tracing::warn!(%error, "cannot save local state")).is_ok())
}

/// The TXID of the last upload or restore in these records, if this replica has that very state there.
async fn last_match(
    destination: &Destination,
    files: &Catalog,
    dir: &StateDir,
) -> Result<Option<Txid>> {
    let origins = dir.origins();
    let is_valid = origins.last().is_some_and(|last| last.event != Event::Disowned);
    let last = origins.iter().rfind(|origin| is_valid && Some(origin.txid) <= files.newest());
    let Some(origin) = last else { return Ok(None) };
    match header_at(&destination.replica, files, origin.txid).await {
        Err(error) if is_about_one_file(&error) => Ok(None),
        header => {
            // Two replicas may begin alike, and the records of the one that got further are not ours.
            let is_ahead = || dir.saved_table().is_some_and(|it| Some(it.txid) > files.newest());
            Ok((origin.describes(&header?) && !is_ahead()).then_some(origin.txid))
        }
    }
}
