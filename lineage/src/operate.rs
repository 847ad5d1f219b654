//! An operator's ways out.

use std::path::Path;

use sidecar::{Result, Txid};

use crate::holder::Machine;
use crate::{Datastore, Events, Fence};

pub struct Chosen {
    pub current: Fence,
    pub kept: Vec<Fence>,
}

impl Datastore {
    pub async fn export(&self, _: Fence, _: &Path, _: &Events) -> Result<Txid> {
        todo!()
    }

    pub async fn choose(&self, _: Fence, _: &dyn Machine) -> Result<Chosen> {
        todo!()
    }

    pub async fn drop_kept(&self, _: Fence) -> Result<()> {
        todo!()
    }
}
