//! What a replica under a lease owes its applications.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::simulation::bucket::{Judge, Objects};
use crate::simulation::history::Commit;
use crate::simulation::process::Process;
use crate::simulation::world::{Breach, Promise, World, lock};

pub const PREFIX: &str = "app/";

#[derive(Default)]
struct Ledger {
    /// What the newest TXID restores.
    latest: Commit,
    /// Each fence that was the highest, with when it was created and by which process.
    fences: Vec<(u64, Duration, u32)>,
    /// The highest fence when the replica got its first file. Its holder may have had nothing to claim.
    started_at: Option<u64>,
    /// The host of the process that created the highest.
    holder: Option<usize>,
    /// With their hosts.
    commits: Vec<(usize, Commit)>,
    is_idle: bool,
    /// Each application that is running holds a clone.
    applications: Arc<()>,
}

pub struct Court {
    world: Arc<World>,
    ledger: Mutex<Ledger>,
}

impl Court {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self { world: world.clone(), ledger: Mutex::default() })
    }

    pub fn latest(&self) -> Commit {
        lock(&self.ledger).latest
    }

    pub fn holder(&self) -> Option<usize> {
        lock(&self.ledger).holder
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.ledger).is_idle
    }

    pub fn set_idle(&self, is_idle: bool) {
        lock(&self.ledger).is_idle = is_idle;
    }

    pub fn commits(&self) -> Vec<(usize, Commit)> {
        lock(&self.ledger).commits.clone()
    }

    pub fn committed(&self, host: usize, commit: Commit) {
        lock(&self.ledger).commits.push((host, commit));
    }

    pub fn forget_commits_of(&self, host: usize) {
        lock(&self.ledger).commits.retain(|it| it.0 != host);
    }

    /// Whether a higher fence had been created before that moment.
    pub fn was_replaced(&self, fence: u64, at: Duration) -> bool {
        lock(&self.ledger).fences.iter().any(|it| it.0 > fence && it.1 < at)
    }

    pub fn had_replica_at(&self, fence: u64) -> bool {
        lock(&self.ledger).started_at.is_some_and(|started| started < fence)
    }

    /// An application runs for as long as the result is kept. With it comes whether another does.
    pub fn run_application(&self) -> (Arc<()>, bool) {
        let running = &lock(&self.ledger).applications;
        (running.clone(), Arc::strong_count(running) > 2)
    }

    /// A sync that the holder of `fence` was asked for at `asked` has succeeded.
    pub fn acknowledge(
        &self,
        by: &Process,
        fence: u64,
        commit: Commit,
        asked: Duration,
    ) -> Result<(), Breach> {
        self.world.note(format_args!("{by} acknowledges {commit} at fence {fence}"));
        self.world.count("a sync is acknowledged");
        if self.was_replaced(fence, asked) {
            let what = format!("{by} acknowledges {commit}, though another holder had followed it");
            return Err(Breach(Promise::OneHistory, what));
        }
        // No commit ever leaves the latest state, so this need not be checked again.
        let latest = self.latest();
        if !lock(&self.world.history).includes(latest, commit) {
            let what = format!("{commit} is acknowledged, but the replica restores {latest}");
            return Err(Breach(Promise::Restorable, what));
        }
        Ok(())
    }

    fn look(&self, objects: &Objects) -> Result<(), Breach> {
        let Some(files) = objects.replicas.get(PREFIX) else { return Ok(()) };
        let (mut history, mut ledger) = (lock(&self.world.history), lock(&self.ledger));
        let image =
            files.restore(files.newest()).map_err(|why| Breach(Promise::Restorable, why))?;
        let (before, now) = (ledger.latest, history.identify_image(image)?.commit);
        if !history.includes(now, before) {
            let what = format!("the replica had {before}, and now restores {now}");
            return Err(Breach(Promise::NothingBuried, what));
        }
        ledger.started_at = ledger.started_at.or(ledger.fences.last().map(|it| it.0));
        ledger.latest = now;
        files.check_continuable(0)
    }
}

impl Judge for Court {
    fn changed(&self, objects: &Objects, key: &str, by: Option<&Process>) {
        if key.starts_with(PREFIX) {
            self.world.require(self.look(objects));
        }
        let (fence, ledger) = (key.strip_prefix("_lease/fence-"), &mut *lock(&self.ledger));
        let Some((fence, by)) = fence.and_then(|it| it.parse().ok()).zip(by) else { return };
        let last = ledger.fences.last().copied();
        if last.is_none_or(|last| last.0 < fence) {
            let is_released =
                |it: u64| objects.records.contains_key(&format!("_lease/released-{it:012}"));
            if last.is_some_and(|last| last.2 != by.pid() && !is_released(last.0)) {
                self.world.count("a lease is taken over");
            }
            ledger.fences.push((fence, self.world.elapsed(), by.pid()));
            ledger.holder = Some(by.host.number);
        }
    }
}
