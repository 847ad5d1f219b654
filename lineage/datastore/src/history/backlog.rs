//! The heads that are not yet points, and where heads may have been lost before anybody saw them.

use std::collections::BTreeSet;

use base::Result;
use futures::{StreamExt, TryStreamExt, stream};
use store::Entry;

use super::names::{Place, Published, STATE};
use super::record;
use crate::record::{Head, PRUNE_EVERY, Part, decode};
use crate::state::{self, Lineage};
use crate::{Datastore, DatastoreState, Fence, StateCache};

const REQUESTS_MAX: usize = 16;

pub struct Backlog {
    /// The keys under `_history/state/`.
    pub keys: Vec<Entry>,
    /// The newest point.
    pub tip: Option<Place>,
    /// Oldest first.
    pub heads: Vec<Pending>,
}

#[derive(Clone, Copy, Debug)]
pub struct Pending {
    pub head: Published,
    pub follows_gap: bool,
}

impl Backlog {
    /// `state` must be read first. A writer notes a head before it overwrites it, so each head is
    /// then found in one place or the other.
    pub async fn read(datastore: &Datastore, state: &DatastoreState) -> Result<Self> {
        let (keys, tip) = read_tip(datastore).await?;
        let mut backlog = Self { keys, tip, heads: Vec::new() };
        let (Some(current), last) = (state.current().map(Published::of), tip.map(|it| it.head))
        else {
            return Ok(backlog);
        };
        if let Some(last) = last.filter(|last| last.id >= current.id) {
            if last != current && was_put_back(datastore, last).await? {
                backlog.heads.push(Pending { head: current, follows_gap: true });
            }
            return Ok(backlog);
        }

        let chain = state.chain();
        let noted = backlog.keys.iter().filter_map(|entry| Published::of_note_key(&entry.key));
        let mut heads: BTreeSet<_> =
            noted.filter(|head| chain.iter().any(|it| it.fence == head.lineage)).collect();
        for lineage in chain {
            heads.extend(heads_of(datastore, lineage, last).await?);
        }
        let mut previous = last;
        for head in heads.into_iter().filter(|head| head.id <= current.id) {
            if previous.is_none_or(|previous| previous.id < head.id) {
                let follows_gap =
                    previous.is_some_and(|it| may_lack_heads(state, &backlog.keys, it, head));
                backlog.heads.push(Pending { head, follows_gap });
                previous = Some(head);
            }
        }
        Ok(backlog)
    }
}

/// The keys under `_history/state/`, and the newest point.
pub async fn read_tip(datastore: &Datastore) -> Result<(Vec<Entry>, Option<Place>)> {
    let keys = datastore.ask(datastore.records().list(STATE)).await?;
    let tip = match keys.iter().filter_map(|entry| Place::of_tip_key(&entry.key)).max() {
        None => record::list(datastore).await?.pop().map(|(place, _)| place),
        tip => tip,
    };
    Ok((keys, tip))
}

/// The highest lineage that the history has no more use for.
pub async fn kept_through(datastore: &Datastore, state: &DatastoreState) -> Result<Option<Fence>> {
    let (keys, tip) = read_tip(datastore).await?;
    let Some(Place { head: last, .. }) = tip else { return Ok(None) };
    let chain = state.chain();
    let Some(at) = chain.iter().position(|it| it.fence == last.lineage) else { return Ok(None) };
    let newest = chain[at].published().map(Published::of);
    if newest.is_none_or(|newest| newest != last && newest.id <= last.id) {
        return Ok(None);
    }
    let child = at.checked_sub(1).map(|child| chain[child].fence);
    let is_done = newest == Some(last) && child.is_some_and(|it| is_last_before(&keys, last, it));
    Ok(if is_done { Some(last.lineage) } else { (last.lineage.get() - 1).try_into().ok() })
}

/// Whether no head came between this one and the start of a lineage, even if its own is gone: that
/// lineage is the very next turn's, and the writer has not noted that it went on.
fn is_last_before(keys: &[Entry], head: Published, lineage: Fence) -> bool {
    let note = head.note_key();
    lineage.get() == head.id.writer.get() + 1 && keys.iter().all(|entry| entry.key != note)
}

/// Whether the lineages have come back from a backup, and `_history/` has not. Otherwise the newest
/// point is ahead of a state only because that state was read earlier.
async fn was_put_back(datastore: &Datastore, last: Published) -> Result<bool> {
    let state = state::read_lineages(datastore, &mut StateCache::default()).await?;
    Ok(state.current().map(Published::of).is_some_and(|now| now != last && now.id <= last.id))
}

/// The heads of a lineage, from that of the writer of `last` on.
async fn heads_of(
    datastore: &Datastore,
    lineage: &Lineage,
    last: Option<Published>,
) -> Result<Vec<Published>> {
    let Some(newest) = lineage.published() else { return Ok(Vec::new()) };
    let first = last.map(|last| last.id.writer);
    let older = lineage.writers().filter(|&it| Some(it) >= first && it < newest.writer_fence);
    let read = |writer| async move {
        let bytes = datastore.fetch(&Part::Head(writer).key(lineage.fence)).await?;
        let fits = |head: &Head| (head.fence, head.writer_fence) == (lineage.fence, writer);
        Result::<_>::Ok(bytes.and_then(|bytes| decode(&bytes)).filter(fits))
    };
    let reads: Vec<_> = older.map(read).collect();
    let heads: Vec<_> = stream::iter(reads).buffered(REQUESTS_MAX).try_collect().await?;
    Ok(heads.iter().flatten().chain([newest]).map(Published::of).collect())
}

/// Whether swamp may have deleted heads between two that follow each other. We delete only heads
/// that are points.
fn may_lack_heads(
    state: &DatastoreState,
    keys: &[Entry],
    before: Published,
    after: Published,
) -> bool {
    let lineage = &state.lineages[&after.lineage];
    // Old heads are pruned lowest first.
    let may_be_pruned = lineage.writers().next() == Some(after.id.writer)
        && lineage.writers().skip(1).any(|writer| writer.get().is_multiple_of(PRUNE_EVERY));
    if before.lineage == after.lineage {
        return may_be_pruned && after.id.writer.get() > before.id.writer.get() + 1;
    }
    let parent = lineage.start.as_ref().and_then(|start| start.follows);
    let is_next = parent.is_some_and(|parent| parent <= before.lineage);
    let is_whole = state.lineages.get(&before.lineage).is_some_and(|it| it.published().is_some());
    let is_whole = is_whole || is_last_before(keys, before, after.lineage);
    !(is_next && is_whole) || (may_be_pruned && after.id.writer > after.lineage)
}
