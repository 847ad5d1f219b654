//! A replica: LTX files under one prefix of a store.

use crate::storage::SharedStore;

#[derive(Clone)]
pub struct Replica {
    pub store: SharedStore,
    /// Empty, or ending in `/`.
    pub prefix: String,
}

impl Replica {
    pub fn new(store: SharedStore, prefix: impl Into<String>) -> Self {
        Self { store, prefix: prefix.into() }
    }
}
