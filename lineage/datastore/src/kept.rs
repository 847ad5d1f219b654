//! Lineages that stay in the bucket until an operator drops them.
//!
//! swamp sweeps no chunks while any lineage but the current one has a start, a head or a
//! confirmation. So a kept lineage's records move into its `kept.json`, which blocks nothing.

use base::{Result, Txid};
use futures::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::record::{Head, Part, Start, decode};
use crate::state::{self, Lineage, StateCache};
use crate::{Datastore, DatastoreState, Event, Fence};

/// `kept.json`. swamp writes `{}`, and goes by its existence.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Kept {
    /// It is kept for uploads that no head covers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    unpublished: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    records: Option<Records>,
    /// The fence of the datastore's last writer when the records were saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    retired: Option<Fence>,
}

#[derive(Serialize, Deserialize)]
struct Records {
    #[serde(skip_serializing_if = "Option::is_none")]
    start: Option<Start>,
    #[serde(skip_serializing_if = "Option::is_none")]
    head: Option<Head>,
    confirmed: bool,
}

async fn read(datastore: &Datastore, lineage: Fence) -> Result<Kept> {
    let bytes = datastore.fetch(&Part::Kept.key(lineage)).await?;
    Ok(bytes.and_then(|bytes| decode(&bytes)).unwrap_or_default())
}

/// Protects a lineage from collection, ours and swamp's.
pub(crate) async fn keep(datastore: &Datastore, lineage: Fence) -> Result<()> {
    datastore.ensure(&Part::Kept.key(lineage), &Kept::default()).await
}

/// The same for a lineage whose writer uploaded as far as `newest` without publishing that.
/// Returns the warning for the user.
pub(crate) async fn keep_uploads(
    datastore: &Datastore,
    lineage: Fence,
    newest: Txid,
) -> Result<Event> {
    let record = Kept { unpublished: true, ..Kept::default() };
    datastore.ensure(&Part::Kept.key(lineage), &record).await?;
    Ok(Event::Warning(format!(
        "an earlier writer uploaded commits that it never published, up to TXID {newest} of \
         lineage {lineage}. The history goes on without them, and that lineage is kept: \
         `swamp-sidecar lineage export {lineage} --replica URL` gets them, and `lineage drop` deletes them"
    )))
}

pub(crate) async fn is_kept_for_uploads(datastore: &Datastore, lineage: &Lineage) -> Result<bool> {
    Ok(lineage.is_kept() && read(datastore, lineage.fence).await?.unpublished)
}

/// When a lineage was started, if it is a kept one.
pub async fn started_at(datastore: &Datastore, lineage: Fence) -> Result<Option<Timestamp>> {
    let state = state::read_unchecked(datastore, &mut StateCache::default()).await?;
    let state = with_saved_records(datastore, state).await?;
    let kept = state.lineages.get(&lineage).filter(|it| it.is_kept());
    Ok(kept.and_then(|it| it.start.as_ref()?.started_at.parse().ok()))
}

/// For each kept lineage, the fences between which it was written. One that is not retired has no end.
pub(crate) async fn spans(datastore: &Datastore) -> Result<Vec<(Fence, Option<Fence>)>> {
    let state = state::read_unchecked(datastore, &mut StateCache::default()).await?;
    let kept: Vec<_> =
        state.lineages.values().filter(|it| it.is_kept()).map(|it| it.fence).collect();
    let span = |fence| async move { Ok((fence, read(datastore, fence).await?.retired)) };
    try_join_all(kept.into_iter().map(span)).await
}

/// Keeps a lineage below the current one, and moves its records into `kept.json`.
pub(crate) async fn retire(datastore: &Datastore, lineage: &Lineage) -> Result<()> {
    // Records are deleted only once they are saved. If they are not saved yet, `lineage` has all.
    let mut kept = read(datastore, lineage.fence).await?;
    if kept.records.is_none() {
        let Lineage { start, head, confirmed, .. } = lineage.clone();
        kept.records = Some(Records { start, head, confirmed });
        let state = state::read_lineages(datastore, &mut StateCache::default()).await?;
        kept.retired = state.current().map(|head| head.writer_fence);
        let key = Part::Kept.key(lineage.fence);
        datastore.overwrite(&key, &kept).await?;
    }
    delete_records(datastore, lineage).await
}

/// All but `kept.json`, with the start last: a lineage that lacks it may be deleted by anybody.
pub(crate) async fn delete_records(datastore: &Datastore, lineage: &Lineage) -> Result<()> {
    let heads = lineage.writers().map(|writer| Part::Head(writer).key(lineage.fence));
    datastore.delete(&heads.collect::<Vec<_>>()).await?;
    for part in [Part::Confirmed, Part::Started] {
        if lineage.parts.contains(&part) {
            datastore.delete(&[part.key(lineage.fence)]).await?;
        }
    }
    Ok(())
}

/// The state for an operator, in which kept lineages have their records again. No turn may use it,
/// since swamp does not see those.
pub async fn with_saved_records(
    datastore: &Datastore,
    mut state: DatastoreState,
) -> Result<DatastoreState> {
    let kept = state.lineages.values_mut().filter(|lineage| lineage.is_kept());
    try_join_all(kept.map(async |lineage| {
        if let Some(saved) = read(datastore, lineage.fence).await?.records {
            (lineage.start, lineage.head) = (saved.start, saved.head);
            lineage.confirmed = saved.confirmed;
        }
        Result::<()>::Ok(())
    }))
    .await?;
    Ok(state)
}
