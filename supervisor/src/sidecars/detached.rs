//! Starting, reusing and replacing the background process that replicates a copy.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use base::lock::{Access, FileLock};
use base::{Code, Error, Kind, Result, Txid};
use datastore::Fence;
use store::{Connections, Location};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::about::{build_of, network_of};
use super::carry::Through;
use super::launch::Launcher;
use super::plan::{Answer, Observation, Plan, plan};
use super::stop::{find, kill, kill_orphan, take_use_lock};
use super::{InUse, LockHolder, PrivateDir, RunningSidecar, SidecarLocks, Sidecars, config, pause};

/// More than this in one command means that sidecars die as they start, or that two callers keep
/// replacing each other's.
const LAUNCHES_MAX: u32 = 3;
/// A sidecar that takes longer to answer would cost more than its connections save.
const LENDER_WAIT: Duration = Duration::from_millis(250);

/// The sidecar of one copy. Making one starts nothing and creates nothing.
#[derive(Clone)]
pub struct Detached {
    locks: SidecarLocks,
    datastore: Location,
    connections: Option<Connections>,
    launcher: Arc<Launcher>,
    snapshot_interval: Option<Duration>,
    on_upload: Arc<dyn Fn(u64, u64) + Send + Sync>,
}

impl Detached {
    pub fn new(db: &Path, mut datastore: Location) -> Result<Self> {
        if let Some(folder) = datastore.local_path() {
            datastore = datastore.with_path(base::paths::real_path(folder)?);
        }
        let launcher = Arc::new(Launcher::new(&datastore)?);
        Ok(Self {
            locks: SidecarLocks::of(db)?,
            connections: Connections::of(&datastore),
            datastore,
            launcher,
            snapshot_interval: None,
            on_upload: Arc::new(|_, _| {}),
        })
    }

    /// Reports the bytes sent and the bytes in all, while a confirmation waits for a long upload.
    pub fn on_upload(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { on_upload: Arc::new(report), ..self }
    }

    /// In whole minutes. A sidecar with another is replaced; with `None`, any will do.
    pub fn snapshot_interval(self, snapshot_interval: Option<Duration>) -> Self {
        Self { snapshot_interval, ..self }
    }

    fn config(&self, private: &PrivateDir, replica: &Location) -> String {
        config::text(self.locks.copy.db(), &private.socket(), replica, self.snapshot_interval)
    }

    /// Before a sidecar is killed, which would cut off the requests that it carries.
    fn return_connections(&self) {
        self.connections.iter().for_each(|connections| connections.carry_through(None));
    }

    async fn hold(&self, lineage: Fence) -> Result<Held> {
        let locks = &self.locks;
        let replica = config::replica_of(&self.datastore, lineage);
        if locks.copy.db().to_str().is_none() {
            return Err(Error::usage("the database's path is not UTF-8"));
        }
        locks.copy.prepare_dir()?;
        locks.private.prepare()?;
        let mut use_lock = take_use_lock(locks, Access::Shared).await?;
        let (mut watched, mut since, mut launches) = (None, Instant::now(), 0);
        loop {
            let (looked_at, holder) = (Instant::now(), locks.holder()?);
            let seen = self.observe(&holder, &replica).await;
            let pid = holder.ours().map(RunningSidecar::pid);
            if pid != watched {
                (watched, since) = (pid, looked_at);
            }
            match (plan(seen, lineage, since.elapsed()), holder) {
                (Plan::Reuse, LockHolder::Ours(sidecar)) => {
                    return Ok(Held { locks: locks.clone(), sidecar, _use_lock: use_lock });
                }
                (Plan::Replace(reason), LockHolder::Ours(sidecar)) => {
                    tracing::info!(pid = sidecar.pid(), ?reason, "replacing the sidecar");
                    self.return_connections();
                    drop(use_lock);
                    let alone = take_use_lock(locks, Access::Exclusive).await?;
                    kill(locks, &sidecar).await?;
                    drop(alone);
                    use_lock = take_use_lock(locks, Access::Shared).await?;
                }
                (Plan::Refuse, LockHolder::NotOurs(owner, presence)) => {
                    return Err(locks.refusal(&owner, presence.as_ref()));
                }
                (Plan::Start, _) if launches == LAUNCHES_MAX => {
                    return Err(Error::failed(format!("{launches} in a row have ended"))
                        .with_hint(format!("see {}", locks.private.log().display())));
                }
                (Plan::Start, _) => match locks.try_supervisor_lock()? {
                    Some(lock) => {
                        launches += 1;
                        let config = self.config(&locks.private, &replica);
                        self.launcher.launch(locks, lock, &replica, lineage, &config).await?;
                    }
                    None => pause(since).await,
                },
                _ => pause(since).await,
            }
        }
    }

    async fn observe(&self, holder: &LockHolder, replica: &Location) -> Observation {
        let sidecar = match holder {
            LockHolder::Nobody => return Observation::Nobody,
            LockHolder::NotOurs(owner, _) => return owner.into(),
            LockHolder::Ours(sidecar) => sidecar,
        };
        let answer = match sidecar.ask().await {
            Err(_) => Answer::Silent,
            Ok(Some(about)) if about.route != self.launcher.environment.route() => {
                Answer::OtherRoute
            }
            Ok(Some(about)) if Some(&about.build) != build_of(&self.launcher.program).as_ref() => {
                Answer::OtherBuild
            }
            Ok(_) => Answer::Ready,
        };
        let wanted = self.config(&sidecar.private, replica);
        Observation::Ours {
            lineage: sidecar.presence.lineage_fence,
            marked: self.locks.is_marked(sidecar),
            same_config: config::agrees(&sidecar.private.config(), &wanted, self.snapshot_interval),
            answer,
        }
    }
}

fn unavailable(action: &'static str) -> impl Fn(Error) -> Error {
    move |error| match error.code {
        Some(_) => error,
        None => error.during(action).with_code(Code::ReplicationUnavailable),
    }
}

#[async_trait]
impl Sidecars for Detached {
    async fn borrow_connections(&self) -> bool {
        let Some(connections) = &self.connections else { return false };
        let holder = self.locks.copy.check_dir().and_then(|()| self.locks.holder());
        let Ok(LockHolder::Ours(sidecar)) = holder else { return false };
        if sidecar.is_this_program()
            && let Ok(Ok(Some(about))) = tokio::time::timeout(LENDER_WAIT, sidecar.ask()).await
            && about.network == Some(network_of(connections))
            && Some(about.build) == build_of(&self.launcher.program)
        {
            connections.carry_through(Some(Arc::new(Through(sidecar.private))));
            return true;
        }
        false
    }

    fn stand_by(&self, lineage: Fence) {
        let is_needed = |holder| match holder {
            LockHolder::Nobody => true,
            LockHolder::Ours(sidecar) => sidecar.presence.lineage_fence != lineage,
            LockHolder::NotOurs(..) => false,
        };
        if self.locks.holder().is_ok_and(is_needed) {
            let replica = config::replica_of(&self.datastore, lineage);
            let config = self.config(&self.locks.private, &replica);
            // What stops it will stop the launch too, which says so.
            let _ = self.launcher.stand_by(&self.locks, &replica, lineage, &config);
        }
    }

    fn route(&self) -> String {
        self.launcher.environment.route()
    }

    async fn acquire(&self, lineage: Fence) -> Result<Box<dyn InUse>> {
        let held = self.hold(lineage).await.map_err(unavailable("cannot start a sidecar"))?;
        let pid = held.sidecar.pid().into();
        Ok(Box::new(Use { source: self.clone(), lineage, pid, held: Mutex::new(Some(held)) }))
    }

    async fn stop_for_restore(&self) -> Result<Box<dyn Send + Sync>> {
        self.return_connections();
        let stop = async {
            self.locks.copy.prepare_dir()?;
            let alone = take_use_lock(&self.locks, Access::Exclusive).await?;
            match find(&self.locks).await? {
                Some(sidecar) => kill(&self.locks, &sidecar).await?,
                None => kill_orphan(&self.locks).await?,
            }
            Ok(alone)
        };
        Ok(Box::new(stop.await.map_err(unavailable("cannot stop the sidecar"))?))
    }
}

/// A sidecar, and the share of `use.lock` that keeps it from its idle exit.
struct Held {
    locks: SidecarLocks,
    sidecar: RunningSidecar,
    _use_lock: FileLock,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.locks.note_use();
    }
}

struct Use {
    source: Detached,
    lineage: Fence,
    pid: AtomicU32,
    /// `None` between a sidecar that failed and its replacement.
    held: Mutex<Option<Held>>,
}

impl Use {
    async fn sync_once(&self, slot: &mut Option<Held>) -> Result<Txid> {
        let Detached { locks, on_upload, .. } = &self.source;
        let held = match slot {
            Some(held) => held,
            None => slot.insert(self.source.hold(self.lineage).await?),
        };
        self.pid.store(held.sidecar.pid(), Ordering::Relaxed);
        let synced = held.sidecar.sync_watched(locks.copy.db(), &**on_upload).await;
        locks.set_marked(&held.sidecar, synced.as_ref().is_err_and(|e| e.kind != Kind::Refused));
        if synced.as_ref().is_err_and(is_the_sidecars_fault) {
            *slot = None;
        }
        synced
    }
}

/// Whether a new sidecar may do better: this one has died or hangs, or the bucket rejects its
/// credentials. In an outage a new one would only double the wait.
fn is_the_sidecars_fault(error: &Error) -> bool {
    error.kind == Kind::Failed
        || error.has_code(Code::SidecarNotListening)
        || error.has_code(Code::SidecarNoAnswer)
}

#[async_trait]
impl InUse for Use {
    fn pid(&self) -> u32 {
        self.pid.load(Ordering::Relaxed)
    }

    async fn sync(&self) -> Result<Txid> {
        let mut slot = self.held.lock().await;
        let had_one = slot.is_some();
        match self.sync_once(&mut slot).await {
            Err(_) if had_one && slot.is_none() => self.sync_once(&mut slot).await,
            synced => synced,
        }
    }

    async fn take_over_collection(&self) -> bool {
        let Some(held) = &*self.held.lock().await else { return false };
        held.sidecar.request_collection().await.is_ok()
    }
}
