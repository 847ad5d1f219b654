//! A datastore's side of `history`, `query`, `diff`, `tag`, `rollback` and `restore`.

use base::clock::SystemClock;
use base::{Commits, Error, Result, printable};
use commit_log::{Author, contents_of, roll_back};
use datastore::history::{Earlier, History};
use datastore::{Datastore, Fence, kept, marker};
use jiff::Timestamp;
use replica::timeline::{Found, RolledBack, Timeline};
use store::Location;
use supervisor::sidecars::config::datastore_of;

use crate::checkout::Opened;
use crate::interruption::Interruption;
use crate::output;

/// The datastore that a location is, or that it is a lineage of.
pub enum Enclosing {
    Datastore(Datastore),
    Lineage(Datastore, Fence),
}

impl Enclosing {
    /// `None` for a plain replica.
    pub async fn of(location: &Location) -> Result<Option<Self>> {
        let name = location.path().file_name().and_then(|name| name.to_str());
        let lineage = name.and_then(Fence::from_padded);
        let above = lineage.and_then(|it| Some((datastore_of(location, it).ok()?, it)));
        let root = above.as_ref().map_or(location, |(root, _)| root);
        let datastore = Datastore::open(root, SystemClock::shared())?;
        Ok(marker::exists(&datastore).await?.then_some(match above {
            Some((_, lineage)) => Self::Lineage(datastore, lineage),
            None => Self::Datastore(datastore),
        }))
    }
}

/// The history of the datastore at `location`, for a look at the state at `time` if one is given.
/// `None` if the location is to be read as a plain replica. It writes nothing.
///
/// A lineage's own files do not tell the past: the older ones are what was left of its ancestors,
/// and the newer ones may never have been published. Only a kept lineage has, from its start on, a
/// past that is not the datastore's.
pub async fn open(location: &Location, time: Option<Timestamp>) -> Result<Option<History>> {
    let datastore = match Enclosing::of(location).await? {
        None => return Ok(None),
        Some(Enclosing::Datastore(datastore)) => datastore,
        Some(Enclosing::Lineage(datastore, lineage)) => {
            let kept_since = kept::started_at(&datastore, lineage).await?;
            if kept_since.is_some_and(|started| time.is_none_or(|time| started < time)) {
                return Ok(None);
            }
            let root = printable(&datastore.root().to_string());
            output::note(format!("That is a lineage of {root}, so its history is used"));
            datastore
        }
    };
    History::open(&datastore).await.map(Some)
}

/// Takes a turn in which the copy gets the content of an earlier point.
pub async fn rollback(
    opened: &Opened,
    to: &Found,
    interruption: &mut Interruption,
) -> Result<RolledBack> {
    if opened.enclosing_turn()?.is_some() {
        return Err(Error::usage(
            "`rollback` takes a turn of its own, so it cannot run inside a `write`",
        ));
    }
    let checkout = &opened.checkout;
    let (datastore, db, events) = (&checkout.datastore, checkout.copy.db(), &checkout.events);
    // Before the turn, so that the download delays no other writer.
    let earlier = tokio::select! {
        biased;
        cancelled = interruption.cancelled() => return Err(cancelled),
        fetched = opened.shown(Earlier::fetch(datastore, contents_of, to, db, events)) => fetched?,
    };

    let turn = interruption.begin(opened).await?;
    let work = async {
        // The tag is of a head, so a head must cover all that the copy holds.
        let provenance = checkout.copy.state().provenance;
        let is_published = provenance.approved.is_some_and(|it| !it.is_pending)
            && History::open(datastore).await?.last_writer()
                == provenance.covered.map(|it| it.writer_fence);
        if !is_published {
            interruption.confirm(opened, &turn).await?;
        }
        let author = Author::new(turn.ready.fence, checkout.machine.me());
        let undo = roll_back(datastore, &checkout.copy, &author, &earlier, events).await;
        if undo.is_err() && !turn.has_committed().await {
            // A lineage that this turn has started would otherwise stay without a head.
            let _ = interruption.confirm(opened, &turn).await;
        }
        let undo = undo.map_err(|error| error.with_commits(Commits::NothingWritten))?;
        interruption.confirm(opened, &turn).await?;
        let now = async { History::open(datastore).await?.latest().await };
        let now = now.await.map_err(|error| error.with_commits(Commits::Acknowledged))?;
        Ok(RolledBack { to: to.point.clone(), undo, now })
    };
    let outcome = work.await;
    turn.release().await;
    outcome
}
