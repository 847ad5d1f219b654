//! When a sidecar is idle: `use.lock` is free and old enough, and no `swamp serve` owns the sidecar.

use std::time::{Duration, SystemTime};

use base::Result;
use base::lock::{Access, FileLock};
use tokio::time::Instant;

use super::life::Usage;
use crate::sidecars::{Serve, SidecarLocks};

pub struct IdleTimer {
    locks: SidecarLocks,
    owner: Option<Serve>,
    idle_after: Duration,
    /// The mtime of `use.lock`, and when we first saw it, which counts if the clock is set back.
    last_use: (Option<SystemTime>, Instant),
}

impl IdleTimer {
    pub fn new(locks: SidecarLocks, owner: Option<Serve>, idle_after: Duration) -> Self {
        Self { last_use: (locks.last_use(), Instant::now()), locks, owner, idle_after }
    }

    fn has_run_out(&mut self) -> bool {
        let last_use = self.locks.last_use();
        if last_use != self.last_use.0 {
            self.last_use = (last_use, Instant::now());
        }
        let unused = last_use.and_then(|time| time.elapsed().ok());
        unused.unwrap_or_else(|| self.last_use.1.elapsed()) >= self.idle_after
    }
}

impl Usage for IdleTimer {
    type Lock = FileLock;

    fn is_idle(&mut self) -> Result<bool> {
        let is_owned = self.owner.as_ref().is_some_and(|serve| serve.is_alive(&*self.locks.table));
        Ok(!is_owned && self.has_run_out() && !self.locks.is_in_use()?)
    }

    fn lock_if_idle(&mut self) -> Result<Option<FileLock>> {
        Ok(self.locks.try_use_lock(Access::Exclusive)?.filter(|_| self.has_run_out()))
    }
}
