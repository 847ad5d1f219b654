//! A copy's sidecar, as a task in this process. Its life, and the table that says when to replace it,
//! are the product's own.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use base::{Code, Error, Kind, Result, Txid};
use datastore::Fence;
use supervisor::process::life::{self, Exit, Timing, Usage};
use supervisor::sidecars::plan::{Answer, Observation, Plan, plan};
use supervisor::sidecars::{InUse, Sidecars};
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use tokio::time::{Instant, sleep};

use super::site::Site;
use crate::simulation::process::{Process, Role};
use crate::simulation::world::{Promise, lock, seconds};

pub struct Sidecar {
    pub process: Arc<Process>,
    lineage: Fence,
    root: String,
    /// It goes when the process does.
    real: Mutex<Option<life::Sidecar>>,
    marked: Mutex<bool>,
}

/// The sidecars of a site, for a command that reaches the bucket by `endpoint`.
#[derive(Clone)]
pub struct Launcher {
    pub site: Arc<Site>,
    pub endpoint: &'static str,
}

impl Site {
    pub fn running_sidecar(&self) -> Option<Arc<Sidecar>> {
        lock(&self.sidecar).clone().filter(|sidecar| !sidecar.process.is_dead())
    }

    /// Returns once its locks are free.
    pub async fn kill_sidecar(&self, why: &str) {
        if let Some(sidecar) = self.running_sidecar() {
            sidecar.process.kill(why);
        }
        sleep(self.world.millis(1..5)).await;
    }
}

impl Launcher {
    async fn hold(&self, lineage: Fence) -> Arc<Sidecar> {
        let since = Instant::now();
        loop {
            let Some(sidecar) = self.site.running_sidecar() else {
                self.site.kill_sidecar("it is replaced").await;
                return self.launch(lineage).await;
            };
            let is_frozen = !sidecar.process.pause_left().is_zero();
            let seen = Observation::Ours {
                lineage: sidecar.lineage,
                marked: *lock(&sidecar.marked),
                same_config: sidecar.root == self.site.root(self.endpoint).to_string(),
                answer: if is_frozen { Answer::Silent } else { Answer::Ready },
            };
            match plan(seen, lineage, since.elapsed()) {
                Plan::Reuse => return sidecar,
                Plan::Replace(reason) => sidecar.process.kill(format_args!("{reason:?}")),
                _ => sleep(seconds(1)).await,
            }
        }
    }

    async fn launch(&self, lineage: Fence) -> Arc<Sidecar> {
        let site = &self.site;
        let process = Process::new(&site.world, &site.host, Role::Sidecar);
        site.world.note(format_args!("{process} starts on {site}, for lineage {lineage}"));
        let datastore = site.datastore(&process, self.endpoint);
        let timing = Timing {
            tick: seconds(site.world.pick(&[3, 15, 50])),
            verify_interval: seconds(site.world.pick(&[60, 4 * 3600])),
            history_delay: seconds(site.world.pick(&[1, 10])),
            stop_wait: seconds(10),
        };
        let (copy, settings) = (&site.copy, site.world.settings(site.copy.db()));
        let scratch_dir = site.world.dir.join("verification");
        let real = life::Sidecar::start(copy, settings, &datastore, lineage, scratch_dir, timing);
        let sidecar = Arc::new(Sidecar {
            process: process.clone(),
            lineage,
            root: datastore.root().to_string(),
            real: Mutex::new(Some(real.clone())),
            marked: Mutex::default(),
        });
        *lock(&site.sidecar) = Some(sidecar.clone());
        let life = process.run(serve(site.clone(), process.clone(), real.clone()));
        let ending = sidecar.clone();
        tokio::spawn(async move {
            drop(life.await);
            lock(&ending.real).take();
        });
        if let Err(error) = real.attached().await {
            site.world.excuse(&process, &error);
        }
        sidecar
    }
}

async fn serve(site: Arc<Site>, process: Arc<Process>, real: life::Sidecar) {
    let world = &site.world;
    let replicator = real.database.replicator.clone();
    let judge = async {
        let reason = replicator.halted().await;
        world.note(format_args!("{process} halts: {:?}", reason.code));
        // Only this copy writes its lineage, and it knows its own uploads unless its state was deleted.
        if reason.has_code(Code::ReplicaHasAnotherWriter) && !*lock(&site.lost_its_state) {
            world.fail(Promise::OneHistory, format!("{process}: {reason}"));
        }
        std::future::pending().await
    };
    let ended =
        real.run(UseLock(site.use_lock.clone()), judge).await.expect("the lock cannot fail");
    world.count(if ended.exit == Exit::Idle {
        "a sidecar exits idle"
    } else {
        "a superseded sidecar exits"
    });
    process.kill(ended.exit.reason());
}

struct UseLock(Arc<RwLock<()>>);

impl Usage for UseLock {
    type Lock = OwnedRwLockWriteGuard<()>;

    fn is_idle(&mut self) -> Result<bool> {
        Ok(self.lock_if_idle()?.is_some())
    }

    fn lock_if_idle(&mut self) -> Result<Option<Self::Lock>> {
        Ok(self.0.clone().try_write_owned().ok())
    }
}

#[async_trait]
impl Sidecars for Launcher {
    async fn acquire(&self, lineage: Fence) -> Result<Box<dyn InUse>> {
        let _share = self.site.use_lock.clone().read_owned().await;
        let sidecar = Mutex::new(self.hold(lineage).await);
        Ok(Box::new(Use { launcher: self.clone(), sidecar, _share }))
    }

    async fn stop_for_restore(&self) -> Result<Box<dyn Send + Sync>> {
        let alone = self.site.use_lock.clone().write_owned().await;
        self.site.kill_sidecar("a restore or a new lineage").await;
        Ok(Box::new(alone))
    }
}

struct Use {
    launcher: Launcher,
    sidecar: Mutex<Arc<Sidecar>>,
    _share: OwnedRwLockReadGuard<()>,
}

impl Sidecar {
    /// `None` if it is dead, or dies.
    async fn sync(&self) -> Option<Result<Txid>> {
        sleep(self.process.world.millis(1..10)).await;
        let replicator = lock(&self.real).as_ref()?.database.replicator.clone();
        let synced = self.process.while_alive(replicator.sync()).await?;
        *lock(&self.marked) = synced.as_ref().is_err_and(|error| error.kind != Kind::Refused);
        Some(synced.map(|synced| synced.txid))
    }
}

#[async_trait]
impl InUse for Use {
    fn pid(&self) -> u32 {
        lock(&self.sidecar).process.pid()
    }

    async fn sync(&self) -> Result<Txid> {
        let first = lock(&self.sidecar).clone();
        if let Some(synced) = first.sync().await {
            return synced;
        }
        let second = self.launcher.hold(first.lineage).await;
        *lock(&self.sidecar) = second.clone();
        second.sync().await.unwrap_or_else(|| Err(Error::unavailable("the sidecar has died")))
    }

    async fn take_over_collection(&self) -> bool {
        let sidecar = lock(&self.sidecar).clone();
        let Some(real) = lock(&sidecar.real).clone() else { return false };
        sidecar.process.world.count("a sidecar takes over a collection");
        real.collector.request();
        true
    }
}
