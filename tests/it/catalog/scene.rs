//! An application, its database and a replica: what most of these tests start from.

use std::fs;
use std::path::PathBuf;
use std::thread;

use crate::support::*;

/// Compaction, and the cleanup of level 0, within seconds.
pub const QUICK_CLEANUP: &str =
    "levels: [{interval: 500ms}]\nl0-retention: 1s\nl0-retention-check-interval: 200ms";

pub struct Scene {
    pub app: App,
    pub replica: Backend,
    pub sandbox: Sandbox,
}

impl Scene {
    pub fn new(kind: Kind) -> Self {
        Self::with_pragmas(kind, "")
    }

    pub fn with_pragmas(kind: Kind, pragmas: &str) -> Self {
        let sandbox = Sandbox::new();
        let mut app = App::open_with(sandbox.path("app/app.db"), pragmas);
        app.grow_to(400_000);
        Self { app, replica: sandbox.backend(kind), sandbox }
    }

    /// The same, with every request of the product going through the proxy.
    pub fn proxied(kind: Kind) -> (Self, Proxy) {
        let scene = Self::new(kind);
        let (proxy, replica) = scene.replica.proxied();
        (Self { replica, ..scene }, proxy)
    }

    #[track_caller]
    pub fn start(&self, settings: &str) -> Replicator {
        self.sandbox.replicate(Tool::Ours, &self.app.path, &self.replica, settings)
    }

    /// `count` commits, each acknowledged. Returns the last TXID.
    #[track_caller]
    pub fn steps(&mut self, replicator: &Replicator, count: usize) -> u64 {
        let mut txid = 0;
        for _ in 0..count {
            self.app.step();
            txid = replicator.ack();
        }
        txid
    }

    pub fn restore(&self) -> PathBuf {
        self.sandbox.restore(Tool::Ours, &self.replica, &[])
    }

    /// A fresh restore has the bytes of the live database, and is sound.
    #[track_caller]
    pub fn assert_equal(&self) {
        let restored = self.restore();
        assert_same_bytes(&self.app.path, &restored);
        assert_same_rows(&self.app.path, &restored);
    }

    pub fn wal(&self) -> PathBuf {
        sqlite::companion(&self.app.path, "-wal")
    }

    pub fn wal_bytes(&self) -> u64 {
        fs::metadata(self.wal()).map_or(0, |wal| wal.len())
    }

    pub fn state_dir(&self) -> PathBuf {
        self.app.path.with_file_name(".app.db-litestream")
    }

    /// Closes the application's connection while `work` runs.
    pub fn while_closed(&mut self, work: impl FnOnce(&Sandbox)) {
        self.app.connection = rusqlite::Connection::open_in_memory().unwrap();
        work(&self.sandbox);
        self.app = App::open(&self.app.path);
    }

    /// Keeps stepping until retention has removed the level 0 file of `txid`.
    #[track_caller]
    pub fn step_past_cleanup_of(&mut self, replicator: &Replicator, txid: u64) {
        wait_until("the cleanup of level 0", || {
            self.steps(replicator, 1);
            thread::sleep(std::time::Duration::from_millis(100));
            self.replica.ltx_keys(0).iter().all(|key| last_txid(key) > txid)
        });
    }
}

/// The highest TXID in an LTX file, from its key.
pub fn last_txid(key: &str) -> u64 {
    let (_, last) = key.trim_end_matches(".ltx").rsplit_once('-').expect("the key of an LTX file");
    u64::from_str_radix(last, 16).expect("a TXID")
}

/// The first acknowledgement after a fault has ended. A request may still meet the failing attempt.
#[track_caller]
pub fn recovers(replicator: &Replicator) -> u64 {
    wait_for("acknowledgements to resume", || replicator.try_ack(30).ok())
}

/// Waits for a warning or an error that has `words`.
#[track_caller]
pub fn assert_warns(daemon: &Daemon, words: &str) {
    let is_loud = |line: &&str| line.contains("level=WARN") || line.contains("level=ERROR");
    wait_until(&format!("a warning with {words:?}"), || {
        daemon.log().lines().filter(is_loud).any(|line| line.contains(words))
    });
}

/// What `list` says of the replicator's database.
pub fn listed(replicator: &Replicator) -> serde_json::Value {
    replicator.control.get("/list").ok().json()["databases"][0].clone()
}

/// Status does not call it healthy, and gives the lag and `cause`.
#[track_caller]
pub fn assert_shows_stall(replicator: &Replicator, cause: &str) {
    wait_until(&format!("{cause:?} in the list of databases"), || {
        listed(replicator).to_string().contains(cause)
    });
    let listed = listed(replicator);
    assert!(
        listed["status"] == "stalled" && listed["stall"].to_string().contains("lag"),
        "{listed}"
    );
}

/// Runs cases that mostly wait side by side. A failure names its case.
pub fn side_by_side<T: std::fmt::Debug + Send>(
    cases: impl IntoIterator<Item = T>,
    test: impl Fn(T) + Sync,
) {
    thread::scope(|scope| {
        for case in cases {
            thread::Builder::new()
                .name(format!("{case:?}"))
                .spawn_scoped(scope, || test(case))
                .unwrap();
        }
    });
}
