//! What a capture keeps for each of its uploaders.

use std::sync::{Mutex, MutexGuard};

use base::mutex::lock;
use tokio::sync::Notify;

use super::dirty::Dirty;
use crate::status::Status;

pub struct Subscriber {
    /// Notified when there are commits to upload.
    pub changed: Notify,
    pub status: Status,
    dirty: Mutex<Dirty>,
}

impl Subscriber {
    pub fn new(status: Status) -> Self {
        Self { changed: Notify::new(), status, dirty: Mutex::default() }
    }

    /// The pages written since the uploader last hashed the database.
    pub(super) fn dirty(&self) -> MutexGuard<'_, Dirty> {
        lock(&self.dirty)
    }

    /// Has the uploader hash every page next time.
    pub fn suspect_all(&self) {
        *self.dirty() = Dirty::all();
    }
}
