//! Following a directory as databases come and go.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::blocking;
use base::mutex::lock;
use base::{Error, Result};
use futures::future::join_all;
use notify::{Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::Daemon;
use crate::config::{Directory, real_path};

/// Lets a new database get its header, and a burst of events end.
const SETTLING_TIME: Duration = Duration::from_millis(250);
/// A whole scan finds what no event reported, as on a network file system.
const SCAN_INTERVAL: Duration = Duration::from_secs(60);

pub struct Watch {
    daemon: Daemon,
    directory: Arc<Directory>,
    /// The databases already added or refused, which later scans skip.
    known: BTreeSet<PathBuf>,
    changes: Arc<Changes>,
    _watcher: RecommendedWatcher,
}

#[derive(Default)]
struct Changes {
    paths: Mutex<BTreeSet<PathBuf>>,
    arrived: Notify,
}

impl Changes {
    fn add(&self, path: PathBuf) {
        lock(&self.paths).insert(path);
        self.arrived.notify_one();
    }
}

impl Watch {
    pub fn new(directory: Directory, daemon: &Daemon) -> Result<Self> {
        let changes = Arc::new(Changes::default());
        changes.add(directory.dir.clone());
        let watcher = subscribe(&directory, changes.clone()).map_err(|error| {
            Error::failed(error).during(format!("watch directory {}", directory.dir.display()))
        })?;
        let (daemon, directory) = (daemon.clone(), Arc::new(directory));
        Ok(Self { daemon, directory, known: BTreeSet::new(), changes, _watcher: watcher })
    }

    /// Ends with a whole scan, so that a database made in the last moment is not missed.
    pub async fn run(mut self, closing: CancellationToken) {
        let mut scans = tokio::time::interval(SCAN_INTERVAL);
        scans.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        scans.reset();
        let mut is_last = false;
        while !is_last {
            tokio::select! {
                biased;
                () = closing.cancelled() => {
                    is_last = true;
                    self.changes.add(self.directory.dir.clone());
                }
                _ = scans.tick() => self.changes.add(self.directory.dir.clone()),
                () = self.changes.arrived.notified() => tokio::time::sleep(SETTLING_TIME).await,
            }
            self.catch_up().await;
        }
    }

    /// Looks at every path that changed. Deleted ones go first, since a rename also adds one.
    pub async fn catch_up(&mut self) {
        let changed = std::mem::take(&mut *lock(&self.changes.paths));
        let is_changed = |path: &Path| path.ancestors().any(|above| changed.contains(above));
        let is_gone = |path: &PathBuf| is_changed(path) && matches!(path.try_exists(), Ok(false));
        let gone: Vec<_> = self.known.extract_if(.., is_gone).collect();
        join_all(gone.iter().map(|path| self.forget(path))).await;

        let directory = self.directory.clone();
        let scan = move || changed.iter().flat_map(|path| directory.scan(path)).collect::<Vec<_>>();
        for database in blocking(scan).await {
            let path = database.settings.db.clone();
            if self.known.contains(&path) {
                continue;
            }
            match self.daemon.add(database) {
                // Another path to the file is a member. If that goes away, this one takes over.
                Ok(false) => continue,
                Ok(true) => {}
                Err(error) => error!(path = %path.display(), %error, "cannot replicate database"),
            }
            self.known.insert(path);
        }
    }

    async fn forget(&self, path: &Path) {
        match self.daemon.remove(path, self.daemon.0.final_sync.timeout).await {
            Ok(_) => info!(path = %path.display(), "removed database from replication"),
            Err(error) => warn!(path = %path.display(), %error, "database went away"),
        }
    }
}

fn subscribe(directory: &Directory, changes: Arc<Changes>) -> notify::Result<RecommendedWatcher> {
    // Events name real paths on macOS, and the config may name a link.
    let (dir, real) = (directory.dir.clone(), real_path(&directory.dir));
    let watched = real.clone();
    let on_event = move |event: notify::Result<Event>| match event {
        Ok(event) if !event.need_rescan() => {
            let inside = event.paths.iter().filter_map(|path| path.strip_prefix(&real).ok());
            // A busy database writes its WAL all the time, which adds or removes no database.
            let news =
                inside.filter(|path| !path.as_os_str().as_encoded_bytes().ends_with(b"-wal"));
            news.for_each(|relative| changes.add(dir.join(relative)));
        }
        _ => changes.add(dir.clone()),
    };
    let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
    let mut watcher = RecommendedWatcher::new(on_event, config)?;
    let recursive = directory.recursive;
    let mode = if recursive { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive };
    watcher.watch(&watched, mode)?;
    Ok(watcher)
}
