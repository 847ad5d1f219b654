//! Looking at a whole datastore without writing to it.

use base::{Code, Error, Kind, Result};

use crate::lease::LeaseState;
use crate::view::{Known, View};
use crate::{Datastore, Fence, Marker};

/// A datastore that may be read and written.
#[derive(Clone, Debug)]
pub struct Sight {
    /// `None` for an empty prefix.
    pub marker: Option<Marker>,
    pub view: View,
}

impl Sight {
    pub fn datastore_id(&self) -> Option<String> {
        self.marker.as_ref()?.id.clone()
    }
}

/// A datastore as an operator sees it, whatever state it is in.
#[derive(Clone, Debug)]
pub struct Survey {
    /// False for an empty prefix.
    pub exists: bool,
    /// The highest fence. [`LeaseState::tenancy`] says whether it is held.
    pub lease: Option<LeaseState>,
    /// Every lineage, with [`View::current`] and [`View::chain`].
    pub view: View,
    /// The lineages that the current one forks from.
    pub forks: Vec<Fence>,
    /// What a read or a write would be refused with.
    pub refusal: Option<Error>,
}

impl Datastore {
    /// Reads the marker and the lineages, and refuses what no turn may build on.
    pub async fn sight(&self, known: &mut Known) -> Result<Sight> {
        let sight = self.unvetted_sight(known).await?;
        self.vet(&sight.view).await?;
        Ok(sight)
    }

    pub(crate) async fn unvetted_sight(&self, known: &mut Known) -> Result<Sight> {
        let (marker, view) = tokio::join!(biased; self.marker(), self.view(known));
        Ok(Sight { marker: marker?, view: view? })
    }

    /// Refuses another root, unusable records, a filesystem datastore and a fork.
    pub async fn vet(&self, view: &View) -> Result<()> {
        if let Some(refusal) = view.refusal() {
            return Err(refusal);
        }
        if view.lineages.is_empty() {
            self.refuse_unreplicated().await?;
        }
        view.forked(&self.forks(view).await?).map_or(Ok(()), Err)
    }

    /// A collection deletes the replica first, so a lineage that still restores is no leftover.
    async fn forks(&self, view: &View) -> Result<Vec<Fence>> {
        let mut forks = Vec::new();
        for head in view.suspected_forks() {
            if self.restorable(head.fence).await? >= Some(head.txid) {
                forks.push(head.fence);
            }
        }
        Ok(forks)
    }

    /// Fails only if the prefix is no datastore or cannot be read.
    pub async fn survey(&self) -> Result<Survey> {
        let mut known = Known::default();
        let (Sight { marker, view }, lease) =
            tokio::try_join!(biased; self.unvetted_sight(&mut known), self.lease())?;
        let refusal = match self.vet(&view).await {
            Err(error) if !matches!(error.kind, Kind::Refused | Kind::Damaged) => {
                return Err(error);
            }
            vetted => vetted.err(),
        };
        let forks = match &refusal {
            Some(error) if error.has_code(Code::LineageForked) => self.forks(&view).await?,
            _ => Vec::new(),
        };
        Ok(Survey { exists: marker.is_some(), lease, view, forks, refusal })
    }
}
