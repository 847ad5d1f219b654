//! Carrying out the plan, with a sidecar that is a process of its own.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use base::{Code, Error, Kind, Result, Txid};
use datastore::Fence;
use store::Location;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::launch::Launcher;
use super::plan::{Answer, Observation, Plan, plan};
use super::{Access, InUse, Occupant, Sidecars, Site, Verified, config, pause};
use crate::process::build_of;

/// More than this in one command means that sidecars die as they start, or that two callers keep
/// replacing each other's.
const LAUNCHES_MAX: u32 = 3;

/// The sidecar of one copy. Making one starts nothing and creates nothing.
#[derive(Clone)]
pub struct Detached {
    site: Site,
    datastore: Location,
    launcher: Arc<Launcher>,
    on_upload: Arc<dyn Fn(u64, u64) + Send + Sync>,
}

impl Detached {
    pub fn new(db: &Path, mut datastore: Location) -> Result<Self> {
        if let Location::Folder(folder) = &mut datastore {
            folder.path = base::paths::real_path(&folder.path)?;
        }
        let launcher = Arc::new(Launcher::new(&datastore)?);
        Ok(Self { site: Site::of(db)?, datastore, launcher, on_upload: Arc::new(|_, _| {}) })
    }

    /// Reports the bytes sent and the bytes in all, while a confirmation waits for a long upload.
    pub fn on_upload(self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { on_upload: Arc::new(report), ..self }
    }

    async fn hold(&self, lineage: Fence) -> Result<Held> {
        let site = &self.site;
        let replica = config::replica_of(&self.datastore, lineage);
        if site.copy.db().to_str().is_none() {
            return Err(Error::usage("the database's path is not UTF-8"));
        }
        site.copy.prepare_dir()?;
        site.private.prepare()?;
        let mut use_lock = site.use_lock(Access::Shared).await?;
        let (mut watched, mut since, mut launches) = (None, Instant::now(), 0);
        loop {
            let (looked_at, occupant) = (Instant::now(), site.look()?);
            let seen = self.observe(&occupant, &replica).await;
            let pid = match &occupant {
                Occupant::Ours(sidecar) => Some(sidecar.pid()),
                _ => None,
            };
            if pid != watched {
                (watched, since) = (pid, looked_at);
            }
            match (plan(seen, lineage, since.elapsed()), occupant) {
                (Plan::Reuse, Occupant::Ours(sidecar)) => {
                    return Ok(Held { site: site.clone(), sidecar, _use_lock: use_lock });
                }
                (Plan::Replace(reason), Occupant::Ours(sidecar)) => {
                    tracing::info!(pid = sidecar.pid(), ?reason, "replacing the sidecar");
                    drop(use_lock);
                    let alone = site.use_lock(Access::Exclusive).await?;
                    site.kill(&sidecar).await?;
                    drop(alone);
                    use_lock = site.use_lock(Access::Shared).await?;
                }
                (Plan::Refuse, Occupant::NotOurs(owner, presence)) => {
                    return Err(site.refusal(&owner, presence.as_ref()));
                }
                (Plan::Start, _) if launches == LAUNCHES_MAX => {
                    return Err(Error::failed(format!("{launches} in a row have ended"))
                        .with_hint(format!("see {}", site.private.log().display())));
                }
                (Plan::Start, _) => match site.try_supervisor_lock()? {
                    Some(lock) => {
                        launches += 1;
                        self.launcher.launch(site, lock, &replica, lineage).await?;
                    }
                    None => pause(since).await,
                },
                _ => pause(since).await,
            }
        }
    }

    async fn observe(&self, occupant: &Occupant, replica: &Location) -> Observation {
        let sidecar = match occupant {
            Occupant::Nobody => return Observation::Nobody,
            Occupant::NotOurs(owner, _) => return owner.into(),
            Occupant::Ours(sidecar) => sidecar,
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
        let wanted = config::text(self.site.copy.db(), &sidecar.private.socket(), replica);
        Observation::Ours {
            lineage: sidecar.presence.lineage_fence,
            marked: self.site.is_marked(sidecar),
            same_config: config::agrees(&sidecar.private.config(), &wanted),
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
    async fn acquire(&self, lineage: Fence) -> Result<Box<dyn InUse>> {
        let held = self.hold(lineage).await.map_err(unavailable("cannot start a sidecar"))?;
        let pid = held.sidecar.pid().into();
        Ok(Box::new(Use { source: self.clone(), lineage, pid, held: Mutex::new(Some(held)) }))
    }

    async fn stop_for_restore(&self) -> Result<Box<dyn Send + Sync>> {
        let stop = async {
            self.site.copy.prepare_dir()?;
            let alone = self.site.use_lock(Access::Exclusive).await?;
            match self.site.find().await? {
                Some(sidecar) => self.site.kill(&sidecar).await?,
                None => self.site.kill_orphan().await?,
            }
            Ok(alone)
        };
        Ok(Box::new(stop.await.map_err(unavailable("cannot stop the sidecar"))?))
    }
}

/// A sidecar, and the share of `use.lock` that keeps it from its idle exit.
struct Held {
    site: Site,
    sidecar: Verified,
    _use_lock: File,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.site.note_use();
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
        let Detached { site, on_upload, .. } = &self.source;
        let held = match slot {
            Some(held) => held,
            None => slot.insert(self.source.hold(self.lineage).await?),
        };
        self.pid.store(held.sidecar.pid(), Ordering::Relaxed);
        let synced = held.sidecar.sync_watched(site.copy.db(), &**on_upload).await;
        site.set_marked(&held.sidecar, synced.as_ref().is_err_and(|e| e.kind != Kind::Refused));
        if synced.as_ref().is_err_and(is_the_sidecars_fault) {
            *slot = None;
        }
        synced
    }
}

/// It has died or frozen, or the bucket rejects it: a new one has the caller's credentials. In an
/// outage a new one would only double the wait, so that is left to the next command.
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
}
