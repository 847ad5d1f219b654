//! An operator's stop: a final sync, and then an orderly exit.

use std::time::Duration;

use base::{Error, Result, Txid};
use nix::sys::signal::Signal;
use tokio::time::Instant;

use super::{Access, Occupant, Site, pause};

/// Above the 10 s that a sidecar gives its own last upload.
const EXIT_WAIT: Duration = Duration::from_secs(15);

pub enum Shutdown {
    NotRunning,
    /// No TXID means that its lineage was superseded, so that it had nowhere to sync to.
    Stopped {
        pid: u32,
        txid: Option<Txid>,
    },
}

/// Waits for the commands that use the sidecar. It is stopped even if its final sync fails.
pub async fn shutdown(site: &Site, uploading: &(dyn Fn(u64, u64) + Sync)) -> Result<Shutdown> {
    site.copy.check_dir()?;
    if let Occupant::Nobody = site.look()? {
        site.kill_orphan().await?;
        return Ok(Shutdown::NotRunning);
    }
    let _alone = site.use_lock(Access::Exclusive).await?;
    let Some(sidecar) = site.find().await? else { return Ok(Shutdown::NotRunning) };
    let synced = match sidecar.is_superseded().await {
        true => Ok(None),
        false => sidecar.sync_watched(site.copy.db(), uploading).await.map(Some),
    };
    if synced.is_ok() {
        site.signal(&sidecar, Signal::SIGTERM)?;
        let since = Instant::now();
        while site.is_running(&sidecar)? && since.elapsed() < EXIT_WAIT {
            pause(since).await;
        }
    }
    site.kill(&sidecar).await?;
    let pid = sidecar.pid();
    synced.map(|txid| Shutdown::Stopped { pid, txid }).map_err(|error: Error| {
        error
            .during(format!("the sidecar (pid {pid}) was stopped, but its final sync failed"))
            .with_hint("every commit is still in the copy; the next `write` there uploads them")
    })
}
