//! Starting a lineage, on the parent's files where they can be trusted.

use base::clock::blocking;
use base::{Code, Error, Result};
use engine::restore::{self, Seeding};
use engine::state_dir::StateDir;

use crate::contents::ContentsOf;
use crate::copy::{LocalCopy, Previous, SnapshotTxid, Verdict, Writing};
use crate::decide::is_from_elsewhere;
use crate::record::{FormatOne, Head, Part, Start, encode, stamp};
use crate::spent::spent_in;
use crate::state::{Lineage, start_hash};
use crate::update::request_for;
use crate::{Datastore, DatastoreState, Event, Events, Fence};

/// What a new lineage's replica starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// A server-side copy of the current head, or an image if that fails.
    Parent,
    /// Nothing: the sidecar uploads an image.
    Image,
}

/// A lineage that the writer at `fence` is about to start. Its copy is current, its sidecar stopped.
pub struct NewLineage<'a> {
    pub datastore: &'a Datastore,
    pub copy: &'a LocalCopy,
    pub contents_of: ContentsOf,
    pub state: &'a DatastoreState,
    pub events: &'a Events,
    pub fence: Fence,
    pub holder: String,
}

impl NewLineage<'_> {
    /// `lineage.json` is written last, so a start that is cut short is never continued.
    pub async fn start(self, base: Base) -> Result<Lineage> {
        let Self { datastore, copy, state, fence, .. } = self;
        let (parent, mut local) = (state.current(), copy.state());
        if is_from_elsewhere(state, &local, state.datastore_id().as_deref()) {
            copy.forget_spent_versions()?;
        }
        let lineage = datastore
            .watched(async {
                let follows = parent.map(|head| head.fence);
                let create = create_start(datastore, fence, follows, self.holder.clone());
                let (lineage, ()) = tokio::try_join!(biased; create, self.save_spent_versions())?;
                datastore.clock().reach("turn: lineage started").await;
                if let Some(parent) = parent.filter(|_| base == Base::Parent) {
                    self.seed(parent).await?;
                }
                Ok(lineage)
            })
            .await?;

        if parent.is_none() {
            // Whatever the copy came from, it now belongs to this datastore. That mends a lost one,
            // and looks just like a typo in the URL or a share that is not mounted.
            if let Some(last) = &local.position {
                (self.events)(Event::Warning(format!(
                    "this copy was last used with {}, but {} is empty; the copy now starts a new history there",
                    last.replica_root,
                    datastore.root()
                )));
            }
            copy.forget()?;
            copy.clear_verdict()?;
            local.ties = Default::default();
        }
        local.ties.starts.retain(|&tied, _| parent.is_some_and(|head| head.fence == tied));
        local.ties.starts.extend(lineage.start_hash.clone().map(|hash| (fence, hash)));
        copy.set_ties(&local.ties)?;
        let previous = local.writing.into_iter().flat_map(|old| {
            let last = Previous { replica_root: old.replica_root, fence: old.lineage_fence };
            old.previous_lineages.into_iter().chain([last])
        });
        copy.set_writing(&Writing {
            replica_root: datastore.root().to_string(),
            lineage_fence: fence,
            last_fence: fence,
            previous_lineages: previous
                .filter(|it| state.lineages.contains_key(&it.fence))
                .collect(),
        })?;
        Ok(lineage)
    }

    async fn seed(&self, parent: &Head) -> Result<()> {
        let Self { datastore, copy, fence, .. } = *self;
        let (from, to) = (datastore.replica(parent.fence), datastore.replica(fence));
        let state_dir = StateDir::beside(copy.db());
        match restore::seed(&from, parent.txid, &to, &state_dir, datastore.clock()).await? {
            Seeding::Declined(reason) => {
                tracing::debug!(%reason, "the lineage starts from an image")
            }
            // The same files, so the same verdict, as old as it was.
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

    /// Uploads that no head covers are given up here, but a checkout may have shown their versions.
    async fn save_spent_versions(&self) -> Result<()> {
        let Self { datastore, copy, contents_of, state, events, .. } = *self;
        let current = state.current();
        if !copy.with_contents(contents_of, |contents, _| Ok(contents.has_history())).await? {
            return Ok(());
        }
        for lineage in state.ours().filter(|it| current.is_none_or(|head| it.fence >= head.fence)) {
            let spent =
                spent_in(datastore, contents_of, lineage, false, request_for(copy, events), events)
                    .await?;
            let Some(spent) = spent else { continue };
            let db = copy.db().to_owned();
            blocking(move || spent.leave_beside(&db)).await?;
        }
        Ok(())
    }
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
