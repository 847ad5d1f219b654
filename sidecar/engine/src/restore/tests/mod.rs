//! Real SQLite databases, and a replica in memory.

mod catching_up;
mod installing;
mod keeping;
mod routes;
mod seeding;
mod verifying;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base::clock::SystemClock;
use replica::FileInfo;
use replica::fixture::{History, txid};
use replica::point::plan;
use rusqlite::Connection;
use store::{Fault, Operation, faulty};
use tempfile::TempDir;

use super::*;
use crate::capture::open_view;
use crate::follow::{follow, position_file};
use crate::verify::{Check, Report, Verdict, verify};

struct World {
    app: Connection,
    history: History,
    files: Vec<FileInfo>,
    clock: SharedClock,
    dir: TempDir,
}

impl World {
    /// TXID 1 has about `kilobytes` of rows that do not compress.
    async fn new(kilobytes: u32) -> Self {
        Self::with_page_size(kilobytes, 4096).await
    }

    async fn with_page_size(kilobytes: u32, page_size: u32) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let app = Connection::open(dir.path().join("source.db")).unwrap();
        let (history, clock) = (History::new(page_size), SystemClock::shared());
        let mut world = Self { app, history, files: Vec::new(), clock, dir };
        world
            .commit(&format!(
                "PRAGMA page_size = {page_size}; PRAGMA journal_mode = wal; PRAGMA synchronous = off;
                 CREATE TABLE t (id INTEGER PRIMARY KEY, v);
                 INSERT INTO t WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {kilobytes})
                   SELECT i, randomblob(990) FROM n"
            ))
            .await;
        world
    }

    async fn commit(&mut self, sql: &str) {
        self.app.execute_batch(sql).unwrap();
        self.files.push(self.history.push(bytes(&self.path("source.db"))).await);
    }

    /// Each rewrites another page, and none touches page 1.
    async fn steps(&mut self, count: usize) {
        for _ in 0..count {
            let id = self.files.len() * 4;
            self.commit(&format!("UPDATE t SET v = randomblob(990) WHERE id = {id}")).await;
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn copy(&self) -> PathBuf {
        self.path("copy.db")
    }

    fn latest(&self) -> &[u8] {
        self.history.states.last().unwrap()
    }

    async fn prepare(&self, target: Target) -> Result<Prepared> {
        let request = Request { target, ..Request::new(self.copy()) };
        prepare(&self.history.replica, request, &self.clock).await
    }

    /// Whether the old copy was kept, as one that may have commits of its own is.
    async fn install(&self, prepared: Prepared) -> Result<bool> {
        let is_altered = prepared.existing() == Existing::Altered;
        let keep = if is_altered { Keep::Always } else { Keep::IfChanged };
        Ok(prepared.install(keep).await?.kept.is_some())
    }

    /// As `restore -force`.
    async fn force(&self, db: &Path) -> Result<Restored> {
        prepare(&self.history.replica, Request::new(db), &self.clock).await?.overwrite().await
    }

    fn kept(&self) -> Option<PathBuf> {
        kept_copies(&self.copy()).pop()
    }

    /// What the copy was, and how many bytes it took to bring it up to date.
    async fn restore(&self) -> (Existing, u64) {
        let prepared = self.prepare(Target::Latest).await.unwrap();
        let seen = (prepared.existing(), prepared.reached().bytes);
        self.install(prepared).await.unwrap();
        seen
    }

    /// Every byte but the header fields that SQLite moves on when it installs.
    #[track_caller]
    fn assert_current(&self) {
        let (copy, latest) = (bytes(&self.copy()), self.latest());
        assert!(copy[100..] == latest[100..] && copy[44..92] == latest[44..92]);
        assert_eq!(self.leftovers(), 0);
    }

    fn leftovers(&self) -> usize {
        let names = std::fs::read_dir(self.dir.path()).unwrap().map(|it| it.unwrap().file_name());
        names.filter(|name| name.to_string_lossy().contains("restore")).count()
    }
}

fn bytes(db: &Path) -> Vec<u8> {
    let view = open_view(db).unwrap();
    view.read(&view.pages().pages(view.page_size()).collect::<Vec<_>>()).unwrap()
}

fn number(connection: &Connection, sql: &str) -> i64 {
    connection.query_row(sql, [], |row| row.get(0)).unwrap()
}

fn rows(connection: &Connection) -> i64 {
    number(connection, "SELECT count(*) FROM t")
}

fn execute(db: &Path, sql: &str) {
    Connection::open(db).unwrap().execute_batch(sql).unwrap();
}
