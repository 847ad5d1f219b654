//! Deleting what nobody needs any more: superseded lineages and old heads. Each head goes into
//! the history first.

use std::collections::BTreeMap;

use base::{Context, Kind, Result, Txid};
use replica::{FileId, Level};

use crate::record::{PRUNE_EVERY, Part, REPLICAS};
use crate::state::{self, Disposal, Lineage, StateCache};
use crate::uploads::is_inherited;
use crate::{Datastore, DatastoreState, Events, Fence, history, kept};

/// For a lineage that a new one has left behind: the TXID up to which deleting it loses nothing.
pub type Expendable = BTreeMap<Fence, Option<Txid>>;

/// Collects below `published`, which the caller has confirmed under the lease.
pub async fn collect(
    datastore: &Datastore,
    published: Fence,
    expendable: Expendable,
    mut cache: StateCache,
    events: &Events,
) -> Result<()> {
    let listing = datastore.ask(datastore.records().children(REPLICAS));
    let (state, replicas) =
        tokio::try_join!(biased; state::read_lineages(datastore, &mut cache), listing)?;
    if state.current().is_none_or(|head| head.fence < published) {
        // Its records have been damaged since, and readers depend on what is below it.
        return Ok(());
    }
    // The next turn on this copy may end its sidecar soon, so what the history has already goes
    // while the rest is being kept.
    let doomed = state.collection(published);
    let early = async {
        let kept = history::kept_through(datastore, &state).await?;
        let count = doomed.partition_point(|(lineage, _)| Some(lineage.fence) <= kept);
        dispose(datastore, published, &doomed[..count], &expendable, events).await.map(|()| count)
    };
    let (kept, gone) = tokio::join!(biased; keep_history(datastore, &state), early);
    dispose(datastore, published, &doomed[kept.and(gone)?..], &expendable, events).await?;
    // A stale sidecar can upload after its lineage is gone.
    for fence in replicas.iter().filter_map(|name| Fence::from_padded(name.strip_suffix('/')?)) {
        if fence < published && !state.lineages.contains_key(&fence) {
            datastore.delete(&replica_keys(datastore, fence).await?).await?;
        }
    }
    Ok(())
}

async fn dispose(
    datastore: &Datastore,
    published: Fence,
    doomed: &[(&Lineage, Disposal)],
    expendable: &Expendable,
    events: &Events,
) -> Result<()> {
    for &(lineage, disposal) in doomed {
        let fence = lineage.fence;
        if disposal == Disposal::Delete {
            let head = lineage.head.as_ref().map(|head| head.txid);
            let limit = expendable.get(&fence).copied().unwrap_or(head);
            let (newest, keys) =
                tokio::join!(biased; datastore.restorable(fence), replica_keys(datastore, fence));
            match newest {
                Ok(Some(newest))
                    if Some(newest) > limit
                        && !is_inherited(datastore, lineage, Some(published)).await? =>
                {
                    events(kept::keep_uploads(datastore, fence, newest).await?);
                }
                Ok(_) => {
                    datastore.delete(&keys?).await?;
                    kept::delete_records(datastore, lineage).await?;
                    continue;
                }
                // Files in a layout that we cannot read may hold anything.
                Err(error) if error.kind == Kind::Refused => {}
                Err(error) => return Err(error),
            }
        }
        kept::retire(datastore, lineage).await?;
    }
    Ok(())
}

/// In an order that lets the next attempt finish the job, and never looks like a fork.
pub(crate) async fn delete_kept(datastore: &Datastore, lineage: &Lineage) -> Result<()> {
    datastore.delete(&replica_keys(datastore, lineage.fence).await?).await?;
    kept::delete_records(datastore, lineage).await?;
    datastore.delete(&[Part::Kept.key(lineage.fence)]).await
}

async fn replica_keys(datastore: &Datastore, lineage: Fence) -> Result<Vec<String>> {
    let replica = datastore.replica(lineage);
    let files = datastore.ask(replica.store.list(&replica.prefix)).await?;
    let mut keys: Vec<_> = files.into_iter().map(|file| file.key).collect();
    if replica.store.capabilities().leaves_temp_files {
        // No listing shows a killed upload's temporary file. It goes with any deletion in its directory.
        let first_at = |level| FileId { level, ..FileId::level0(Txid::FIRST) };
        keys.extend(Level::all().map(|level| replica.key(first_at(level))));
    }
    Ok(keys)
}

/// Puts the heads of `state` into the history, and deletes those that are old.
pub async fn keep_history(datastore: &Datastore, state: &DatastoreState) -> Result<()> {
    Box::pin(history::keep(datastore, state)).await.during(|| "keep the history")?;
    let Some(head) = state.current() else { return Ok(()) };
    let old = prunable(state.lineages[&head.fence].writers(), head.writer_fence);
    datastore.delete(&old.map(|old| Part::Head(old).key(head.fence)).collect::<Vec<_>>()).await
}

/// The head before the last sixteenth stays, for a reader that has just listed it as the newest.
fn prunable(heads: impl Iterator<Item = Fence>, newest: Fence) -> impl Iterator<Item = Fence> {
    let floor = newest.get() - newest.get() % PRUNE_EVERY;
    let mut lower: Vec<_> = heads.filter(|head| head.get() < floor).collect();
    lower.pop();
    lower.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::tests::fence;

    #[test]
    fn heads_are_pruned_up_to_the_one_before_a_sixteenth_fence() {
        let pruned = |heads: std::ops::RangeInclusive<u64>| {
            prunable(heads.clone().map(fence), fence(*heads.end()))
                .map(Fence::get)
                .collect::<Vec<_>>()
        };
        assert_eq!(pruned(12..=16), [12, 13, 14]);
        assert_eq!(pruned(1..=15), [0; 0]);
        assert_eq!(pruned(15..=31), [0; 0]);
        assert_eq!(pruned(15..=40), Vec::from_iter(15..=30));
    }
}
