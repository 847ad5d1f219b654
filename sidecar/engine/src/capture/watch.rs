//! Waking on a write to a WAL. One watcher, with one thread, serves the whole process.
//!
//! Events only make us quick: where they are missing, the monitor interval finds the change. That
//! is so on macOS, where FSEvents reports a write only when the file is closed.
//!
//! The thread rests before each run of events, and the kernel meanwhile merges a file's consecutive
//! events into one. A transaction writes twice for each page, and every write that woke us would
//! slow it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use base::mutex::lock;
use notify::{Config, Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

const REST: Duration = Duration::from_millis(1);
/// Waking costs more than uploading a small commit does, so the databases of a busy process share it.
const CROWDED_REST: Duration = Duration::from_millis(60);
/// Writes to two files closer together than this make a crowd.
const CROWD_GAP: Duration = Duration::from_millis(30);
/// A rest is this many times as long as the run of events that follows it.
const REST_TO_WORK: u32 = 10;

static SLEEPERS: Mutex<BTreeMap<PathBuf, Arc<Notify>>> = Mutex::new(BTreeMap::new());
/// How many wait for the thread to start or end a watch. It does not rest while any do.
static CALLERS: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

static WATCHER: LazyLock<notify::Result<Mutex<RecommendedWatcher>>> = LazyLock::new(|| {
    let mut rhythm = Rhythm::default();
    let wake = move |event: notify::Result<Event>| {
        for path in event.into_iter().flat_map(|event| event.paths) {
            if let Some(rest) = rhythm.rest_before(&path, Instant::now()) {
                drop(CALLERS.1.wait_timeout_while(lock(&CALLERS.0), rest, |callers| *callers == 0));
                rhythm.rested(rest, Instant::now());
            }
            lock(&SLEEPERS).get(&path).inspect(|sleeper| sleeper.notify_one());
        }
    };
    RecommendedWatcher::new(wake, Config::default().with_event_kinds(EventKindMask::CORE))
        .map(Mutex::new)
});

#[derive(Default)]
struct Rhythm {
    /// The last event's file, and when it was passed on.
    last: Option<(PathBuf, Instant)>,
    working_until: Option<Instant>,
}

impl Rhythm {
    fn rest_before(&mut self, file: &Path, now: Instant) -> Option<Duration> {
        let last = self.last.replace((file.to_owned(), now));
        let crowded = last.is_some_and(|(last, at)| last != file && now - at < CROWD_GAP);
        (Some(now) > self.working_until).then_some(if crowded { CROWDED_REST } else { REST })
    }

    fn rested(&mut self, rest: Duration, now: Instant) {
        self.working_until = Some(now + rest / REST_TO_WORK);
        self.last.iter_mut().for_each(|(_, at)| *at = now);
    }
}

fn ask(request: impl FnOnce(&mut RecommendedWatcher) -> notify::Result<()>) -> Result<(), String> {
    let watcher = WATCHER.as_ref().map_err(ToString::to_string)?;
    *lock(&CALLERS.0) += 1;
    CALLERS.1.notify_one();
    let answer = request(&mut lock(watcher));
    *lock(&CALLERS.0) -= 1;
    answer.map_err(|error| error.to_string())
}

/// Notifies of writes to one file until it is dropped.
pub struct Watch(PathBuf);

impl Watch {
    pub fn start(file: &Path, wake: Arc<Notify>) -> Self {
        lock(&SLEEPERS).insert(file.to_owned(), wake);
        if let Err(error) = ask(|watcher| watcher.watch(file, RecursiveMode::NonRecursive)) {
            tracing::debug!(path = %file.display(), error, "no file events; changes are found at the monitor interval");
        }
        Self(file.to_owned())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        lock(&SLEEPERS).remove(&self.0);
        // A deleted file has already lost its watch.
        let _ = ask(|watcher| watcher.unwatch(&self.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_crowd_of_files_gets_the_long_rest() {
        let (mut rhythm, start) = (Rhythm::default(), Instant::now());
        let events =
            [("a", 0), ("a", 5), ("b", 500), ("c", 510), ("a", 571), ("b", 590), ("c", 900)];
        let rests = events.map(|(file, millis)| {
            let now = start + Duration::from_millis(millis);
            let rest = rhythm.rest_before(Path::new(file), now);
            rest.inspect(|&rest| rhythm.rested(rest, now + rest)).map(|rest| rest.as_millis())
        });
        assert_eq!(rests, [Some(1), Some(1), Some(1), Some(60), None, Some(60), Some(1)]);
    }
}
