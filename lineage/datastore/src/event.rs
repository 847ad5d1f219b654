//! What a turn has to say while it runs.

use std::path::PathBuf;
use std::sync::Arc;

pub type Events = Arc<dyn Fn(Event) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// For this holder of the lease or of the copy. It repeats while the wait lasts.
    Waiting(String),
    /// Bytes of the replica.
    Restoring {
        done: u64,
        total: u64,
    },
    /// The copy held something that no head covers, and is now this file.
    Kept(PathBuf),
    Warning(String),
}
