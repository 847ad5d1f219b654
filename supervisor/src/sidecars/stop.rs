//! Ending a sidecar: in good order for an operator, or at once in order to replace it.

use std::time::Duration;

use base::lock::{Access, FileLock};
use base::sys::process;
use base::sys::signal::Signal;
use base::{Code, Error, Result, Txid};
use tokio::time::Instant;

use super::plan::{FROZEN_AFTER, is_refused};
use super::presence::{Evidence, Owner, Presence, Record, owner};
use super::{LockHolder, PrivateDir, RunningSidecar, SidecarLocks, pause};

const USE_LOCK_WAIT: Duration = Duration::from_secs(20);
const DEATH_WAIT: Duration = Duration::from_secs(15);
/// Longer than the 10 s that a sidecar gives its final sync.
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
pub async fn shutdown(
    locks: &SidecarLocks,
    uploading: &(dyn Fn(u64, u64) + Sync),
) -> Result<Shutdown> {
    locks.copy.check_dir()?;
    if let LockHolder::Nobody = locks.holder()? {
        kill_orphan(locks).await?;
        return Ok(Shutdown::NotRunning);
    }
    let _alone = take_use_lock(locks, Access::Exclusive).await?;
    let Some(sidecar) = find(locks).await? else { return Ok(Shutdown::NotRunning) };
    let synced = match sidecar.is_superseded().await {
        true => Ok(None),
        false => sidecar.sync_watched(locks.copy.db(), uploading).await.map(Some),
    };
    if synced.is_ok() {
        signal(locks, &sidecar, Signal::SIGTERM)?;
        let since = Instant::now();
        while is_running(locks, &sidecar)? && since.elapsed() < EXIT_WAIT {
            pause(since).await;
        }
    }
    kill(locks, &sidecar).await?;
    let pid = sidecar.pid();
    synced.map(|txid| Shutdown::Stopped { pid, txid }).map_err(|error: Error| {
        error
            .during(format!("the sidecar (pid {pid}) was stopped, but its final sync failed"))
            .with_hint("every commit is still in the copy; the next `write` there uploads them")
    })
}

/// Waits for a sidecar that is starting to write its presence. Another owner's is an error.
pub(super) async fn find(locks: &SidecarLocks) -> Result<Option<RunningSidecar>> {
    let since = Instant::now();
    loop {
        match locks.holder()? {
            LockHolder::Nobody => return Ok(None),
            LockHolder::Ours(sidecar) => return Ok(Some(sidecar)),
            LockHolder::NotOurs(owner, presence)
                if is_refused((&owner).into(), since.elapsed()) =>
            {
                return Err(locks.refusal(&owner, presence.as_ref()));
            }
            LockHolder::NotOurs(..) => pause(since).await,
        }
    }
}

/// Waits for `use.lock`. It kills a frozen sidecar, which may hold the lock for its idle exit.
pub(super) async fn take_use_lock(locks: &SidecarLocks, access: Access) -> Result<FileLock> {
    let since = Instant::now();
    let mut last_answer = since;
    while since.elapsed() < USE_LOCK_WAIT {
        if let Some(lock) = locks.try_use_lock(access)? {
            return Ok(lock);
        }
        match locks.holder()? {
            LockHolder::Ours(sidecar) if sidecar.ask().await.is_err() => {
                if last_answer.elapsed() >= FROZEN_AFTER {
                    kill(locks, &sidecar).await?;
                }
            }
            _ => last_answer = Instant::now(),
        }
        pause(since).await;
    }
    let db = locks.copy.db().display();
    Err(Error::unavailable(format!("another command still uses the sidecar of {db}"))
        .with_code(Code::ReplicationUnavailable)
        .with_hint("try again when it has ended"))
}

/// Signals the sidecar's process group, unless its pid has passed to another process.
fn signal(locks: &SidecarLocks, sidecar: &RunningSidecar, signal: Signal) -> Result<()> {
    // swamp's supervisor and ours both lead their group. One started by hand may not.
    if is_running(locks, sidecar)? && !process::send_to_group(sidecar.pid(), signal) {
        process::send(sidecar.pid(), signal);
    }
    Ok(())
}

fn is_running(locks: &SidecarLocks, sidecar: &RunningSidecar) -> Result<bool> {
    Ok(matches!(locks.holder()?, LockHolder::Ours(found) if found.pid() == sidecar.pid()))
}

/// Ends a sidecar with no final sync, which might go to a lineage that is superseded.
pub(super) async fn kill(locks: &SidecarLocks, sidecar: &RunningSidecar) -> Result<()> {
    signal(locks, sidecar, Signal::SIGKILL)?;
    // A process shows as a zombie a moment before its last thread has released the lock.
    let holds_the_lock = || match locks.holder() {
        Ok(
            LockHolder::Ours(RunningSidecar { presence, .. })
            | LockHolder::NotOurs(_, Some(presence)),
        ) => presence == sidecar.presence,
        _ => false,
    };
    wait_for_death(sidecar.pid(), holds_the_lock).await?;
    kill_litestream(locks, &sidecar.presence, &sidecar.private).await
}

/// Ends the Litestream that a dead supervisor of swamp's has left running.
pub(super) async fn kill_orphan(locks: &SidecarLocks) -> Result<()> {
    let record = locks.record();
    let evidence = Evidence::gather(&*locks.table, &record);
    match (owner(&record, &evidence, locks.copy.db()), record) {
        (Owner::Unverified(_), Record::Valid(presence)) => {
            kill_litestream(locks, &presence, &locks.private).await
        }
        _ => Ok(()),
    }
}

/// swamp records no start time for Litestream, so it is recognised by the config in its arguments.
async fn kill_litestream(
    SidecarLocks { table, .. }: &SidecarLocks,
    presence: &Presence,
    private: &PrivateDir,
) -> Result<()> {
    let Some(pid) = presence.litestream_pid else { return Ok(()) };
    let arguments = format!(" replicate -config {} -no-expand-env", private.config().display());
    if table.command_line(pid).is_some_and(|line| line.contains(&arguments)) {
        let child = table.running(pid);
        process::send(pid, Signal::SIGKILL);
        wait_for_death(pid, || child.is_some() && table.running(pid) == child).await?;
    }
    Ok(())
}

async fn wait_for_death(pid: u32, is_alive: impl Fn() -> bool) -> Result<()> {
    let since = Instant::now();
    while is_alive() {
        if since.elapsed() > DEATH_WAIT {
            return Err(Error::failed(format!("the sidecar (pid {pid}) survives SIGKILL"))
                .with_code(Code::ReplicationUnavailable)
                .with_hint("it may be waiting for a disk that does not answer"));
        }
        pause(since).await;
    }
    Ok(())
}
