//! Running one seed on a runtime of its own, and many seeds on every core.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::{Mutex, Once};
use std::time::Duration;

use tokio::time::timeout;

use super::litestream::Files;
use super::world::{Breach, Counts, Promise, Trace, World, lock};
use super::{failover, replicate, turns};

/// In simulated time. A run that converges needs a few hours at most, nearly all of it one sleep.
const RUN_MAX: Duration = Duration::from_hours(12);

pub struct Outcome {
    /// The replica at the end, or what went wrong.
    pub end: Result<Files, String>,
    pub counts: Counts,
    pub trace: Vec<String>,
}

thread_local! {
    static IS_SIMULATING: Cell<bool> = const { Cell::new(false) };
    static FIRST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// The runtime swallows the panic of a spawned task, so panics are noted as they happen.
fn watch_for_panics() {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| match IS_SIMULATING.get() {
            true => FIRST_PANIC.set(FIRST_PANIC.take().or(Some(panic.to_string()))),
            false => usual(panic),
        }));
    });
}

pub fn run_seed(seed: u64, trace: Trace) -> Outcome {
    let in_memory = Path::new("/dev/shm");
    let dir =
        if in_memory.is_dir() { tempfile::tempdir_in(in_memory) } else { tempfile::tempdir() };
    let dir = dir.expect("a temporary folder");
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().expect("a runtime");
    let world = runtime.block_on(async { World::new(seed, dir.path(), trace) });

    watch_for_panics();
    IS_SIMULATING.set(true);
    let end = panic::catch_unwind(AssertUnwindSafe(|| runtime.block_on(live(&world))));
    let (breach, counts, trace) = world.finish();
    drop(runtime);
    IS_SIMULATING.set(false);

    let end = match (FIRST_PANIC.take(), breach) {
        (Some(panic), _) => Err(panic),
        (None, Some(Breach(promise, what))) => Err(format!("{promise}: {what}")),
        (None, None) => Ok(end.ok().flatten().expect("a run ends in a replica or a breach")),
    };
    let trace = if let Trace::Kept(lines) = trace { lines } else { Vec::new() };
    Outcome { end, counts, trace }
}

async fn live(world: &std::sync::Arc<World>) -> Option<Files> {
    world.note(format_args!("{:?}, {:?}", world.weather, world.policy));
    let scenario = async {
        match world.seed % 3 {
            _ if world.seed >= failover::FIRST_SEED => failover::run(world).await,
            0 => replicate::run(world).await,
            rest => turns::run(world, rest == 2).await,
        }
    };
    let endless = |_| Err(Breach(Promise::Progress, "the run never ends".into()));
    tokio::select! {
        biased;
        () = world.breached.cancelled() => None,
        end = timeout(RUN_MAX, scenario) => world.require(end.unwrap_or_else(endless)),
    }
}

/// What the seeds reached between them, and those that failed. It says why as it goes.
pub fn run_seeds(seeds: Range<u64>, trace: fn() -> Trace) -> (Counts, Vec<u64>) {
    let (seeds, results) = (Mutex::new(seeds), Mutex::new((Counts::new(), Vec::new())));
    let next = || lock(&seeds).next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let Outcome { end, counts, .. } = run_seed(seed, trace());
                    let (reached, failures) = &mut *lock(&results);
                    counts.into_iter().for_each(|(what, n)| *reached.entry(what).or_default() += n);
                    if let Err(what) = end {
                        println!("seed {seed}: {what}");
                        failures.push(seed);
                    }
                }
            });
        }
    });
    let (counts, mut failures) = results.into_inner().expect("no thread panicked");
    failures.sort();
    (counts, failures)
}
