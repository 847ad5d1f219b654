//! The sidecar's main loop: it verifies the replica when that is due, until it has been idle for long enough.

use std::time::{Duration, SystemTime};

use base::Result;
use base::lock::{Access, FileLock};
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::verifier::Verifier;
use crate::sidecars::{Arguments, Serve, SidecarLocks};

/// Returns `use.lock`, held exclusively, so that no command can begin before the exit is over.
/// A sidecar is not idle while its owner lives. `None` means that a check found the lineage superseded.
pub async fn until_idle(
    verifier: &mut Verifier,
    arguments: &Arguments,
    owner: Option<Serve>,
) -> Result<Option<FileLock>> {
    let locks = verifier.locks.clone();
    let mut unused = Unused { last_use: locks.last_use(), since: Instant::now() };
    loop {
        sleep(arguments.tick).await;
        if verifier.run_if_due(false).await.is_break() {
            return Ok(None);
        }
        let is_owned = owner.as_ref().is_some_and(|serve| serve.is_alive(&*locks.table));
        if is_owned || unused.time(&locks) < arguments.idle || locks.is_in_use()? {
            continue;
        }
        // These may take long, so they run before `use.lock` is taken, and hold up no command.
        if verifier.run_if_due(true).await.is_break() {
            return Ok(None);
        }
        if let Err(error) = verifier.database.maintain_before_exit().await {
            warn!(%error, "maintenance is left to the next sidecar");
        }
        if let Some(alone) = locks.try_use_lock(Access::Exclusive)?
            && unused.time(&locks) >= arguments.idle
        {
            return Ok(Some(alone));
        }
    }
}

struct Unused {
    last_use: Option<SystemTime>,
    /// When we first saw that value. It stands in if the wall clock has been set back.
    since: Instant,
}

impl Unused {
    fn time(&mut self, locks: &SidecarLocks) -> Duration {
        let last_use = locks.last_use();
        if last_use != self.last_use {
            *self = Self { last_use, since: Instant::now() };
        }
        last_use.and_then(|time| time.elapsed().ok()).unwrap_or_else(|| self.since.elapsed())
    }
}
