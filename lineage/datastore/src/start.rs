//! Starting a lineage, on the parent's files where they can be trusted.

use base::clock::blocking;
use base::{Code, Error, Result, Txid};
use engine::restore::{self, Seeding};
use engine::state_dir::StateDir;
use futures::{FutureExt, TryFutureExt};

use crate::collect::Expendable;
use crate::copy::{OwnLineage, Previous, SnapshotTxid, Verdict};
use crate::decide::is_from_elsewhere;
use crate::record::{FormatOne, Head, Part, Start, encode, stamp};
use crate::state::{Lineage, start_hash};
use crate::{Datastore, Fence, TurnContext, ancestry, kept, uploads};

/// What a new lineage's replica starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// A server-side copy of the current head, or an image if that fails.
    Parent,
    /// Nothing: the sidecar uploads an image.
    Image,
}

/// A lineage that the writer at `fence` is about to start.
pub struct NewLineage {
    pub fence: Fence,
    pub holder: String,
    pub base: Base,
    /// The lineage that this copy wrote until now, if its uploads are in the copy, or in the kept
    /// copy of changes that the user has just discarded.
    pub own: Option<Fence>,
}

/// The copy must be current, and its sidecar stopped. `lineage.json` is written last, so a start
/// that is cut short is never continued.
pub async fn start(turn: TurnContext<'_>, new: NewLineage) -> Result<(Lineage, Expendable)> {
    let TurnContext { datastore, copy, state, .. } = turn;
    let NewLineage { fence, holder, base, own } = new;
    let (parent, local) = (state.current(), copy.state());
    if is_from_elsewhere(state, &local, state.datastore_id().as_deref()) {
        copy.forget_spent_versions()?;
    }
    let create = async {
        let lineage = create_start(datastore, fence, parent.map(|head| head.fence), holder).await?;
        datastore.clock().reach("turn: lineage started").await;
        Ok(lineage)
    };
    let create = create.shared();
    let seed = async {
        match parent.filter(|_| base == Base::Parent) {
            Some(parent) => seed(turn, parent, fence, create.clone().map_ok(drop)).await,
            None => Ok(()),
        }
    };
    let in_bucket = async {
        let (saved, recorded) = (save_unpublished(turn, own), ancestry::record(turn, fence));
        let (lineage, expendable, (), ()) =
            tokio::try_join!(biased; create.clone(), saved, seed, recorded)?;
        Ok((lineage, expendable))
    };
    let (lineage, expendable) = datastore.watched(in_bucket).await?;

    if parent.is_none() {
        // Whatever the copy came from, it now belongs to this datastore.
        copy.forget()?;
        copy.clear_verdict()?;
    }
    copy.edit_provenance(|provenance| {
        provenance.covered.take_if(|_| parent.is_none());
        provenance.starts.retain(|&known, _| parent.is_some_and(|head| head.fence == known));
        provenance.starts.extend(lineage.start_hash.clone().map(|hash| (fence, hash)));
    })?;
    let previous = local.writing.into_iter().flat_map(|old| {
        let last = Previous { replica_root: old.replica_root, fence: old.lineage_fence };
        old.previous_lineages.into_iter().chain([last])
    });
    copy.set_writing(&OwnLineage {
        replica_root: datastore.root().to_string(),
        lineage_fence: fence,
        last_fence: fence,
        previous_lineages: previous.filter(|it| state.lineages.contains_key(&it.fence)).collect(),
    })?;
    Ok((lineage, expendable))
}

/// Whether the copy has what its lineage `own` holds past its head.
pub async fn has_uploads_of(turn: TurnContext<'_>, own: Fence) -> Result<bool> {
    let TurnContext { datastore, contents_of, state, events, .. } = turn;
    let head = state.lineages[&own].published().map(|head| head.txid);
    let newest = datastore.restorable(own).await?.filter(|&newest| Some(newest) > head);
    let beyond =
        uploads::beyond(datastore, contents_of, own, newest, turn.restore_request(), events);
    Ok(!datastore.watched(beyond).await?.has_news)
}

/// The new lineage goes on without the uploads that no head covers. This keeps the lineages in which
/// those hold anything new, and saves the version numbers that they have used.
pub async fn save_unpublished(turn: TurnContext<'_>, own: Option<Fence>) -> Result<Expendable> {
    let TurnContext { datastore, copy, contents_of, state, events } = turn;
    let has_history = turn.with_contents(|contents, _| Ok(contents.has_history())).await?;
    let mut expendable = Expendable::from_iter(own.map(|own| (own, Txid::new(u64::MAX))));
    for lineage in state.ours().filter(|it| Some(it.fence) >= state.current().map(|it| it.fence)) {
        let (fence, head) = (lineage.fence, lineage.published().map(|head| head.txid));
        let is_own = Some(fence) == own;
        if (is_own || lineage.is_kept()) && !has_history {
            continue;
        }
        let newest = datastore.restorable(fence).await?;
        let newest =
            newest.filter(|&newest| Some(newest) > head || copy.state().provenance.truncated);
        if newest.is_some() && uploads::is_inherited(datastore, lineage, None).await? {
            expendable.entry(fence).or_insert(newest);
            continue;
        }
        let request = turn.restore_request();
        let beyond =
            uploads::beyond(datastore, contents_of, fence, newest, request, events).await?;
        if let Some(spent) = beyond.spent {
            let db = copy.db().to_owned();
            blocking(move || spent.leave_beside(&db)).await?;
        }
        if let Some(newest) = newest.filter(|_| beyond.has_news && !is_own) {
            events(kept::keep_uploads(datastore, fence, newest).await?);
        }
        expendable.entry(fence).or_insert(newest.or(head));
    }
    Ok(expendable)
}

async fn seed(
    turn: TurnContext<'_>,
    parent: &Head,
    fence: Fence,
    started: impl Future<Output = Result<()>>,
) -> Result<()> {
    let TurnContext { datastore, copy, .. } = turn;
    let (from, to) = (datastore.replica(parent.fence), datastore.replica(fence));
    let state_dir = StateDir::beside(copy.db());
    match restore::seed(&from, parent.txid, &to, &state_dir, started, datastore.clock()).await? {
        Seeding::Declined(reason) => tracing::debug!(%reason, "the lineage starts from an image"),
        // These are the parent's files, so its last verification holds for them too.
        Seeding::Seeded { txid, snapshot, .. } => {
            if let Some(verdict) = copy.verdict().filter(|verdict| verdict.ok) {
                let snapshot_txid = Some(SnapshotTxid(snapshot));
                copy.set_verdict(&Verdict {
                    lineage_fence: fence,
                    txid,
                    snapshot_txid,
                    ..verdict
                })?;
            }
        }
    }
    Ok(())
}

/// Creates `started.json`, and returns the lineage as a state would then show it.
pub(crate) async fn create_start(
    datastore: &Datastore,
    fence: Fence,
    follows: Option<Fence>,
    holder: String,
) -> Result<Lineage> {
    let start = Start {
        format: FormatOne,
        fence,
        holder,
        replica_root: datastore.root().to_string(),
        started_at: stamp(datastore.clock().now()),
        follows,
        chained: true,
    };
    if !datastore.create(&Part::Started.key(fence), &start).await? {
        let cause = format!("another writer has started lineage {fence}");
        return Err(Error::unavailable(cause).with_code(Code::WriterFenced));
    }
    Ok(Lineage {
        start_hash: Some(start_hash(&encode(&start))),
        start: Some(start),
        ..Lineage::listed(fence, [Part::Started].into())
    })
}
