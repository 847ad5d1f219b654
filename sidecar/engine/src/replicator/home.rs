//! The state folder, locked for one sidecar.

use base::clock::Clock;
use base::lock::FileLock;
use base::{Code, Error, Result};

use super::Settings;
use crate::state_dir::StateDir;

pub struct Home {
    pub dir: StateDir,
    pub node: u64,
    _lock: FileLock,
}

impl Home {
    pub fn claim(settings: &Settings, clock: &dyn Clock) -> Result<Self> {
        let dir = settings.state_dir.clone();
        let lock = dir.lock()?.ok_or_else(|| {
            let db = settings.db.display();
            Error::unavailable(format!(
                "another sidecar is replicating {db}; waiting for it to stop"
            ))
            .with_code(Code::DatabaseHasAnotherSidecar)
        })?;
        // Litestream writes zero.
        let node = dir.node().unwrap_or_else(|| clock.random() as u64 | 1);
        let home = Self { dir, node, _lock: lock };
        home.record_node();
        Ok(home)
    }

    pub fn record_node(&self) {
        if let Err(error) = self.dir.save_node(self.node) {
            tracing::warn!(%error, "cannot save local state");
        }
    }
}
