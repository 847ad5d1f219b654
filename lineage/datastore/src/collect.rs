//! Deleting what nobody needs any more: superseded lineages and old heads.

use std::collections::BTreeMap;

use base::{Kind, Result, Txid};
use replica::{FileId, Level};

use crate::record::{Part, REPLICAS};
use crate::state::{self, Disposal, Lineage, StateCache};
use crate::{Datastore, Events, Fence, kept};

/// The writer at every fence that this divides prunes heads.
const PRUNE_EVERY: u64 = 16;
const PRUNE_HEADS_MAX: usize = 64;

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
    for (lineage, disposal) in state.collection(published) {
        let fence = lineage.fence;
        if disposal == Disposal::Delete {
            let head = lineage.head.as_ref().map(|head| head.txid);
            let limit = expendable.get(&fence).copied().unwrap_or(head);
            let (newest, keys) =
                tokio::join!(biased; datastore.restorable(fence), replica_keys(datastore, fence));
            match newest {
                Ok(Some(newest)) if Some(newest) > limit => {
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
    // A stale sidecar can upload after its lineage is gone.
    for fence in replicas.iter().filter_map(|name| Fence::from_padded(name.strip_suffix('/')?)) {
        if fence < published && !state.lineages.contains_key(&fence) {
            datastore.delete(&replica_keys(datastore, fence).await?).await?;
        }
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

/// Deletes old heads of a lineage, if that falls to the `writer` who has just published there.
pub async fn prune_heads(datastore: &Datastore, lineage: &Lineage, writer: Fence) -> Result<()> {
    let old = prunable(lineage.writers(), writer);
    datastore.delete(&old.map(|old| Part::Head(old).key(lineage.fence)).collect::<Vec<_>>()).await
}

/// The head before the writer's own stays, for a reader that has just listed it as the newest.
fn prunable(heads: impl Iterator<Item = Fence>, writer: Fence) -> impl Iterator<Item = Fence> {
    let is_due = writer.get().is_multiple_of(PRUNE_EVERY);
    let mut lower: Vec<_> = heads.filter(|&head| is_due && head < writer).collect();
    lower.pop();
    lower.into_iter().take(PRUNE_HEADS_MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::tests::fence;

    #[test]
    fn every_sixteenth_writer_prunes_all_but_the_newest_lower_head() {
        let pruned = |heads: std::ops::Range<u64>, writer| {
            prunable(heads.map(fence), fence(writer)).map(Fence::get).collect::<Vec<_>>()
        };
        assert_eq!(pruned(12..18, 16), [12, 13, 14]);
        assert_eq!(pruned(1..17, 17), [0; 0]);
        assert_eq!(pruned(1..96, 96), Vec::from_iter(1..=64));
    }
}
