//! The sidecar's slow loop: checks of the replica, until nobody has used it for long enough.

use std::fs::File;
use std::time::{Duration, SystemTime};

use base::Result;
use replica::maintain::Policy;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::Arguments;
use super::checks::Checks;
use crate::sidecars::{Access, Site};

/// Returns `use.lock`, held exclusively, so that no command can begin before the exit is over.
/// `None` means that a check found the lineage superseded.
pub async fn until_idle(
    checks: &mut Checks,
    arguments: &Arguments,
    policy: Option<Policy>,
) -> Result<Option<File>> {
    let site = checks.site.clone();
    let mut unused = Unused { last_use: site.last_use(), since: Instant::now() };
    loop {
        sleep(arguments.tick).await;
        if checks.run_if_due(false).await.is_break() {
            return Ok(None);
        }
        if unused.time(&site) < arguments.idle || site.is_in_use()? {
            continue;
        }
        // This may take long, so a command that comes meanwhile is not kept waiting for it.
        if checks.run_if_due(true).await.is_break() {
            return Ok(None);
        }
        if let Some(policy) = policy.clone()
            && let Err(error) = checks.replicator.maintain_before_exit(policy).await
        {
            warn!(%error, "maintenance is left to the next sidecar");
        }
        if let Some(alone) = site.try_use_lock(Access::Exclusive)?
            && unused.time(&site) >= arguments.idle
        {
            return Ok(Some(alone));
        }
    }
}

struct Unused {
    last_use: Option<SystemTime>,
    /// When we first saw that value, for a wall clock that has since been set back.
    since: Instant,
}

impl Unused {
    fn time(&mut self, site: &Site) -> Duration {
        let last_use = site.last_use();
        if last_use != self.last_use {
            *self = Self { last_use, since: Instant::now() };
        }
        last_use.and_then(|time| time.elapsed().ok()).unwrap_or_else(|| self.since.elapsed())
    }
}
