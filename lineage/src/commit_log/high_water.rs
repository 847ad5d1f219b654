use std::path::Path;

use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use sidecar::Result;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HighWaters {}

impl HighWaters {
    /// The high waters of `other` that are above those of `kept`.
    pub fn above(_other: &Connection, _kept: &Connection) -> Result<Self> {
        todo!()
    }

    /// Adds these to the ones that wait beside the copy at `db_path`, durably.
    pub fn leave_beside(&self, _db_path: &Path) -> Result<()> {
        todo!()
    }

    /// Raises the copy to the high waters that wait beside it, and tells whether it changed.
    pub fn raise_waiting(_db: &Connection, _db_path: &Path) -> Result<bool> {
        todo!()
    }
}
