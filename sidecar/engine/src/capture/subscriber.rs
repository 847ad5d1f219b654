//! What a capture keeps for each of its uploaders.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};

use base::mutex::lock;
use tokio::sync::Notify;

use super::dirty::Dirty;
use crate::settings::Settings;
use crate::status::Status;

pub struct Subscriber {
    /// With this replica's pace, policy, budget and records.
    pub settings: Arc<Settings>,
    /// Notified when there are commits to upload.
    pub changed: Notify,
    pub status: Status,
    /// Its uploader has ended, while others go on.
    pub has_left: AtomicBool,
    /// Whether the database has been admitted to its replica since it was last attached.
    pub(super) is_admitted: AtomicBool,
    dirty: Mutex<Dirty>,
}

impl Subscriber {
    pub fn new(settings: Settings, status: Status) -> Self {
        let (changed, has_left, is_admitted, dirty) = Default::default();
        Self { settings: Arc::new(settings), changed, status, has_left, is_admitted, dirty }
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
