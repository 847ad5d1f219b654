//! Following a directory as databases come and go.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::blocking;
use base::mutex::lock;
use base::{Context, Result};
use futures::future::join_all;
use notify::{Event, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use crate::config::{Directory, real_path};
use crate::daemon::Daemon;
use crate::recovery::Deletions;

/// Lets a new database get its header, and a burst of events end.
const SETTLING_TIME: Duration = Duration::from_millis(250);
/// A whole scan finds what no event reported, as on a network file system.
const SCAN_INTERVAL: Duration = Duration::from_secs(60);
/// With no events to go by, as when a limit of inotify is reached.
const SCAN_INTERVAL_WITHOUT_EVENTS: Duration = Duration::from_secs(2);

pub struct Watch {
    daemon: Daemon,
    directory: Arc<Directory>,
    deletions: Deletions,
    /// The databases already added or refused, which later scans skip.
    known: BTreeSet<PathBuf>,
    has_scanned: bool,
    changes: Arc<Changes>,
    _watcher: Option<RecommendedWatcher>,
}

#[derive(Default)]
struct Changes {
    paths: Mutex<BTreeSet<PathBuf>>,
    arrived: Notify,
    events_failed: AtomicBool,
}

impl Changes {
    fn add(&self, path: PathBuf) {
        lock(&self.paths).insert(path);
        self.arrived.notify_one();
    }

    fn note_failure(&self, dir: &Path, error: notify::Error) {
        if !self.events_failed.swap(true, Ordering::Relaxed) {
            let hint = "on Linux, raise fs.inotify.max_user_instances and max_user_watches";
            warn!(dir = %dir.display(), %error, hint, "cannot watch directory; scanning it instead");
        }
        self.add(dir.into());
    }
}

impl Watch {
    pub fn new(directory: Directory, daemon: &Daemon, deletions: Deletions) -> Result<Self> {
        let changes = Arc::new(Changes::default());
        changes.add(directory.dir.clone());
        let dir = &directory.dir;
        dir.read_dir().during(|| format!("watch directory {}", dir.display()))?;
        let watcher = subscribe(&directory, changes.clone());
        let watcher = watcher.map_err(|error| changes.note_failure(dir, error)).ok();
        let (daemon, directory) = (daemon.clone(), Arc::new(directory));
        Ok(Self {
            daemon,
            directory,
            deletions,
            known: BTreeSet::new(),
            has_scanned: false,
            changes,
            _watcher: watcher,
        })
    }

    /// Ends with a whole scan, so that a database made in the last moment is not missed.
    pub async fn run(mut self, closing: CancellationToken) {
        let (mut scanned, mut is_last) = (Instant::now(), false);
        while !is_last {
            let events_failed = self.changes.events_failed.load(Ordering::Relaxed);
            let interval = if events_failed { SCAN_INTERVAL_WITHOUT_EVENTS } else { SCAN_INTERVAL };
            tokio::select! {
                biased;
                () = closing.cancelled() => {
                    is_last = true;
                    self.changes.add(self.directory.dir.clone());
                }
                () = sleep_until(scanned + interval) => {
                    scanned = Instant::now();
                    self.changes.add(self.directory.dir.clone());
                }
                () = self.changes.arrived.notified() => sleep(SETTLING_TIME).await,
            }
            self.catch_up().await;
            self.daemon.launch_queued();
        }
    }

    /// Queues or removes the databases whose paths changed. Deleted ones go first, since a rename also adds one.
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
                Ok(None) => continue,
                Ok(Some(member)) => {
                    self.deletions.track(&self.directory.dir, member, !self.has_scanned)
                }
                Err(error) => error!(path = %path.display(), %error, "cannot replicate database"),
            }
            self.known.insert(path);
        }
        self.has_scanned = true;
    }

    async fn forget(&self, path: &Path) {
        match self.daemon.remove(path, self.daemon.final_sync.timeout).await {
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
        Ok(_) => changes.add(dir.clone()),
        Err(error) => changes.note_failure(&dir, error),
    };
    let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
    let mut watcher = RecommendedWatcher::new(on_event, config)?;
    let recursive = directory.recursive;
    let mode = if recursive { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive };
    watcher.watch(&watched, mode)?;
    Ok(watcher)
}
