//! Finding, reading and bringing back the earlier states of a plain replica or a datastore.

mod comparing;
mod datastore_history;
mod datastore_rollback;
mod finding;
mod querying;
mod rolling_back;
mod tagging;

use serde_json::Value;

use crate::support::one_replica::{NO_COMPACTION, Scene, id};
use crate::support::*;

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}
