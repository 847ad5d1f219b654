//! Who deletes the lineages that a turn has superseded: the sidecar if it can, or else the turn.

use base::Result;
use datastore::collect::{Expendable, collect};
use datastore::{DatastoreState, Fence};
use tokio_util::task::AbortOnDropHandle;

use super::Checkout;
use super::observation::Observation;
use crate::sidecars::InUse;

/// With more old lineages than this, sidecars are evidently not getting the work done, as on a
/// machine that ends with its command.
const LEFT_TO_SIDECARS_MAX: usize = 4;

/// The same for the heads of one lineage, which stay until they are in the history.
const HEADS_LEFT_MAX: usize = 200;

pub(super) enum Collection {
    BySidecar,
    ByTurn(AbortOnDropHandle<Result<()>>),
}

impl Collection {
    /// For a turn that has been acknowledged in `lineage`. `None` if there is nothing to collect.
    pub async fn start(
        Checkout { datastore, events, .. }: &Checkout,
        seen: &Observation,
        lineage: Fence,
        expendable: &Expendable,
        sidecar: Option<&dyn InUse>,
    ) -> Option<Self> {
        let old = seen.state.collection(lineage).len();
        let heads = seen.state.lineages.get(&lineage).map_or(0, |it| it.writers().count());
        if old == 0 && heads <= HEADS_LEFT_MAX {
            return None;
        }
        if datastore.is_remote()
            && heads <= HEADS_LEFT_MAX
            && old <= LEFT_TO_SIDECARS_MAX
            && follows_from_heads(expendable, &seen.state)
            && let Some(sidecar) = sidecar
            && sidecar.take_over_collection().await
        {
            return Some(Self::BySidecar);
        }
        let (datastore, events) = (datastore.clone(), events.clone());
        let (expendable, cache) = (expendable.clone(), seen.cache.clone());
        let run = async move {
            datastore.watched(collect(&datastore, lineage, expendable, cache, &events)).await
        };
        Some(Self::ByTurn(AbortOnDropHandle::new(tokio::spawn(run))))
    }

    /// Waits for the turn's own part.
    pub async fn finish(self) -> Result<()> {
        match self {
            Self::BySidecar => Ok(()),
            Self::ByTurn(run) => run.await.unwrap_or(Ok(())),
        }
    }
}

/// Whether anybody else would delete the same. Only the turn knows that uploads past a head hold
/// nothing new, and others would keep their lineage.
fn follows_from_heads(expendable: &Expendable, state: &DatastoreState) -> bool {
    expendable.iter().all(|(fence, &limit)| {
        state.lineages.get(fence).is_none_or(|it| it.head.as_ref().map(|head| head.txid) == limit)
    })
}
