//! Reads a datastore as swamp would, and says what would stop swamp or lock it out.
//!
//! swamp cannot be run in the tests, so this stands in for it. It follows the description of swamp's
//! formats and shares no code with the product, so that a mistake there is not repeated here. It is
//! stricter than swamp: a record that swamp would silently ignore is an objection too.

/// Returns an objection unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($objection:tt)+) => {
        if !$condition {
            return Err(format!($($objection)+).into());
        }
    };
}

mod chunks;
mod commit;
mod control;
mod json;
mod log;
mod names;
mod partition;
mod planted;
mod view;

use std::collections::BTreeMap;
use std::path::PathBuf;

use rusqlite::Connection;

pub use self::control::Root;
pub use self::log::{Seen, check_log};
use crate::support::{Backend, Kind, Sandbox, Tool};

/// The error is the first objection.
pub type Verdict<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A datastore's objects by key. The replicas' files may be left out.
pub type Objects = BTreeMap<String, bytes::Bytes>;

/// `restore` makes a database of the replica with this prefix, at this TXID.
pub fn check_datastore(
    root: &Root,
    objects: &Objects,
    restore: impl FnOnce(&str, u64) -> Verdict<PathBuf>,
) -> Verdict<Seen> {
    let Some(head) = control::current_head(root, objects)? else { return Ok(Seen::default()) };
    let db = Connection::open(restore(&format!("_litestream/{:012}/", head.lineage), head.txid)?)?;
    let integrity: String = db.query_row("PRAGMA integrity_check", [], |row| row.get(0))?;
    ensure!(integrity == "ok", "the restored database is corrupt: {integrity}");
    let seen = check_log(&db, objects)?;
    log::check_mark(&db, &head.mark)?;
    ensure!(
        seen.highest_fence <= head.lease_fence,
        "the log has fence {}, so it refuses a new checkout, which takes {}",
        seen.highest_fence,
        head.lease_fence + 1
    );
    Ok(seen)
}

/// The same for a real folder or bucket, restored by real Litestream.
pub fn check_backend(sandbox: &Sandbox, datastore: &Backend) -> Verdict<Seen> {
    let (bucket, prefix) = (datastore.bucket.clone(), datastore.prefix.clone());
    let root = match datastore.kind {
        Kind::Folder => Root::File(datastore.folder().display().to_string()),
        Kind::Gcs => Root::Gcs { bucket, prefix },
        _ => Root::S3 { bucket, prefix },
    };
    let keys = datastore.keys().into_iter().filter(|key| !key.starts_with("_litestream/"));
    let objects = keys.filter_map(|key| Some((key.clone(), datastore.get(&key)?.into()))).collect();
    check_datastore(&root, &objects, |replica, txid| {
        let (replica, output) = (datastore.at(replica), sandbox.fresh_path(".swamp.db"));
        let restore = sandbox.tool(Tool::Litestream, ["restore", "-o"]).arg(&output).on(&replica);
        let restored = restore.args(["-txid", &format!("{txid:016x}"), &replica.url()]).run();
        ensure!(restored.status.success(), "Litestream cannot restore the head: {restored}");
        Ok(output)
    })
}

/// Says where an objection arose.
fn within<T>(place: impl std::fmt::Display, check: impl FnOnce() -> Verdict<T>) -> Verdict<T> {
    check().map_err(|objection| format!("{place}: {objection}").into())
}
