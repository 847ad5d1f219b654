//! What a turn has to say while it runs.

use std::path::PathBuf;
use std::sync::Arc;

use crate::Fence;

pub type Events = Arc<dyn Fn(Event) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Names who has the lease or the copy. It repeats while the wait lasts.
    Waiting(String),
    /// How many bytes have been downloaded.
    Restoring {
        done: u64,
        total: u64,
    },
    /// The copy held something that no head covers, and is now this file.
    Kept(PathBuf),
    /// The turn has moved to a higher fence, and perhaps to a new lineage.
    Advanced {
        fence: Fence,
        lineage: Fence,
    },
    Warning(String),
}
