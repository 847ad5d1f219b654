//! One machine with an application and its `replicate` process.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use base::Code;
use engine::replicator::{Replicator, Settings};
use engine::restore::kept_copies;
use engine::state_dir::StateDir;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use replica::Replica;
use rusqlite::Connection;
use store::RetryPolicy;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::judge::{FALSE_ALARM, PREFIX};
use super::{Hazard, Scene, restore};
use crate::simulation::history::{Commit, observe, unreadable};
use crate::simulation::litestream::Image;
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

/// What the operator does about a refusal.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Remedy {
    Restore,
    AllowBury,
}

/// An order, the last commit before it, and a sign of life of the file that has that commit.
type Asked = (Order, Commit, Weak<()>);

pub struct Server {
    scene: Scene,
    pub host: Arc<Host>,
    pub db: PathBuf,
    app: Option<Connection>,
    tip: Commit,
    file: Arc<()>,
    /// An older file was put back while no sidecar ran, and has no commit of its own yet.
    pub is_swapped: bool,
    remedy: Arc<Mutex<Option<Remedy>>>,
    sidecar: Option<(Arc<Process>, mpsc::UnboundedSender<Asked>)>,
}

impl Scene {
    pub fn replica(&self, process: &Arc<Process>) -> Replica {
        Replica::new(network::connect(&self.bucket, process, RetryPolicy::Long), PREFIX)
    }

    /// Whether the error refuses a database that only its own commits make look like an older copy.
    pub fn is_false_alarm(&self, db: &Path, error: &base::Error) -> bool {
        let is_refused = error.has_code(Code::ReplicaWouldBeBuried);
        if let Some(db) = observe(db).ok().filter(|_| is_refused) {
            self.note_looks(&db);
        }
        let is_false = is_refused && self.court.has_looked_older();
        if is_false {
            self.world.count(FALSE_ALARM);
        }
        is_false
    }

    /// Under the other hazards a refusal may be right, and needs no excuse.
    fn note_looks(&self, db: &Connection) {
        if matches!(self.hazard, Hazard::Nothing | Hazard::LostFiles)
            && let Ok(pages) = pages_of(db)
        {
            self.court.note_looks(&pages);
        }
    }

    fn report(&self, process: &Process, error: &base::Error) {
        // Without its state directory or its newest file, a copy cannot tell its uploads from a rival's.
        if error.has_code(Code::ReplicaHasAnotherWriter) && self.hazard != Hazard::Nothing {
            self.world.note(format_args!("{process} stops for another writer"));
            self.world.count("a sidecar stops for another writer");
        } else if is_refusal(error) && !matches!(self.hazard, Hazard::Nothing | Hazard::LostFiles) {
            self.world.note(format_args!("{process} refuses the database"));
            self.world.count("a database is refused");
        } else if !(error.has_code(Code::DatabaseMissing) && self.hazard == Hazard::SwappedFile) {
            self.world.excuse(process, error);
        }
    }
}

fn pages_of(db: &Connection) -> rusqlite::Result<Image> {
    let mut pages = db.prepare("SELECT data FROM sqlite_dbpage")?;
    pages.query_map([], |row| row.get::<_, Vec<u8>>(0).map(Into::into))?.collect()
}

fn is_refusal(error: &base::Error) -> bool {
    error.has_code(Code::ReplicaWouldBeBuried) || error.has_code(Code::ReplicaPageSizeDiffers)
}

impl Server {
    pub fn new(scene: &Scene, number: usize) -> Self {
        let db = scene.world.dir.join(format!("app{number}.db"));
        let (scene, host) = (scene.clone(), Host::new(number));
        Self {
            scene,
            host,
            db,
            app: None,
            tip: Commit::NONE,
            file: Arc::new(()),
            is_swapped: false,
            remedy: Arc::default(),
            sidecar: None,
        }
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
        self.scene.clone().note_looks(self.app());
        let parent = lock(&world.history).state(commit).parent;
        if std::mem::take(&mut self.is_swapped) && parent == expected {
            lock(&self.scene.court.ledger).unrecorded.insert(self.host.number);
        }
        self.check_nothing_lost(expected, parent).map(|()| commit)
    }

    /// The application `left` one commit, and has `found` another in its place.
    fn check_nothing_lost(&self, left: Commit, found: Commit) -> Result<(), Breach> {
        let Scene { world, hazard, .. } = &self.scene;
        if left == found {
            return Ok(());
        }
        let (history, what) =
            (lock(&world.history), format!("the application left {left}, and finds {found}"));
        if matches!(hazard, Hazard::Nothing | Hazard::LostFiles) {
            return Err(Breach(Promise::DatabaseLeftAlone, what));
        }
        if history.includes(found, left) {
            world.count("a database is caught up");
            return Ok(());
        }
        for copy in kept_copies(&self.db) {
            if history.includes(history.identify_file(&copy)?, left) {
                world.count("commits survive only in a kept copy");
                return Ok(());
            }
        }
        Err(Breach(Promise::LocalCommitsKept, what))
    }

    /// After a person has put the file there, or removed it.
    pub fn take_file_as_it_is(&mut self) -> Result<(), Breach> {
        (self.file, self.is_swapped) = (Arc::new(()), false);
        self.tip = lock(&self.scene.world.history).identify_file(&self.db)?;
        Ok(())
    }

    pub fn tip(&self) -> Commit {
        self.tip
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

    /// Starts a sidecar, unless one runs. After a refusal, the operator applies its remedy.
    pub async fn start(&mut self) {
        if self.running().is_some() || self.tip == Commit::NONE {
            return;
        }
        self.kill().await;
        let scene = self.scene.clone();
        let remedy = lock(&self.remedy).take();
        if remedy == Some(Remedy::Restore) {
            self.close_app();
            drop(restore(&scene, self.db.clone()).await);
            let left = self.tip;
            let checked =
                self.take_file_as_it_is().and_then(|()| self.check_nothing_lost(left, self.tip));
            scene.world.require(checked);
        }
        let process = Process::new(&scene.world, &self.host, Role::Sidecar);
        scene.world.note(format_args!("{process} starts on host {}", self.host.number));
        let allow_bury = remedy == Some(Remedy::AllowBury);
        let settings = Settings { allow_bury, ..scene.world.settings(&self.db) };
        if scene.hazard != Hazard::SwappedFile && StateDir::beside(&self.db).saved_table().is_none()
        {
            lock(&scene.court.ledger).unrecorded.insert(self.host.number);
        }
        let (orders, inbox) = mpsc::unbounded_channel();
        process.run(serve(scene, process.clone(), settings, inbox, self.remedy.clone()));
        self.sidecar = Some((process, orders));
    }

    pub fn order(&self, order: Order) {
        if let Some((_, orders)) = &self.sidecar {
            // A sidecar that has died takes no orders.
            let _ = orders.send((order, self.tip, Arc::downgrade(&self.file)));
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
    remedy: Arc<Mutex<Option<Remedy>>>,
) {
    let (scene, process, db) = (&scene, &process, &settings.db.clone());
    let replicator = &Replicator::start(settings, scene.replica(process), process.clone(), None);
    let report = |error: &base::Error| {
        let mut remedy = lock(&remedy);
        if *remedy == Some(Remedy::AllowBury) && is_refusal(error)
            || scene.is_false_alarm(db, error)
        {
            *remedy = Some(Remedy::AllowBury);
        } else {
            *remedy = remedy.or(is_refusal(error).then_some(Remedy::Restore));
            scene.report(process, error);
        }
    };
    let obey = async |order, commit, file: Weak<()>| {
        let asked = scene.world.elapsed();
        let done = match order {
            Order::Sync => replicator.sync().await.map(|synced| Some(synced.txid)),
            Order::Snapshot => replicator.snapshot().await.map(Some),
            Order::Stop => replicator.stop().await,
        };
        match done {
            // The commit went with its file, which somebody has replaced.
            Ok(_) if file.strong_count() == 0 => {}
            Ok(txid) => {
                scene.world.note(format_args!("{process} acknowledges {commit} at {txid:?}"));
                scene.world.count("a sync is acknowledged");
                txid.inspect(|txid| scene.court.note_acknowledged(txid.get(), commit));
                scene.world.require(scene.court.acknowledge(process, commit, asked));
            }
            Err(error) if error.has_code(Code::ReplicatorStopped) => {}
            Err(error) => report(&error),
        }
        order
    };
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(done) = running.next() => if done == Order::Stop { return },
            reason = replicator.halted() => return report(&reason),
            Some((order, commit, file)) = inbox.recv() => running.push(obey(order, commit, file)),
        }
    }
}
