//! Restoring a head.

use sidecar::{Result, Txid};

use crate::copy::{Local, LocalCopy};
use crate::{Datastore, Events, Fence, Sight};

pub struct Update {}

impl Update {
    pub async fn prepare(_: &Datastore, _: &LocalCopy, _: &Sight, _: &Events) -> Result<Self> {
        todo!()
    }

    pub async fn install(self, _: &Local) -> Result<()> {
        todo!()
    }
}

impl Datastore {
    /// The highest TXID that a lineage's replica restores.
    pub(crate) async fn restorable(&self, lineage: Fence) -> Result<Option<Txid>> {
        Ok(self.ask(self.replica(lineage).list()).await?.points().last().copied())
    }
}
