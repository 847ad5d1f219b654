//! What changes when the replica is a lineage of a datastore.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base::{Code, Error, Result, Txid};

use crate::settings::Settings;

/// The least time between looks at the published head, while it holds maintenance back.
const HEAD_PAUSE: Duration = Duration::from_secs(5);

/// What the replicator must know of the datastore that its replica belongs to.
#[async_trait]
pub trait Lineage: Send + Sync {
    async fn standing(&self) -> Result<Standing>;

    /// A TXID below the head, from which on each must stay exactly restorable for now.
    fn oldest_needed(&self) -> Option<Txid> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// `head` is the highest TXID known to be published. It and all above stay exactly restorable.
    Current {
        head: Option<Txid>,
    },
    Superseded,
}

/// A standing that does not change, for a caller that holds the lease throughout.
#[async_trait]
impl Lineage for Standing {
    async fn standing(&self) -> Result<Standing> {
        Ok(*self)
    }
}

/// Who makes sure that the replica has one writer, and the right database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The replicator does, by admission and create-only uploads.
    Admission,
    /// The datastore's turns do.
    Lease,
}

/// The rules on which a replica is written.
pub struct Terms {
    lineage: Option<Arc<dyn Lineage>>,
    pub guard: Guard,
    /// How long a commit waits for a sync before it is uploaded unasked.
    pub upload_delay: Duration,
    /// The least time between runs of maintenance that nobody asked for.
    pub maintenance_pause: Option<Duration>,
}

impl Terms {
    pub fn new(lineage: Option<Arc<dyn Lineage>>, settings: &Settings) -> Self {
        let (guard, upload_delay, maintenance_pause) = match lineage {
            // Only a published head makes a lineage's uploads visible, and a sync comes before that.
            Some(_) => (Guard::Lease, settings.sync_interval, Some(HEAD_PAUSE)),
            None => (Guard::Admission, Duration::ZERO, None),
        };
        Self { lineage, guard, upload_delay, maintenance_pause }
    }

    /// The published head. A superseded lineage is a refusal, which ends the replicator.
    pub async fn head(&self) -> Result<Option<Txid>> {
        let Some(lineage) = &self.lineage else { return Ok(None) };
        match lineage.standing().await? {
            Standing::Current { head } => Ok(head),
            Standing::Superseded => {
                Err(Error::of(Code::LineageSuperseded, "a newer lineage has superseded this one"))
            }
        }
    }

    /// The oldest TXID that must stay exactly restorable, given the published head.
    pub fn keep_from(&self, head: Option<Txid>) -> Option<Txid> {
        let head = head.unwrap_or(Txid::FIRST);
        self.lineage.as_ref().map(|it| it.oldest_needed().map_or(head, |oldest| oldest.min(head)))
    }
}
