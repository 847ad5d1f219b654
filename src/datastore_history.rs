//! A datastore's side of `history`, `query`, `diff`, `tag`, `rollback` and `restore`.

use base::clock::SystemClock;
use base::{Commits, Error, Result};
use commit_log::{Author, contents_of, roll_back};
use datastore::history::{Earlier, History};
use datastore::{Datastore, Fence, kept, marker};
use jiff::Timestamp;
use replica::timeline::{RolledBack, Timeline, Wanted, resolve};
use store::Location;
use supervisor::sidecars::config::datastore_of;

use crate::checkout::Opened;
use crate::interruption::Interruption;

/// `None` if no datastore is there. It writes nothing.
pub async fn open(location: &Location) -> Result<Option<History>> {
    match find(location).await? {
        Some(datastore) => History::open(&datastore).await.map(Some),
        None => Ok(None),
    }
}

async fn find(location: &Location) -> Result<Option<Datastore>> {
    let datastore = Datastore::open(location, SystemClock::shared())?;
    Ok(marker::exists(&datastore).await?.then_some(datastore))
}

/// The history that knows the state at `time`, if `location` is the replica of a datastore's lineage.
///
/// A lineage's own files do not: the older ones are what was left of its ancestors, and the newer
/// ones may never have been published. Only a kept lineage has a past that is not the datastore's.
pub async fn around_lineage(location: &Location, time: Timestamp) -> Result<Option<History>> {
    let name = location.path().file_name().and_then(|name| name.to_str());
    let Some(lineage) = name.and_then(Fence::from_padded) else { return Ok(None) };
    let Ok(above) = datastore_of(location, lineage) else { return Ok(None) };
    let Some(datastore) = find(&above).await? else { return Ok(None) };
    match kept::started_at(&datastore, lineage).await? {
        Some(started) if started < time => Ok(None),
        _ => History::open(&datastore).await.map(Some),
    }
}

/// Takes a turn in which the copy gets the content of an earlier point.
pub async fn rollback(
    opened: &Opened,
    to: &Wanted,
    interruption: &mut Interruption,
) -> Result<RolledBack> {
    if opened.enclosing_turn()?.is_some() {
        return Err(Error::usage(
            "`rollback` takes a turn of its own, so it cannot run inside a `write`",
        ));
    }
    let checkout = &opened.checkout;
    let (datastore, db, events) = (&checkout.datastore, checkout.copy.db(), &checkout.events);
    // Before the turn, so that a wrong point changes nothing and a download delays no other writer.
    let fetch = async {
        let found = resolve(&History::open(datastore).await?, to, datastore.clock().now()).await?;
        let earlier = Earlier::fetch(datastore, contents_of, &found, db, events).await?;
        Result::<_>::Ok((found.point, earlier))
    };
    let (to, earlier) = tokio::select! {
        biased;
        cancelled = interruption.cancelled() => return Err(cancelled),
        fetched = opened.shown(fetch) => fetched?,
    };

    let turn = interruption.begin(opened).await?;
    let work = async {
        // The tag is of a head, so a head must cover all that the copy holds.
        interruption.confirm(opened, &turn).await?;
        let author = Author::new(turn.ready.fence, checkout.machine.me());
        let undo = roll_back(datastore, &checkout.copy, &author, &earlier, events).await;
        let undo = undo.map_err(|error| error.with_commits(Commits::NothingWritten))?;
        if undo.is_some() {
            interruption.confirm(opened, &turn).await?;
        }
        let now = async { History::open(datastore).await?.latest().await };
        let now = now.await.map_err(|error| error.with_commits(Commits::Acknowledged))?;
        Ok(RolledBack { to, undo, now })
    };
    let outcome = work.await;
    turn.release().await;
    outcome
}
