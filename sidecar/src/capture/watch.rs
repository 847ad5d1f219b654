//! Waking on a write to a WAL. One watcher, with one thread, serves the whole process.
//!
//! Events only make us quick: where they are missing, the monitor interval finds the change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use notify::{Config, Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

use crate::mutex::lock;

static SLEEPERS: Mutex<BTreeMap<PathBuf, Arc<Notify>>> = Mutex::new(BTreeMap::new());

static WATCHER: LazyLock<notify::Result<Mutex<RecommendedWatcher>>> = LazyLock::new(|| {
    let wake = |event: notify::Result<Event>| {
        let sleepers = lock(&SLEEPERS);
        let paths = event.iter().flat_map(|event| &event.paths);
        paths.filter_map(|path| sleepers.get(path)).for_each(|sleeper| sleeper.notify_one());
    };
    RecommendedWatcher::new(wake, Config::default().with_event_kinds(EventKindMask::CORE))
        .map(Mutex::new)
});

/// Notifies of writes to one file until it is dropped.
pub struct Watch(PathBuf);

impl Watch {
    pub fn start(file: &Path, wake: Arc<Notify>) -> Self {
        lock(&SLEEPERS).insert(file.to_owned(), wake);
        let started = match &*WATCHER {
            Ok(watcher) => lock(watcher)
                .watch(file, RecursiveMode::NonRecursive)
                .map_err(|error| error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        if let Err(error) = started {
            tracing::debug!(path = %file.display(), error, "no file events; changes are found at the monitor interval");
        }
        Self(file.to_owned())
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        lock(&SLEEPERS).remove(&self.0);
        if let Ok(watcher) = &*WATCHER {
            // A deleted file has already lost its watch.
            let _ = lock(watcher).unwatch(&self.0);
        }
    }
}
