use jiff::Timestamp;
use rusqlite::Connection;
use sidecar::Result;

use super::Mark;

/// Checks that a restored log passes through `mark`, drops the commits past it, and counts them.
pub fn truncate(_db: &Connection, _mark: &Mark, _now: Timestamp) -> Result<u64> {
    todo!()
}
