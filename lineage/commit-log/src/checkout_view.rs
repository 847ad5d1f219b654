//! Making swamp rebuild the files that it derives from the log.
//!
//! swamp projects commits into its checkout and remembers how far it got. It looks for dropped
//! commits only after a restore of its own, so after one of ours it would go on showing them.

use std::path::Path;

use base::Result;
use serde_json::{Map, Value};

/// Does nothing unless `db` is the copy of a swamp checkout that has projected some commits.
pub fn invalidate(db: &Path) -> Result<()> {
    let copies = db.ancestors().nth(2).filter(|dir| dir.ends_with("_datastore_v3_copies"));
    let read_model = copies.map(|copies| copies.with_file_name("_read_model_v3"));
    let Some(read_model) = read_model.filter(|dir| dir.is_dir()) else { return Ok(()) };
    let path = read_model.join("checkout_view.json");
    let mut view: Map<String, Value> = datastore::files::read_json(&path).unwrap_or_default();
    view.insert("rebuilding".into(), true.into());
    base::files::replace_durably(&path, Value::from(view).to_string().as_bytes())
}
