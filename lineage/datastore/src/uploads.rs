//! Looking into a lineage that the history leaves behind, for what would be lost with it.

use std::collections::BTreeSet;

use base::{Context, Error, Kind, Result, Txid};
use engine::restore::{self, Request, Target};
use replica::point::header_at;

use crate::contents::{ContentsOf, Spent};
use crate::copy::database::open;
use crate::state::Lineage;
use crate::{Datastore, Event, Events, Fence, compare};

/// What a state of that lineage has beyond the database with which the history goes on.
pub(crate) struct Beyond {
    pub has_news: bool,
    /// Version numbers that a checkout may have shown, and that must not be used again.
    pub spent: Option<Box<dyn Spent>>,
}

pub(crate) fn warning(lineage: Fence, cause: &Error) -> Event {
    Event::Warning(format!(
        "lineage {lineage} cannot be read, so any data version numbers in it may be used again: {cause}"
    ))
}

/// Whether a lineage's state at `txid` is only its parent's at that TXID. A seeding that was cut
/// short leaves such a state, which is older than the head and is nobody's unpublished work.
pub async fn is_inherited(datastore: &Datastore, lineage: &Lineage, txid: Txid) -> Result<bool> {
    let parent = lineage.start.as_ref().and_then(|start| start.follows);
    let Some(parent) = parent.filter(|_| lineage.head.is_none()) else { return Ok(false) };
    let digest_in = async |fence| {
        let replica = datastore.replica(fence);
        Result::<_>::Ok(header_at(&replica, &replica.list().await?, txid).await?.digest)
    };
    match tokio::try_join!(biased; digest_in(lineage.fence), digest_in(parent)) {
        Ok((ours, parents)) => Ok(ours.is_some() && ours == parents),
        Err(error) if error.kind == Kind::Unavailable => Err(error),
        Err(_) => Ok(false),
    }
}

/// Compares the newest of `txids` that restores with the database `successor.db`, which is only read.
///
/// Damage is only a warning, since leaving a lineage is the way out of it. It counts as news.
pub(crate) async fn beyond(
    datastore: &Datastore,
    contents_of: ContentsOf,
    lineage: Fence,
    txids: impl IntoIterator<Item = Txid>,
    successor: Request,
    events: &Events,
) -> Result<Beyond> {
    let mut has_news = false;
    for txid in BTreeSet::from_iter(txids).into_iter().rev() {
        let request = Request { target: Target::Txid(txid), ..successor.clone() };
        match compare(datastore, contents_of, lineage, request)
            .await
            .during(|| format!("read TXID {txid}"))
        {
            Err(error) if error.kind != Kind::Unavailable => events(warning(lineage, &error)),
            found => return found.map(|it| Beyond { has_news: has_news || it.has_news, ..it }),
        }
        has_news = true;
    }
    Ok(Beyond { has_news, spent: None })
}

async fn compare(
    datastore: &Datastore,
    contents_of: ContentsOf,
    lineage: Fence,
    request: Request,
) -> Result<Beyond> {
    let (replica, successor) = (datastore.replica(lineage), request.db.clone());
    let mut state = restore::prepare(&replica, request, datastore.clock()).await?;
    let (found, restored) = state.fingerprints();
    if found == Some(restored) {
        return Ok(Beyond { has_news: false, spent: None });
    }
    state
        .inspect(move |left| {
            let successor = open(&successor)?;
            let has_tables = left.prepare("SELECT 1 FROM sqlite_schema")?.exists([])?;
            let spent = match contents_of(&successor)?.has_history() {
                true => contents_of(left)?.spent_beyond(left, &successor)?,
                false => None,
            };
            let has_news = has_tables && compare::news(contents_of, left, &successor)?.is_some();
            Ok(Beyond { has_news, spent })
        })
        .await
}
