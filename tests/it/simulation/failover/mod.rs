//! Three machines under `replicate -lease`, which are stopped, killed, paused and asked to take over.

mod instance;
mod judge;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use engine::restore::kept_copies;
use store::Backend;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::judge::{Court, PREFIX};
use super::bucket::Bucket;
use super::litestream::Files;
use super::network::LATE_MAX_MS;
use super::process::{Host, PAUSE_MAX_MS, Process, Role};
use super::workload::commit_sql;
use super::world::{Breach, Promise, World, lock, seconds, stuck};

pub const FIRST_SEED: u64 = 1_000_000;
pub const SEEDS: Range<u64> = FIRST_SEED..FIRST_SEED + 48;
const STEPS: usize = 24;

pub const MUST_REACH: &[&str] = &[
    "a sync is acknowledged",
    "a holder is asked to hand over",
    "a holder's lease lapses",
    "a holder finds its lease lost",
    "a replaced holder is asked to acknowledge",
    "a lease is taken over",
    "a holder goes on with commits that it had not uploaded",
    "commits survive only in a kept copy",
    "a machine loses its disk",
    "a request outlives its sender",
];

#[derive(Clone)]
struct Scene {
    world: Arc<World>,
    bucket: Arc<Bucket>,
    court: Arc<Court>,
    /// Whether a pause stops a process's clock, and leaves its application running.
    clocks_stop: bool,
}

struct Machine {
    host: Arc<Host>,
    db: PathBuf,
    running: Option<(Arc<Process>, CancellationToken)>,
}

/// Returns the replica as it ends.
pub async fn run(world: &Arc<World>) -> Result<Files, Breach> {
    let (court, clocks_stop) = (Court::new(world), world.one_in(2));
    let backend = world.pick(&[Backend::S3, Backend::Gcs, Backend::File]);
    world.note(format_args!("failover on {backend:?}; clocks stop: {clocks_stop}"));
    let bucket = Bucket::new(world, backend, court.clone());
    let scene = Scene { world: world.clone(), bucket, court, clocks_stop };
    let mut machines = Vec::new();
    for number in 0..3 {
        let db = world.dir.join(format!("host{number}/app.db"));
        let machine = Machine { host: Host::new(number), db, running: None };
        machine.get_a_disk(&scene);
        if world.one_in(4) {
            scene.court.committed(number, commit_sql(world, &instance::open(&machine.db))?);
        }
        machines.push(machine);
    }
    for _ in 0..STEPS {
        machines.iter_mut().filter(|_| world.one_in(2)).for_each(|it| it.revive(&scene));
        let holder = scene.court.holder().filter(|_| !world.one_in(3));
        machines[holder.unwrap_or_else(|| world.below(3))].strike(world);
        sleep(world.millis(5..world.pick(&[300, 5000, 20_000]))).await;
    }
    converge(&scene, &mut machines).await
}

impl Machine {
    fn get_a_disk(&self, scene: &Scene) {
        let folder = self.db.parent().expect("a folder");
        drop(std::fs::remove_dir_all(folder));
        std::fs::create_dir(folder).expect("a folder");
        scene.court.forget_commits_of(self.host.number);
    }

    fn revive(&mut self, scene: &Scene) {
        if self.running.as_ref().is_some_and(|it| !it.0.is_dead()) {
            return;
        }
        let world = &scene.world;
        if !world.is_calm() && world.one_in(8) {
            world.count("a machine loses its disk");
            self.get_a_disk(scene);
        }
        self.start(scene, !world.is_calm() && world.one_in(4));
    }

    fn strike(&self, world: &World) {
        let Some((process, stop)) = &self.running else { return };
        match world.below(12) {
            0 => stop.cancel(),
            1 => process.kill("a signal"),
            2..5 if process.pause_left().is_zero() => process.pause("a signal"),
            5 => self.host.jump_clock(world),
            _ => {}
        }
    }

    fn start(&mut self, scene: &Scene, take_over: bool) {
        let (process, stop) =
            (Process::new(&scene.world, &self.host, Role::Sidecar), CancellationToken::new());
        scene.world.note(format_args!(
            "{process} starts on host {}; take over: {take_over}",
            self.host.number
        ));
        *lock(&process.uncounted) = scene.clocks_stop.then_some(Duration::ZERO);
        process.run(instance::live(
            scene.clone(),
            process.clone(),
            self.db.clone(),
            take_over,
            stop.clone(),
        ));
        self.running = Some((process, stop));
    }
}

/// With no operator, one instance acknowledges, the others have its commits, and none is lost.
async fn converge(scene: &Scene, machines: &mut [Machine]) -> Result<Files, Breach> {
    let Scene { world, bucket, court, .. } = scene;
    world.calm_down();
    court.set_idle(true);
    sleep(Duration::from_millis(PAUSE_MAX_MS + LATE_MAX_MS)).await;
    machines.iter_mut().for_each(|machine| machine.revive(scene));
    sleep(seconds(30)).await;
    let before = court.latest();
    court.set_idle(false);
    // The application commits by chance, so it may let 10 seconds pass without.
    for _ in 0..4 {
        sleep(seconds(10)).await;
        if court.latest() != before {
            break;
        }
    }
    court.set_idle(true);
    sleep(seconds(20)).await;
    let (latest, made) = (court.latest(), court.commits());
    if latest == before {
        return Err(stuck("no instance commits"));
    }
    let history = lock(&world.history);
    for Machine { host, db, .. } in &*machines {
        if history.identify_file(db)? != latest {
            return Err(stuck(&format!("host {} does not come to have {latest}", host.number)));
        }
        let kept = kept_copies(db).into_iter().map(|copy| history.identify_file(&copy));
        let kept = kept.collect::<Result<Vec<_>, _>>()?;
        for &(_, commit) in
            made.iter().filter(|it| it.0 == host.number && !history.includes(latest, it.1))
        {
            if !kept.iter().any(|&copy| history.includes(copy, commit)) {
                return Err(Breach(Promise::LocalCommitsKept, format!("{commit} is nowhere")));
            }
            world.count("commits survive only in a kept copy");
        }
    }
    Ok(bucket.objects().replicas[PREFIX].clone())
}
