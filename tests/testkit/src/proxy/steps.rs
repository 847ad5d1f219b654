//! A clock for the proxy that stands still while anything computes, so that counting round trips
//! gives the same number on any machine.
//!
//! It advances by one step when a request is waiting and every thread of the proxy and of its
//! clients is asleep. Linux shows that in `/proc`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

/// The length of a round trip on this clock.
pub const STEP: Duration = Duration::from_secs(1);
/// A client that polls for something sleeps less than this.
const QUIET: Duration = Duration::from_millis(25);
const BETWEEN_LOOKS: Duration = Duration::from_millis(3);

pub(super) struct Steps {
    state: Mutex<State>,
    advanced: Condvar,
}

struct State {
    now: Instant,
    waiting: usize,
    with_server: usize,
    is_stopped: bool,
}

/// The clock stands still while this lives.
pub(super) struct WithServer(Arc<Steps>);

impl Steps {
    /// The proxy's threads are named `proxy`, and each client has `clients` in its command line.
    pub fn start(proxy: String, clients: String) -> Arc<Self> {
        let state = State { now: Instant::now(), waiting: 0, with_server: 0, is_stopped: false };
        let steps = Arc::new(Self { state: Mutex::new(state), advanced: Condvar::new() });
        let ticking = steps.clone();
        thread::spawn(move || ticking.run(&proxy, &clients));
        steps
    }

    /// Ends every wait.
    pub fn stop(&self) {
        self.state().is_stopped = true;
        self.advanced.notify_all();
    }

    pub fn now(&self) -> Instant {
        self.state().now
    }

    pub fn sleep_until(&self, end: Instant) {
        let mut state = self.state();
        state.waiting += 1;
        state = self.advanced.wait_while(state, |it| it.now < end && !it.is_stopped).unwrap();
        state.waiting -= 1;
    }

    pub fn with_server(self: Arc<Self>) -> WithServer {
        self.state().with_server += 1;
        WithServer(self)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn run(&self, proxy: &str, clients: &str) {
        let mut quiet_since = None;
        while !self.state().is_stopped {
            sleep(BETWEEN_LOOKS);
            let is_awaited = {
                let state = self.state();
                state.waiting > 0 && state.with_server == 0
            };
            let looked = Instant::now();
            if !is_awaited || !all_sleep(proxy, clients) {
                quiet_since = None;
            } else if looked - *quiet_since.get_or_insert(looked) >= QUIET {
                quiet_since = None;
                self.state().now += STEP;
                self.advanced.notify_all();
            }
        }
    }
}

impl Drop for WithServer {
    fn drop(&mut self) {
        self.0.state().with_server -= 1;
    }
}

fn all_sleep(proxy: &str, clients: &str) -> bool {
    let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
    let threads = |process: &Path| children(&process.join("task")).map(|it| read(it.join("stat")));
    let ours = threads(Path::new("/proc/self")).filter(|it| it.contains(&format!("({proxy})")));
    let is_client = |process: &PathBuf| read(process.join("cmdline")).contains(clients);
    let theirs = children(Path::new("/proc")).filter(is_client).flat_map(|it| threads(&it));
    // Running, or waiting for the disk.
    let is_awake =
        |stat: String| stat.rsplit_once(") ").is_some_and(|it| it.1.starts_with(['R', 'D']));
    !ours.chain(theirs).any(is_awake)
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
