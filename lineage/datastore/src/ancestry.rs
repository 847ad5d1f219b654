//! Which heads the current lineage descends from, for a database that is no commit log.
//!
//! Collection deletes a lineage's records, and such a database has no commits to compare. Without
//! this record, a restore could not tell a copy that is merely behind from one that has commits
//! which the datastore lost when it was put back from a backup.

use base::{Result, Txid};
use replica::FileId;
use serde::{Deserialize, Serialize};

use crate::copy::Local;
use crate::record::{Head, decode, txid};
use crate::{Datastore, Fence, TurnContext};

/// swamp never looks at it.
const KEY: &str = "_control/sidecar-ancestry.json";
/// They must fit in one record.
const LINKS_MAX: usize = 500;
const HASH_CHARS: usize = 16;

/// The lineage `child` went on from `parent` at `txid`.
#[derive(Serialize, Deserialize)]
struct Link {
    parent: Fence,
    /// The beginning of the hash of the parent's `started.json`.
    start: String,
    #[serde(with = "txid")]
    txid: Txid,
    child: Fence,
}

/// The same datastore, which knows the record as it is now. While `head` is current, the links that
/// lead to it do not change.
pub async fn read_ahead(datastore: &Datastore, head: &Head) -> Result<Datastore> {
    let found = if head.mark.cursor == 0 { datastore.fetch(KEY).await? } else { None };
    Ok(found.map_or_else(|| datastore.clone(), |record| datastore.with_record(KEY, record)))
}

async fn read(turn: TurnContext<'_>) -> Result<Vec<Link>> {
    Ok(turn.datastore.fetch(KEY).await?.and_then(|bytes| decode(&bytes)).unwrap_or_default())
}

/// Records that the lineage `child` goes on from the current head.
pub(crate) async fn record(turn: TurnContext<'_>, child: Fence) -> Result<()> {
    let Some(head) = turn.state.current().filter(|head| head.mark.cursor == 0) else {
        return Ok(());
    };
    let hash = turn.state.lineages[&head.fence].start_hash.as_deref().unwrap_or_default();
    let mut links = read(turn).await?;
    // An earlier child of this parent was never published.
    links.retain(|link| link.parent < head.fence);
    let start = hash.chars().take(HASH_CHARS).collect();
    links.push(Link { parent: head.fence, start, txid: head.txid, child });
    turn.datastore.overwrite(KEY, &&links[links.len().saturating_sub(LINKS_MAX)..]).await
}

/// Whether the current head is known not to descend from the last one that the copy held.
pub async fn excludes(turn: TurnContext<'_>, local: &Local) -> Result<bool> {
    let (Some(head), Some(covered)) = (turn.state.current(), &local.provenance.covered) else {
        return Ok(false);
    };
    let at = &covered.position;
    if head.mark.cursor > 0 || head.fence < at.lineage_fence {
        return Ok(false);
    }
    if head.fence == at.lineage_fence {
        // A lineage that was put back together with its writer uses its TXIDs again.
        let header = turn.datastore.replica(head.fence).header(FileId::level0(at.txid)).await;
        let stored = header.ok().flatten().and_then(|header| Some(header.digest?.to_string()));
        return Ok(stored.is_some() && covered.digest.is_some() && stored != covered.digest);
    }
    let is_other_start = |link: &Link| {
        local.provenance.starts.get(&link.parent).is_some_and(|it| !it.starts_with(&link.start))
    };
    let links = read(turn).await?;
    let link = links.iter().find(|link| (link.parent..link.child).contains(&at.lineage_fence));
    Ok(link
        .is_some_and(|it| it.parent != at.lineage_fence || it.txid < at.txid || is_other_start(it)))
}
