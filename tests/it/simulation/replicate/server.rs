//! One machine with an application and its `replicate` process.

use std::path::PathBuf;
use std::sync::Arc;

use base::Code;
use engine::replicator::{Replicator, Settings};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use replica::Replica;
use rusqlite::Connection;
use store::RetryPolicy;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::judge::PREFIX;
use super::{Hazard, Scene};
use crate::simulation::history::{Commit, unreadable};
use crate::simulation::network;
use crate::simulation::process::{Host, Process, Role};
use crate::simulation::workload::commit_sql;
use crate::simulation::world::{Breach, Promise, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Sync,
    Snapshot,
    Stop,
}

/// An order, and the last commit before it.
type Asked = (Order, Commit);

pub struct Server {
    scene: Scene,
    pub host: Arc<Host>,
    pub db: PathBuf,
    app: Option<Connection>,
    tip: Commit,
    sidecar: Option<(Arc<Process>, mpsc::UnboundedSender<Asked>)>,
}

impl Scene {
    pub fn replica(&self, process: &Arc<Process>) -> Replica {
        Replica::new(network::connect(&self.bucket, process, RetryPolicy::Long), PREFIX)
    }

    fn report(&self, process: &Process, error: &base::Error) {
        // Without its state directory or its newest file, a copy cannot tell its uploads from a rival's.
        if error.has_code(Code::ReplicaHasAnotherWriter) && self.hazard != Hazard::Nothing {
            self.world.note(format_args!("{process} stops for another writer"));
            self.world.count("a sidecar stops for another writer");
        } else {
            self.world.excuse(process, error);
        }
    }
}

impl Server {
    pub fn new(scene: &Scene, number: usize) -> Self {
        let db = scene.world.dir.join(format!("app{number}.db"));
        let (scene, host) = (scene.clone(), Host::new(number));
        Self { scene, host, db, app: None, tip: Commit::NONE, sidecar: None }
    }

    pub fn app(&mut self) -> &Connection {
        self.app.get_or_insert_with(|| {
            let (world, db) = (&self.scene.world, Connection::open(&self.db).expect("it opens"));
            let (size, frames) = (world.pick(&[512, 1024, 4096]), world.pick(&[0, 5, 1000]));
            let vacuum = world.pick(&["NONE", "FULL"]);
            let pragmas = format!(
                "PRAGMA page_size = {size}; PRAGMA auto_vacuum = {vacuum};
                 PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = {frames}"
            );
            db.execute_batch(&pragmas).expect("the pragmas apply");
            db
        })
    }

    pub fn close_app(&mut self) {
        self.scene.world.note(format_args!("the application closes its database"));
        self.app = None;
    }

    pub fn commit(&mut self) -> Result<Commit, Breach> {
        let world = self.scene.world.clone();
        let (expected, commit) = (self.tip, commit_sql(&world, self.app())?);
        self.tip = commit;
        let parent = lock(&world.history).state(commit).parent;
        if expected != Commit::NONE && parent != expected {
            let what = format!("the application left {expected}, and finds {parent}");
            return Err(Breach(Promise::DatabaseLeftAlone, what));
        }
        Ok(commit)
    }

    pub fn running(&self) -> Option<&Arc<Process>> {
        self.sidecar.as_ref().map(|it| &it.0).filter(|process| !process.is_dead())
    }

    /// Returns once its locks are free.
    pub async fn kill(&mut self) {
        if let Some(process) = self.running() {
            process.kill("a signal");
        }
        sleep(self.scene.world.millis(1..5)).await;
    }

    /// Starts a sidecar, unless one runs.
    pub async fn start(&mut self) {
        if self.running().is_some() || self.tip == Commit::NONE {
            return;
        }
        self.kill().await;
        let scene = self.scene.clone();
        let process = Process::new(&scene.world, &self.host, Role::Sidecar);
        scene.world.note(format_args!("{process} starts on host {}", self.host.number));
        let settings = scene.world.settings(&self.db);
        let (orders, inbox) = mpsc::unbounded_channel();
        process.run(serve(scene, process.clone(), settings, inbox));
        self.sidecar = Some((process, orders));
    }

    pub fn order(&self, order: Order) {
        if let Some((_, orders)) = &self.sidecar {
            // A sidecar that has died takes no orders.
            let _ = orders.send((order, self.tip));
        }
    }

    /// The database file, once the sidecar is gone and the WAL is folded in.
    pub fn bytes(&mut self) -> Result<Vec<u8>, Breach> {
        self.app().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").map_err(unreadable)?;
        self.close_app();
        Ok(std::fs::read(&self.db).expect("the database is there"))
    }
}

async fn serve(
    scene: Scene,
    process: Arc<Process>,
    settings: Settings,
    mut inbox: mpsc::UnboundedReceiver<Asked>,
) {
    let (scene, process) = (&scene, &process);
    let replicator = &Replicator::start(settings, scene.replica(process), process.clone(), None);
    let obey = async |order, commit| {
        let asked = scene.world.elapsed();
        let done = match order {
            Order::Sync => replicator.sync().await.map(|synced| Some(synced.txid)),
            Order::Snapshot => replicator.snapshot().await.map(Some),
            Order::Stop => replicator.stop().await,
        };
        match done {
            Ok(txid) => {
                scene.world.note(format_args!("{process} acknowledges {commit} at {txid:?}"));
                scene.world.count("a sync is acknowledged");
                scene.world.require(scene.court.acknowledge(process, commit, asked));
            }
            Err(error) if error.has_code(Code::ReplicatorStopped) => {}
            Err(error) => scene.report(process, &error),
        }
        order
    };
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(done) = running.next() => if done == Order::Stop { return },
            reason = replicator.halted() => return scene.report(process, &reason),
            Some((order, commit)) = inbox.recv() => running.push(obey(order, commit)),
        }
    }
}
