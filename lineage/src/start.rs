//! Starting a lineage.

use sidecar::Result;

use crate::copy::LocalCopy;
use crate::view::{Lineage, View};
use crate::{Datastore, Events, Fence};

pub enum Base {
    Parent,
    Image,
}

pub struct NewLineage<'a> {
    pub datastore: &'a Datastore,
    pub copy: &'a LocalCopy,
    pub view: &'a View,
    pub events: &'a Events,
    pub fence: Fence,
    pub holder: String,
}

impl NewLineage<'_> {
    pub async fn start(self, _: Base) -> Result<Lineage> {
        todo!()
    }
}
