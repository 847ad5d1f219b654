//! One database under `replicate`, with restarts, restores, and one hazard a seed.

mod judge;
mod mistakes;
mod server;
mod undo;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base::Code;
use base::clock::SharedClock;
use engine::restore::{self, Keep, Request};
use engine::state_dir::StateDir;
use store::Backend;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use self::judge::{Court, PREFIX};
pub use self::judge::{FALSE_ALARM, LATE_UPLOAD, TAGGED_BURIAL};
use self::server::{Order, Server};
use super::bucket::Bucket;
use super::history::{Commit, observe, unreadable};
use super::litestream::Files;
use super::network::LATE_MAX_MS;
use super::process::{Host, PAUSE_MAX_MS, Process, Role};
use super::workload::tidy;
use super::world::{Breach, Promise, World, lock, seconds, stuck};

const STEPS: usize = 70;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hazard {
    Nothing,
    SecondWriter,
    LostFiles,
    LostState,
    CopiedFolder,
    SwappedFile,
}

#[derive(Clone)]
struct Scene {
    world: Arc<World>,
    bucket: Arc<Bucket>,
    court: Arc<Court>,
    hazard: Hazard,
}

struct Run {
    scene: Scene,
    first: Server,
    second: Option<Server>,
    /// An earlier state of the replica.
    backup: Option<Vec<u8>>,
    restoring: Option<JoinHandle<Option<bool>>>,
}

/// Returns the replica as it ends.
pub async fn run(world: &Arc<World>) -> Result<Files, Breach> {
    use Hazard::*;
    let hazard = world.pick(&[
        Nothing,
        Nothing,
        SecondWriter,
        SecondWriter,
        LostFiles,
        LostFiles,
        LostState,
        CopiedFolder,
        SwappedFile,
        SwappedFile,
    ]);
    let backend = world.pick(&[Backend::S3, Backend::Gcs, Backend::File]);
    world.note(format_args!("replicate to {backend:?}; hazard: {hazard:?}"));
    let court = Court::new(world);
    let bucket = Bucket::new(world, backend, court.clone());
    let scene = Scene { world: world.clone(), bucket, court, hazard };
    let mut run =
        Run { first: Server::new(&scene, 0), scene, second: None, backup: None, restoring: None };
    for _ in 0..STEPS {
        run.step().await?;
        sleep(world.millis(1..world.pick(&[10, 100, 2000, 2000, 12_000]))).await;
    }
    run.converge().await
}

impl Run {
    async fn step(&mut self) -> Result<(), Breach> {
        let Scene { world, hazard, .. } = self.scene.clone();
        let server = self.second.as_mut().filter(|_| world.one_in(2)).unwrap_or(&mut self.first);
        if world.one_in(2) {
            server.start().await;
        }
        match world.below(if hazard == Hazard::Nothing { 44 } else { 35 }) {
            0..8 => drop(server.commit()?),
            8..16 => {
                server.commit()?;
                server.order(Order::Sync);
            }
            16 | 17 => server.order(Order::Sync),
            18..21 => tidy(&world, server.app())?,
            21 => server.close_app(),
            22 => server.order(world.pick(&[Order::Snapshot, Order::Stop])),
            23 => server.kill().await,
            24 => server.running().into_iter().for_each(|process| process.pause("a signal")),
            25 => server.host.jump_clock(&world),
            26 => hold_a_reader(&world, &server.db)?,
            27..30 if self.restoring.as_ref().is_none_or(JoinHandle::is_finished) => {
                self.restoring = Some(restore(&self.scene, world.dir.join("restored.db")));
            }
            // The model tells a rollback from its target by the schema version, which a second line
            // of commits could reach too.
            35.. => undo::roll_back(&self.scene, server).await?,
            33 => undo::tag(&self.scene).await,
            34 if world.one_in(2) => drop(undo::audit(&self.scene).await),
            30..33 => match hazard {
                Hazard::SecondWriter => self.add_second_writer().await?,
                Hazard::LostFiles => self.lose_files().await,
                Hazard::LostState => {
                    world.note(format_args!("the state directory is deleted"));
                    drop(std::fs::remove_dir_all(StateDir::beside(&server.db).path()));
                }
                Hazard::CopiedFolder if self.second.is_none() => {
                    let second = self.second.insert(Server::new(&self.scene, 1));
                    mistakes::copy_folder(&world, &self.first, second)?;
                }
                Hazard::SwappedFile => self.swap_file()?,
                Hazard::CopiedFolder | Hazard::Nothing => {}
            },
            _ => {}
        }
        Ok(())
    }

    fn swap_file(&mut self) -> Result<(), Breach> {
        let Scene { world, bucket, .. } = &self.scene;
        match self.backup.take() {
            Some(backup) => mistakes::put_back(world, &mut self.first, &backup),
            None if world.one_in(4) => mistakes::delete_database(world, &mut self.first),
            None => {
                let files = bucket.objects().replicas.get(PREFIX).cloned();
                self.backup =
                    files.and_then(|it| it.restore(it.newest()).ok()).map(|image| image.concat());
                Ok(())
            }
        }
    }

    /// A failover or a deploy that leaves the first machine running.
    async fn add_second_writer(&mut self) -> Result<(), Breach> {
        if self.second.is_none() {
            let mut second = Server::new(&self.scene, 1);
            let restored = restore(&self.scene, second.db.clone()).await;
            if matches!(restored, Ok(Some(true))) {
                second.take_file_as_it_is()?;
                self.second = Some(second);
            }
        }
        Ok(())
    }

    async fn lose_files(&self) {
        let Scene { world, bucket, .. } = &self.scene;
        let mut keys: Vec<_> = (bucket.objects().replicas.get(PREFIX).into_iter())
            .flat_map(|files| files.0.values().map(|file| file.key.clone()))
            .collect();
        world.shuffle(&mut keys);
        keys.truncate(world.pick(&[1, 1, 3, usize::MAX]));
        for key in keys {
            world.note(format_args!("the bucket loses a file"));
            bucket.remove(&key, None).await;
        }
    }

    /// Unasked, the replica comes to hold the database's very bytes, and a restore gives them.
    async fn converge(mut self) -> Result<Files, Breach> {
        let Scene { world, bucket, court, .. } = &self.scene.clone();
        world.calm_down();
        if let Some(second) = &mut self.second {
            second.kill().await;
        }
        sleep(Duration::from_millis(PAUSE_MAX_MS + LATE_MAX_MS)).await;
        let mut tip = Commit::NONE;
        // A sidecar may stop for a rival's files, then be refused, and then go on from a restore.
        for _ in 0..if self.scene.hazard == Hazard::Nothing { 2 } else { 4 } {
            self.first.commit()?;
            self.first.start().await;
            tip = self.first.commit()?;
            sleep(seconds(40)).await;
        }
        if court.latest() != Some(tip) {
            return Err(stuck("the replica does not catch up"));
        }
        let restored = world.dir.join("restored.db");
        let is_idle = self.restoring.as_ref().is_none_or(JoinHandle::is_finished);
        if !is_idle || !matches!(restore(&self.scene, restored.clone()).await, Ok(Some(true))) {
            return Err(stuck("a restore fails"));
        }
        if !undo::audit(&self.scene).await && !court.has_lost_files() {
            return Err(stuck("the history cannot be read"));
        }
        self.first.kill().await;
        let files = bucket.objects().replicas[PREFIX].clone();
        let bytes = self.first.bytes()?;
        if files.restore(files.newest()).map(|image| image.concat()).as_ref() != Ok(&bytes)
            || !std::fs::read(restored).is_ok_and(|it| is_caught_up_to(it, &bytes))
        {
            return Err(Breach(Promise::RightBytes, "the bytes are not the database's".into()));
        }
        Ok(files)
    }
}

/// A catch-up leaves the very same bytes, unless that would lower the schema cookie.
fn is_caught_up_to(mut copy: Vec<u8>, database: &[u8]) -> bool {
    let [change_counter, cookie, valid_for] = [24..28, 40..44, 92..96];
    if copy[cookie.clone()] > database[cookie.clone()] {
        for field in [change_counter, cookie, valid_for] {
            copy[field.clone()].copy_from_slice(&database[field]);
        }
    }
    copy == database
}

/// A long read transaction, which blocks checkpoints.
fn hold_a_reader(world: &World, db: &Path) -> Result<(), Breach> {
    if db.exists() {
        let reader = observe(db).map_err(unreadable)?;
        reader.execute_batch("BEGIN; PRAGMA schema_version").map_err(unreadable)?;
        let span = world.millis(100..30_000);
        world.note(format_args!("a read transaction stays open for {span:?}"));
        tokio::spawn(async move {
            sleep(span).await;
            drop(reader);
        });
    }
    Ok(())
}

/// A restore that catches up on what an earlier one left. The result is whether it worked.
fn restore(scene: &Scene, to: PathBuf) -> JoinHandle<Option<bool>> {
    let scene = scene.clone();
    let process = Process::new(&scene.world, &Host::new(2), Role::Reader);
    process.clone().run(async move {
        let checked = checked_restore(&scene, &process, &to).await;
        scene.world.require(checked) == Some(true)
    })
}

async fn checked_restore(scene: &Scene, process: &Arc<Process>, to: &Path) -> Result<bool, Breach> {
    let Scene { world, court, .. } = scene;
    let identify = || lock(&world.history).identify_file(to);
    let (began, before, clock) = (world.elapsed(), identify()?, process.clone() as SharedClock);
    let replica = scene.replica(process);
    let restored =
        restore::catch_up(&replica, Request::new(to), Keep::UnlessInReplica, &clock).await;
    let after = identify()?;
    world.note(format_args!("{process} restores {after}: {}", restored.is_ok()));
    let what = match restored {
        // Nothing shows that the newest files are lost, so any state that was committed will do.
        Ok(_) if court.has_lost_files() || court.latest_since(began).contains(&after) => {
            world.count("a restore");
            return Ok(true);
        }
        Ok(_) => format!("a restore gives {after}, which was not the newest state"),
        Err(error) if after != before => format!("a failed restore changed the database: {error}"),
        Err(error) => {
            if !court.has_lost_files() && !error.has_code(Code::ReplicaEmpty) {
                world.excuse(process, &error);
            }
            return Ok(false);
        }
    };
    Err(Breach(Promise::RightBytes, what))
}
