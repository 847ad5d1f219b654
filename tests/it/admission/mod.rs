//! Which databases `replicate` takes on a replica that has a history, and what it does with the rest.

mod accidents;
mod consent;
mod ordinary;

use std::fs;
use std::path::PathBuf;

use rusqlite::Connection;

use crate::support::*;

const DB: &str = "a/app.db";
const OTHER: &str = "b/app.db";
const TABLES: &str = "CREATE TABLE orders(id INTEGER PRIMARY KEY, body); CREATE TABLE other(id INTEGER PRIMARY KEY, body);";

fn insert(table: &str, count: u32) -> String {
    format!(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
         INSERT INTO {table}(body) SELECT hex(randomblob(30)) FROM n;"
    )
}

/// A database of one page leaves other evidence than one of many.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Size {
    Tiny,
    Large,
}

struct Story {
    sandbox: Sandbox,
    replica: Backend,
    size: Size,
}

/// Tells the story for each size, starting from a database with three replicated commits.
fn for_each_size(tell: impl Fn(&Story)) {
    for size in [Size::Tiny, Size::Large] {
        println!("{size:?}");
        tell(&Story::new(size));
    }
}

impl Story {
    fn new(size: Size) -> Self {
        let story = Self::unreplicated(size);
        story.steps(DB, 3);
        story
    }

    fn unreplicated(size: Size) -> Self {
        let sandbox = Sandbox::new();
        Self { replica: sandbox.backend(Kind::Folder), sandbox, size }
    }

    fn path(&self, db: &str) -> PathBuf {
        self.sandbox.path(db)
    }

    /// Deleted content is zeroed, as many builds of SQLite do, which leaves the least evidence.
    fn sql(&self, db: &str, sql: &str) {
        let connection = Connection::open(self.path(db)).unwrap();
        connection.busy_timeout(PATIENCE).unwrap();
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON").unwrap();
        connection.execute_batch(sql).unwrap();
    }

    /// Every size has the table `notes(id, body)`, and adds a row to it.
    fn commit(&self, db: &str) {
        if self.size == Size::Tiny {
            let create = "CREATE TABLE IF NOT EXISTS notes(id INTEGER PRIMARY KEY, body)";
            return self.sql(
                db,
                &format!("{create}; INSERT INTO notes(body) VALUES (hex(randomblob(6)))"),
            );
        }
        let mut app = App::open(self.path(db));
        app.grow_to(200_000);
        app.step();
    }

    fn steps(&self, db: &str, count: usize) {
        for _ in 0..count {
            self.commit(db);
            self.once(db, &[]).assert_ok();
        }
    }

    fn once(&self, db: &str, flags: &[&str]) -> Output {
        self.sandbox
            .sidecar(["replicate", "-once"])
            .args(flags)
            .args([db, &self.replica.url()])
            .run()
    }

    fn start(&self, db: &str) -> Replicator {
        self.sandbox.replicate(Tool::Ours, db, &self.replica, "")
    }

    fn restore(&self, tool: Tool, db: &str, flags: &[&str]) {
        let command = self.sandbox.tool(tool, ["restore"]).args(flags).arg("-o").arg(self.path(db));
        command.arg(self.replica.url()).ok();
    }

    fn shell(&self, script: &str) {
        self.sandbox.command("sh").args(["-ec", script]).ok();
    }

    fn latest(&self) -> sqlite::Rows {
        sqlite::rows(self.sandbox.restore(Tool::Ours, &self.replica, &[]))
    }

    fn kept_copies(&self, db: &str) -> Vec<sqlite::Rows> {
        let files =
            fs::read_dir(self.path(db).parent().unwrap()).unwrap().map(|it| it.unwrap().path());
        files.filter(|path| engine::restore::is_kept_copy(path)).map(sqlite::rows).collect()
    }

    #[track_caller]
    fn assert_admitted(&self, db: &str) {
        let rows = sqlite::rows(self.path(db));
        self.once(db, &[]).assert_ok();
        assert!(sqlite::rows(self.path(db)) == rows, "the database was changed");
        assert!(self.latest() == rows, "the replica does not have the database's rows");
    }

    /// Twice, since a service manager starts it again.
    #[track_caller]
    fn assert_refused(&self, db: &str) {
        let (files, rows) = (self.replica.listing(), sqlite::rows(self.path(db)));
        for _ in 0..2 {
            let refusal = self.once(db, &[]);
            refusal.assert_code(1);
            for words in ["restore -force", "-allow-bury", "last changed at", "pages at TXID"] {
                refusal.assert_says(words);
            }
        }
        assert_eq!(self.replica.listing(), files);
        assert!(sqlite::rows(self.path(db)) == rows, "the database was changed");
    }

    #[track_caller]
    fn assert_caught_up(&self, db: &str) {
        let latest = self.latest();
        self.once(db, &[]).assert_ok().assert_says("has been caught up");
        assert!(sqlite::rows(self.path(db)) == latest, "the database is not the latest state");
        assert!(self.latest() == latest, "the replica has changed");
        self.commit(db);
        self.assert_admitted(db);
    }
}
