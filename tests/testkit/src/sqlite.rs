//! An application that writes to a database, and comparisons of what comes back.
//!
//! Closing any descriptor of a database drops every POSIX lock that the process has on it, SQLite's
//! too. So never read or copy a database with `std::fs` while an `App` has it open: use `copy` and
//! `image`, which do it in a child process.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, Params, params};

use crate::PATIENCE;

/// About what one swamp command writes.
pub const ROWS_PER_COMMIT: usize = 12;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS records(id INTEGER PRIMARY KEY, key TEXT NOT NULL, body TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS records_by_key ON records(key);
    CREATE TABLE IF NOT EXISTS notes(id INTEGER PRIMARY KEY, body TEXT NOT NULL);";

/// A connection that stays open, in WAL mode and with SQLite's automatic checkpoint on.
pub struct App {
    pub path: PathBuf,
    pub connection: Connection,
    random: fastrand::Rng,
}

impl App {
    /// Opens the database, creating it and its two tables if need be.
    pub fn open(path: impl AsRef<Path>) -> Self {
        Self::open_with(path, "")
    }

    /// The same, after `pragmas` such as `PRAGMA page_size = 512`.
    pub fn open_with(path: impl AsRef<Path>, pragmas: &str) -> Self {
        let path = path.as_ref().to_owned();
        fs::create_dir_all(path.parent().expect("a folder")).expect("the database's folder");
        let connection = Connection::open(&path).expect("the database opens");
        connection.busy_timeout(PATIENCE).expect("a busy timeout");
        let app = Self { path, connection, random: fastrand::Rng::new() };
        app.execute(&format!(
            "{pragmas}; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {SCHEMA}"
        ));
        app
    }

    /// Makes the rows repeatable.
    pub fn seeded(self, seed: u64) -> Self {
        Self { random: fastrand::Rng::with_seed(seed), ..self }
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.connection.execute_batch(sql).expect(sql);
    }

    /// The first column of the first row.
    #[track_caller]
    pub fn number(&self, sql: &str) -> i64 {
        self.connection.query_row(sql, [], |row| row.get(0)).expect(sql)
    }

    /// One commit of the benchmark's shape.
    pub fn commit(&mut self) {
        self.insert(ROWS_PER_COMMIT);
    }

    /// One commit of `count` new records, each about 1 KB.
    pub fn insert(&mut self, count: usize) {
        self.transaction(|app| app.add_records(count));
    }

    /// One commit that adds to both tables and rewrites old rows of both. Inserts alone hide lost pages.
    pub fn step(&mut self) {
        self.transaction(|app| {
            app.add_records(ROWS_PER_COMMIT);
            let note = row(&mut app.random);
            app.run("INSERT INTO notes(body) VALUES (?)", [note]);
            app.rewrite("records", 5);
            app.rewrite("notes", 2);
        });
    }

    /// One commit that rewrites `count` records at random.
    pub fn update(&mut self, count: usize) {
        self.transaction(|app| app.rewrite("records", count));
    }

    /// Inserts records until the database has at least `bytes`.
    pub fn grow_to(&mut self, bytes: u64) {
        while let Some(missing @ 1..) = bytes.checked_sub(self.size()) {
            self.insert((missing / 1500).clamp(1, 20_000) as usize);
        }
    }

    /// The size of the database as of its last commit.
    pub fn size(&self) -> u64 {
        (self.number("PRAGMA page_count") * self.number("PRAGMA page_size")).cast_unsigned()
    }

    /// `mode` is PASSIVE, FULL, RESTART or TRUNCATE. Does not wait for readers; false if one was in the way.
    pub fn checkpoint(&self, mode: &str) -> bool {
        let timeout = self.number("PRAGMA busy_timeout");
        self.execute("PRAGMA busy_timeout = 0");
        let busy = self.number(&format!("PRAGMA wal_checkpoint({mode})"));
        self.execute(&format!("PRAGMA busy_timeout = {timeout}"));
        busy == 0
    }

    fn transaction(&mut self, work: impl FnOnce(&mut Self)) {
        self.execute("BEGIN IMMEDIATE");
        work(self);
        self.execute("COMMIT");
    }

    fn add_records(&mut self, count: usize) {
        for _ in 0..count {
            let (key, body) = (format!("data/{:016x}", self.random.u64(..)), row(&mut self.random));
            self.run("INSERT INTO records(key, body) VALUES (?, ?)", [key, body]);
        }
    }

    fn rewrite(&mut self, table: &str, count: usize) {
        let highest = self.number(&format!("SELECT coalesce(max(id), 1) FROM {table}"));
        let sql = format!(
            "UPDATE {table} SET body = ? WHERE id = (SELECT min(id) FROM {table} WHERE id >= ?)"
        );
        for _ in 0..count {
            let (body, id) = (row(&mut self.random), self.random.i64(1..=highest));
            self.run(&sql, params![body, id]);
        }
    }

    fn run(&self, sql: &str, values: impl Params) {
        self.connection
            .prepare_cached(sql)
            .and_then(|mut statement| statement.execute(values))
            .expect(sql);
    }
}

/// About 1 KB of JSON, half of it hex digests.
pub fn row(random: &mut fastrand::Rng) -> String {
    let operation = |version| {
        let digest = format!("{:032x}{:032x}", random.u128(..), random.u128(..));
        format!(r#"{{"kind":"put","key":"data/model/result/{version}/raw","sha256":"{digest}"}}"#)
    };
    format!(
        r#"{{"intent":"data.append","ops":[{}]}}"#,
        (1..=8).map(operation).collect::<Vec<_>>().join(",")
    )
}

/// Every table's rows, and the schema under `sqlite_schema`.
pub type Rows = BTreeMap<String, Vec<Vec<Value>>>;

/// The rows of one committed state. Safe beside an open connection.
#[track_caller]
pub fn rows(db: impl AsRef<Path>) -> Rows {
    let connection = open_existing(db.as_ref());
    connection.execute_batch("BEGIN").expect("a read transaction");
    let mut rows = Rows::new();
    for name in select(&connection, "SELECT name FROM sqlite_schema WHERE type = 'table'").concat()
    {
        let Value::Text(name) = name else { panic!("a table called {name:?}") };
        let all = select(
            &connection,
            &format!("SELECT * FROM \"{}\" NOT INDEXED", name.replace('"', "\"\"")),
        );
        rows.insert(name, all);
    }
    rows.insert(
        "sqlite_schema".into(),
        select(&connection, "SELECT name, sql FROM sqlite_schema ORDER BY name"),
    );
    rows
}

/// The rows of one query on an existing database.
#[track_caller]
pub fn query(db: impl AsRef<Path>, sql: &str) -> Vec<Vec<Value>> {
    select(&open_existing(db.as_ref()), sql)
}

/// `restored` passes `integrity_check` and has the rows of `source`.
#[track_caller]
pub fn assert_same_rows(source: impl AsRef<Path>, restored: impl AsRef<Path>) {
    assert_rows(&rows(source), restored);
}

/// The same, against rows that were read earlier.
#[track_caller]
pub fn assert_rows(expected: &Rows, restored: impl AsRef<Path>) {
    assert_eq!(query(&restored, "PRAGMA integrity_check"), [[Value::Text("ok".into())]]);
    let found = rows(restored);
    assert_eq!(
        found.keys().collect::<Vec<_>>(),
        expected.keys().collect::<Vec<_>>(),
        "the tables differ"
    );
    for (table, expected) in expected {
        let found = &found[table];
        assert_eq!(found.len(), expected.len(), "the number of rows in {table} differs");
        let difference = found.iter().zip(expected).find(|(found, expected)| found != expected);
        assert!(
            difference.is_none(),
            "a row of {table} differs; found, then expected: {difference:?}"
        );
    }
}

/// Both databases, each with its WAL applied, have the same bytes. Nobody may be writing.
#[track_caller]
pub fn assert_same_bytes(source: impl AsRef<Path>, restored: impl AsRef<Path>) {
    let dir = tempfile::tempdir().expect("a temporary folder");
    let [expected, found] = ["source", "restored"].map(|name| dir.path().join(name));
    write_image(source.as_ref(), &expected);
    write_image(restored.as_ref(), &found);
    let cmp = Command::new("cmp").arg(expected).arg(found).output().expect("cmp runs");
    assert!(
        cmp.status.success(),
        "{}",
        String::from_utf8_lossy(&[cmp.stdout, cmp.stderr].concat())
    );
}

/// The bytes that the database would have after a full checkpoint. Nobody may be writing.
#[track_caller]
pub fn image(db: impl AsRef<Path>) -> Vec<u8> {
    let dir = tempfile::tempdir().expect("a temporary folder");
    let scratch = dir.path().join("image");
    write_image(db.as_ref(), &scratch);
    fs::read(scratch).expect("the image")
}

#[track_caller]
fn write_image(db: &Path, to: &Path) {
    let (wal, wal_copy) = (companion(db, "-wal"), companion(to, "-wal"));
    // The WAL first: if a checkpoint runs in between, the file only gains what this WAL holds.
    // It may also vanish, when the last connection closes.
    let has_frames =
        try_copy(&wal, &wal_copy) && fs::metadata(&wal_copy).is_ok_and(|wal| wal.len() > 0);
    copy(db, to);
    if has_frames {
        query(to, "PRAGMA user_version");
        assert!(!wal_copy.exists(), "closing the copy checkpoints it");
    }
}

/// Copies one file without opening it in this process.
#[track_caller]
pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    assert!(try_copy(from.as_ref(), to.as_ref()), "cannot copy {}", from.as_ref().display());
}

/// The path of the database's `-wal`, `-shm` or `-journal`.
pub fn companion(db: impl AsRef<Path>, suffix: &str) -> PathBuf {
    let mut path = db.as_ref().as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

fn try_copy(from: &Path, to: &Path) -> bool {
    Command::new("cp").arg(from).arg(to).output().expect("cp runs").status.success()
}

#[track_caller]
fn open_existing(db: &Path) -> Connection {
    let connection = Connection::open_with_flags(db, OpenFlags::SQLITE_OPEN_READ_WRITE)
        .expect("the database exists");
    connection.busy_timeout(PATIENCE).expect("a busy timeout");
    connection
}

#[track_caller]
fn select(connection: &Connection, sql: &str) -> Vec<Vec<Value>> {
    let mut statement = connection.prepare(sql).expect(sql);
    let columns = statement.column_count();
    let rows = statement.query_map([], |row| (0..columns).map(|column| row.get(column)).collect());
    rows.and_then(Iterator::collect).expect(sql)
}
