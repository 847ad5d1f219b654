//! Machines and their processes: clocks that differ and jump, names that change, crashes, pauses.
//!
//! A crash drops a process's task wherever it waits, and silences what it has spawned. A pause
//! holds it at its next request or named point, which are the only ways in which others see it.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use base::clock::Clock;
use datastore::Fence;
use datastore::holder::{self, Holder, Machine};
use jiff::{SignedDuration, Timestamp};
use supervisor::identity::{Me, ProcessTable, Running, ThisMachine};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::world::{World, lock};

/// Well past a lease, and past the retention of level 0.
pub const PAUSE_MAX_MS: u64 = 70_000;

pub struct Host {
    pub number: usize,
    name: Mutex<String>,
    skew: Mutex<SignedDuration>,
    pids: Mutex<BTreeSet<u32>>,
}

impl Host {
    pub fn new(number: usize) -> Arc<Self> {
        let name = Mutex::new(format!("host{number}"));
        Arc::new(Self { number, name, skew: Mutex::default(), pids: Mutex::default() })
    }

    pub fn rename(&self, world: &World) {
        world.count("a host is renamed");
        world.note(format_args!("host {} is renamed", self.number));
        lock(&self.name).push('x');
    }

    pub fn jump_clock(&self, world: &World) {
        let skew = world.pick(&[0, 0, 3, 25, 300, 3600]) * world.pick(&[1, -1]);
        world.count("a clock jumps");
        world.note(format_args!("the clock of host {} is off by {skew} s", self.number));
        *lock(&self.skew) = SignedDuration::from_secs(skew);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Writer,
    Reader,
    Sidecar,
}

pub struct Process {
    pub world: Arc<World>,
    pub host: Arc<Host>,
    pub role: Role,
    me: Me,
    dead: CancellationToken,
    paused_until: Mutex<Duration>,
    /// The time that its uptime leaves out, if that stands still in a pause, as a suspended VM's does.
    pub uncounted: Mutex<Option<Duration>>,
    /// Whether it has asked for a file that holds every page.
    pub fetched_an_image: Mutex<bool>,
}

impl Process {
    pub fn new(world: &Arc<World>, host: &Arc<Host>, role: Role) -> Arc<Self> {
        let pid = world.new_pid();
        lock(&host.pids).insert(pid);
        let process = holder::Process {
            host: format!("{}#pid:[1]", lock(&host.name)),
            boot_id: Some(format!("boot-id:{}", host.number)),
            start_time: Some(pid.to_string()),
        };
        Arc::new(Self {
            world: world.clone(),
            host: host.clone(),
            role,
            me: Me { pid, uid: 1000, user: "ann".into(), process },
            dead: CancellationToken::new(),
            paused_until: Mutex::default(),
            uncounted: Mutex::default(),
            fetched_an_image: Mutex::default(),
        })
    }

    pub fn pid(&self) -> u32 {
        self.me.pid
    }

    /// Runs `main` as the process's life. The result is `None` after a crash.
    pub fn run<T: Send + 'static>(
        self: &Arc<Self>,
        main: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let process = self.clone();
        tokio::spawn(async move {
            let result = process.while_alive(main).await;
            process.exit();
            result
        })
    }

    pub async fn while_alive<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.dead.cancelled() => None,
            result = work => Some(result),
        }
    }

    fn exit(&self) {
        lock(&self.host.pids).remove(&self.pid());
        self.dead.cancel();
    }

    pub fn kill(&self, why: impl Display) {
        if !self.is_dead() {
            self.world.note(format_args!("{self} dies: {why}"));
            self.exit();
        }
    }

    pub fn is_dead(&self) -> bool {
        self.dead.is_cancelled()
    }

    pub fn pause(&self, at: impl Display) {
        let longest = self.world.pick(&[300, 5000, PAUSE_MAX_MS, PAUSE_MAX_MS]);
        let span = self.world.millis(longest / 3..longest);
        self.world.count("a process pauses");
        self.world.note(format_args!("{self} pauses for {span:?} at {at}"));
        let added = span.saturating_sub(self.pause_left());
        lock(&self.uncounted).iter_mut().for_each(|uncounted| *uncounted += added);
        let mut until = lock(&self.paused_until);
        *until = (self.world.elapsed() + span).max(*until);
    }

    pub fn pause_left(&self) -> Duration {
        lock(&self.paused_until).saturating_sub(self.world.elapsed())
    }

    /// Each seed strikes a few points often, and so gets past the early ones to the late ones.
    fn strikes_at(&self, point: &str, fault: &str, thousandths: u32) -> bool {
        let mut hasher = DefaultHasher::new();
        (self.world.seed, point, fault).hash(&mut hasher);
        hasher.finish().is_multiple_of(5) && self.world.strikes(thousandths)
    }

    pub fn machine(self: &Arc<Self>, db: &Path) -> Arc<dyn Machine> {
        Arc::new(Mortal(ThisMachine::with_table(db, self.clone()), self.clone()))
    }
}

impl Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.role, self.pid())
    }
}

#[async_trait]
impl Clock for Process {
    fn now(&self) -> Timestamp {
        self.world.now() + *lock(&self.host.skew)
    }

    fn uptime(&self) -> Duration {
        let uncounted = lock(&self.uncounted).map(|all| all - self.pause_left());
        self.world.uptime() - uncounted.unwrap_or_default()
    }

    fn random(&self) -> u128 {
        self.world.random()
    }

    async fn reach(&self, point: &'static str) {
        let world = &self.world;
        if !self.is_dead() {
            world.note(format_args!("{self} reaches \"{point}\""));
            world.count(format!("reached \"{point}\""));
            if self.strikes_at(point, "crash", world.weather.point_crashes) {
                world.count(format!("a crash at \"{point}\""));
                self.kill(point);
            } else if self.strikes_at(point, "pause", world.weather.point_pauses) {
                self.pause(point);
            }
        }
        if !self.pause_left().is_zero() {
            sleep(self.pause_left()).await;
        }
        if self.is_dead() {
            std::future::pending::<()>().await;
        }
    }
}

impl ProcessTable for Process {
    fn hostname(&self) -> String {
        lock(&self.host.name).clone()
    }

    fn me(&self) -> &Me {
        &self.me
    }

    fn running(&self, pid: u32) -> Option<Running> {
        lock(&self.host.pids).contains(&pid).then(|| Running { start_time: Some(pid.to_string()) })
    }

    fn command_line(&self, _: u32) -> Option<String> {
        None
    }
}

/// The real machine, except that a process that is killed does not delete its writer record.
struct Mortal(ThisMachine, Arc<Process>);

struct WriterRecord(Option<Box<dyn Send + Sync>>, Arc<Process>);

impl Drop for WriterRecord {
    fn drop(&mut self) {
        if self.1.is_dead() {
            std::mem::forget(self.0.take());
        }
    }
}

impl Machine for Mortal {
    fn me(&self) -> Holder {
        self.0.me()
    }

    fn is_gone(&self, holder: &Holder, fence: Fence) -> bool {
        self.0.is_gone(holder, fence)
    }

    fn may_be_running(&self, hostname: &str, pid: u32) -> bool {
        self.0.may_be_running(hostname, pid)
    }

    fn record_writer(&self, fence: Fence) -> Box<dyn Send + Sync> {
        Box::new(WriterRecord(Some(self.0.record_writer(fence)), self.1.clone()))
    }

    fn has_writer_record(&self) -> bool {
        self.0.has_writer_record()
    }

    fn another_writes_here(&self, fence: Fence, holder: Option<&Holder>, held: bool) -> bool {
        self.0.another_writes_here(fence, holder, held)
    }
}
