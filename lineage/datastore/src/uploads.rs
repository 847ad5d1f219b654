//! Looking into a lineage that the history leaves behind, for what would be lost with it.

use std::collections::BTreeSet;

use base::{Context, Error, Kind, Result, Txid};
use engine::restore::{self, Request, Target};
use replica::seed::is_only_seeded;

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

/// Whether a lineage has only what a seeding, finished or not, has copied from its parent. That is
/// nobody's unpublished work. `current` was seeded from the same files, and outlives the parent.
pub async fn is_inherited(
    datastore: &Datastore,
    lineage: &Lineage,
    current: Option<Fence>,
) -> Result<bool> {
    let parent = lineage.start.as_ref().and_then(|start| start.follows);
    let Some(parent) = parent.filter(|_| lineage.head.is_none()) else { return Ok(false) };
    let relatives = [Some(parent), current].into_iter().flatten().map(|it| datastore.replica(it));
    match is_only_seeded(&datastore.replica(lineage.fence), relatives.collect()).await {
        Err(error) if error.kind != Kind::Unavailable => Ok(false),
        answer => answer,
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
