//! Real Litestream 0.3.13, writing one database to folders.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::{App, Backend, Cmd, Daemon, Sandbox, peers, sqlite, wait_until};

/// It restarts the WAL, and so begins an index, once that has this many frames.
pub const FRAMES_OF_AN_INDEX: usize = 60;

pub fn command(sandbox: &Sandbox) -> Cmd {
    sandbox.command(peers::litestream03())
}

/// A config in its words, for a list of `replicas` in YAML's flow style.
pub fn config(db: &Path, replicas: &str) -> String {
    format!(
        "dbs:\n  - path: {db:?}\n    monitor-interval: 10ms\n    checkpoint-interval: 1000h\n    \
         min-checkpoint-page-count: {FRAMES_OF_AN_INDEX}\n    replicas: [{replicas}]\n"
    )
}

/// An item of `replicas` for a folder or an S3 bucket, with `more` keys.
pub fn replica(backend: &Backend, more: &str) -> String {
    let place = match backend.kind {
        crate::Kind::Folder => format!("path: {:?}", backend.folder()),
        _ => format!(
            "type: s3, bucket: {}, path: {:?}, endpoint: {:?}, region: {}, force-path-style: true",
            backend.bucket,
            backend.prefix,
            backend.endpoint(),
            crate::REGION
        ),
    };
    format!("{{{place}, sync-interval: 10ms, {more}}}")
}

/// A running `replicate`.
pub struct Writer<'a> {
    sandbox: &'a Sandbox,
    config: &'a Path,
    daemon: RefCell<Daemon>,
}

impl<'a> Writer<'a> {
    /// Returns once the replica has the database.
    pub fn start(sandbox: &'a Sandbox, config: &'a Path, app: &App) -> Self {
        let daemon = spawn(sandbox, config);
        daemon.wait_for_log("snapshot written");
        let writer = Self { sandbox, config, daemon: daemon.into() };
        writer.wait_for(app, &[]);
        writer
    }

    /// It now and then overlooks a commit until the next, so it is restarted if the wait is long.
    /// That ends no generation while the application keeps the WAL.
    pub fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let (mut since, mut patience) = (Instant::now(), Duration::from_secs(2));
        wait_until(what, || {
            let is_met = holds();
            if !is_met && since.elapsed() > patience {
                self.daemon.borrow_mut().stop();
                self.daemon.replace(spawn(self.sandbox, self.config));
                (since, patience) = (Instant::now(), patience * 2);
            }
            is_met
        });
    }

    /// Waits until its own `restore` with these `flags` gives the application's rows.
    pub fn wait_for(&self, app: &App, flags: &[&str]) {
        self.wait_until("Litestream 0.3 to upload the commits", || {
            let output = self.sandbox.fresh_path(".db");
            let restore = command(self.sandbox).args(["restore", "-config"]).arg(self.config);
            let run = restore.args(flags).arg("-o").arg(&output).arg(&app.path).run();
            let is_current =
                run.code() == Some(0) && sqlite::rows(&output) == sqlite::rows(&app.path);
            let _ = std::fs::remove_file(output);
            is_current
        });
    }

    /// Makes a commit, and waits until it is uploaded.
    pub fn after(&self, app: &mut App, commit: impl FnOnce(&mut App)) {
        commit(app);
        self.wait_for(app, &[]);
    }

    /// Makes a commit that fills the WAL, and waits until the next index has been uploaded.
    pub fn end_index(&self, app: &mut App, replica: &Backend, commit: impl FnOnce(&mut App)) {
        let indexes = || segments(replica).into_keys().collect::<Vec<_>>();
        let before = indexes();
        commit(app);
        self.wait_until("another index", || indexes() != before);
        self.wait_for(app, &[]);
    }

    pub fn stop(self) {
        self.daemon.into_inner().stop();
    }
}

fn spawn(sandbox: &Sandbox, config: &Path) -> Daemon {
    command(sandbox).args(["replicate", "-config"]).arg(config).spawn()
}

/// The keys of the segments in order, by the key up to their index.
pub fn segments(replica: &Backend) -> BTreeMap<String, Vec<String>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for key in replica.keys().into_iter().filter(|key| key.ends_with(".wal.lz4")) {
        let index = key.rsplit_once('_').expect("it has an offset").0.to_owned();
        found.entry(index).or_default().push(key);
    }
    found
}
