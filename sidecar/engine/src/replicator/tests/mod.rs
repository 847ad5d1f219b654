//! Replicators on a store in memory and a paused clock.

mod budgets;
mod delays;
mod writers;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use base::clock::SystemClock;
use jiff::Timestamp;
use ltx::page_table::PageTable;
use replica::{FileId, roll_forward};
use rusqlite::Connection;
use store::{Backend, Fault, Memory, Operation, SharedStore, faulty};
use tempfile::TempDir;

use super::*;
use crate::capture::open_view;

/// A database, and its own way to the store.
struct Site {
    app: Connection,
    db: PathBuf,
    replica: Replica,
    down: Arc<AtomicBool>,
    _dir: TempDir,
}

impl Site {
    fn new(store: &SharedStore) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let db = dir.path().join("app.db");
        let app = Connection::open(&db).unwrap();
        app.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT randomblob(9) x")
            .unwrap();
        let down = Arc::new(AtomicBool::new(false));
        let is_down = down.clone();
        let store = faulty(store.clone(), move |_| {
            is_down.load(Ordering::SeqCst).then(Fault::lost_request)
        });
        Self { app, db, replica: Replica::new(store, ""), down, _dir: dir }
    }

    /// Another machine, with the database as it is now.
    fn fork(&self, store: &SharedStore) -> Self {
        let mut other = Self::new(store);
        let backup = rusqlite::backup::Backup::new(&self.app, &mut other.app).unwrap();
        backup.run_to_completion(100, Duration::ZERO, None).unwrap();
        drop(backup);
        other
    }

    /// It uploads only when asked.
    fn settings(&self) -> Settings {
        Settings {
            monitor_interval: Duration::ZERO,
            maintenance: None,
            ..Settings::new(self.db.clone())
        }
    }

    fn start(&self) -> Replicator {
        self.start_with(self.settings(), SystemClock::shared())
    }

    fn start_with(&self, settings: Settings, clock: SharedClock) -> Replicator {
        Replicator::start(settings, self.replica.clone(), clock, None)
    }

    async fn commit(&self, replicator: &Replicator) -> Result<Txid> {
        self.app.execute("INSERT INTO t VALUES (randomblob(9))", []).unwrap();
        Ok(replicator.sync().await?.txid)
    }

    /// Leaves an upload whose outcome the replicator does not know.
    async fn commit_in_an_outage(&self, replicator: &Replicator) {
        self.down.store(true, Ordering::SeqCst);
        self.commit(replicator).await.unwrap_err();
        self.down.store(false, Ordering::SeqCst);
    }

    async fn assert_is_at(&self, txid: Txid) {
        let expected = open_view(&self.db).unwrap().table().unwrap();
        let plan = self.replica.list().await.unwrap().plan(txid).unwrap();
        let mut found = PageTable::new(expected.page_size());
        roll_forward(&self.replica, &plan, &mut found).await.unwrap();
        assert_eq!(found, expected);
    }
}

fn memory() -> SharedStore {
    Memory::new(SystemClock::shared(), Backend::S3)
}
