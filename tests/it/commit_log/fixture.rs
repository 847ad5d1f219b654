//! A commit log at any schema, and commits in swamp's own words, written past our writer.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base::clock::{Clock, SystemClock};
use base64::prelude::{BASE64_STANDARD, Engine};
use commit_log::{Author, Data, PutOptions, truncate};
use datastore::mark::Mark;
use futures::FutureExt;
use jiff::Timestamp;
use rusqlite::Connection;
use rusqlite::types::Value as Cell;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use store::{Backend, Memory, SharedStore};
use tempfile::TempDir;

use crate::swamp_checker::{Seen, Verdict, check_log};

pub const MODEL: &str = "command/shell/3f8a2c10-7b4e-4d59-9c61-0e5d7a1b2c34";
pub const PARTITION: &str = "model--command%2Fshell--3f8a2c10-7b4e-4d59-9c61-0e5d7a1b2c34";
pub const ID: &str = "3f8a2c10-7b4e-4d59-9c61-0e5d7a1b2c34";
const START: &str = "2026-11-02T09:30:00.000Z";
pub const DAY: Duration = Duration::from_secs(24 * 3600);

/// Makes an empty log at `path`.
pub fn create(path: &Path, schema: u32) -> Connection {
    let db = Connection::open(path).unwrap();
    let mut sql = format!("PRAGMA journal_mode = WAL; BEGIN; {}", include_str!("schema_14.sql"));
    for (since, tables) in [
        (14, "base_removed difference_horizons base_sources follow_state staging_page_limits"),
        (14, "staged_partition staged_records staged_versions staged_catalog staged_forwards"),
        (14, "staged_files"),
        (10, "datastore_owner"),
        (9, "log_identity"),
        (8, "chunk_partitions"),
    ] {
        for table in tables.split(' ').filter(|_| schema < since) {
            sql += &format!("DROP TABLE {table};");
        }
    }
    for table in
        ["records", "versions", "catalog", "forwards", "files"].iter().filter(|_| schema < 14)
    {
        sql += &format!("ALTER TABLE base_{table} DROP COLUMN changed_seq;");
    }
    if schema < 7 {
        sql += "ALTER TABLE base_records DROP COLUMN access;";
    }
    db.execute_batch(&format!("{sql} PRAGMA user_version = {schema}; COMMIT")).unwrap();
    db
}

/// Stores a commit as the next of the partition, with no rule applied.
pub fn plant(db: &Connection, ops: Vec<Value>) {
    plant_in(db, "", PARTITION, ops);
}

pub fn plant_in(db: &Connection, namespace: &str, partition: &str, ops: Vec<Value>) {
    let next = "SELECT coalesce(max(seq), 0) + 1, coalesce(max(highest_fence), 1)
                FROM partition_heads WHERE namespace = ?1 AND partition = ?2";
    let (seq, fence): (i64, i64) =
        db.query_row(next, [namespace, partition], |row| row.try_into()).unwrap();
    let txn_id = format!("{:032x}", SystemClock.random());
    let body = json!({
        "v": 3, "seq": seq, "partition": partition, "namespace": namespace, "txnId": txn_id,
        "writer": { "host": "box", "pid": 4242, "instance": "cli-1" },
        "fence": fence, "at": START, "ops": ops,
    });
    let values = (namespace, partition, seq, &txn_id, fence, START, body.to_string());
    db.execute("INSERT INTO commits VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7)", values).unwrap();
    let head = (namespace, partition, seq, fence);
    db.execute("REPLACE INTO partition_heads VALUES (?1, ?2, ?3, ?4)", head).unwrap();
}

/// A put as version 0.1.0 made it: the type as typed, owned as `manual`, with an id from the name.
pub fn old_save_ops(r#type: &str, name: &str, version: u64, content: &str) -> Vec<Value> {
    let mut ops = save_ops(name, version, content);
    let mut id = Sha256::digest(format!("data/{}/{ID}/{name}/latest", r#type));
    (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
    let id = [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&id[part])).join("-");
    let metadata = ops[2]["metadata"].as_object_mut().unwrap();
    metadata.shift_remove("checksum");
    metadata["id"] = id.into();
    metadata["garbageCollection"] = i32::MAX.into();
    metadata["ownerDefinition"]["ownerType"] = "manual".into();
    retyped(r#type, ops)
}

pub fn retyped(r#type: &str, ops: Vec<Value>) -> Vec<Value> {
    serde_json::from_str(&Value::from(ops).to_string().replace("command/shell", r#type)).unwrap()
}

/// The metadata in the newest commit.
pub fn last_metadata(db: &Connection) -> Value {
    let sql = "SELECT body -> '$.ops[2].metadata' FROM commits ORDER BY cursor DESC LIMIT 1";
    serde_json::from_str(&query(db, sql)[0]).unwrap()
}

pub fn intent(kind: &str, name: &str, version: Option<u64>) -> Value {
    let mut intent =
        json!({ "kind": kind, "model": { "type": "command/shell", "id": ID }, "name": name });
    if let Some(version) = version {
        intent["version"] = version.into();
    }
    intent
}

/// The ops of a `data.save` or a `data.append`.
pub fn write_ops(kind: &str, name: &str, version: u64, content: &str) -> Vec<Value> {
    let put = |file: &str, text: &str| {
        json!({
            "kind": "put", "intent": intent(kind, name, Some(version)),
            "key": format!("data/{MODEL}/{name}/{file}"), "inline": BASE64_STANDARD.encode(text),
        })
    };
    let metadata = json!({
        "name": name, "id": "9d2f41b6-0c7a-4e58-b3d1-5a6e7f801234", "version": version,
        "contentType": "text/plain", "lifetime": "infinite", "garbageCollection": 10,
        "streaming": false, "tags": { "type": "resource" },
        "ownerDefinition": { "ownerType": "model-method", "ownerRef": ID },
        "createdAt": START, "size": content.len(),
        "checksum": hex::encode(Sha256::digest(content)),
    });
    let yaml = format!("{version}/metadata.yaml");
    vec![
        put(&format!("{version}/raw"), content),
        put(&yaml, &format!("name: {name:?}\nversion: {version}\nsize: {}\n", content.len())),
        json!({ "kind": "data-version", "key": format!("data/{MODEL}/{name}/{yaml}"), "metadata": metadata }),
        put("latest", &version.to_string()),
    ]
}

pub fn save_ops(name: &str, version: u64, content: &str) -> Vec<Value> {
    write_ops("data.save", name, version, content)
}

pub fn delete_ops(name: &str, version: u64) -> Vec<Value> {
    let tombstone = |file| {
        let key = format!("data/{MODEL}/{name}/{version}/{file}");
        json!({ "kind": "tombstone", "intent": intent("data.delete", name, Some(version)), "key": key })
    };
    vec![tombstone("raw"), tombstone("metadata.yaml")]
}

/// The rows of a query, as the `sqlite3` shell prints them.
pub fn query(db: &Connection, sql: &str) -> Vec<String> {
    let mut statement = db.prepare(sql).unwrap();
    let columns = statement.column_count();
    let rows = statement.query_map([], |row| {
        let cell = |at| match row.get_unwrap(at) {
            Cell::Null => String::new(),
            Cell::Integer(number) => number.to_string(),
            Cell::Text(text) => text,
            other => format!("{other:?}"),
        };
        Ok((0..columns).map(cell).collect::<Vec<_>>().join("|"))
    });
    rows.unwrap().map(Result::unwrap).collect()
}

/// Every row of every table.
pub fn dump(db: &Connection) -> Vec<Vec<String>> {
    let tables = query(db, "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name");
    tables.iter().map(|table| query(db, &format!("SELECT * FROM {table}"))).collect()
}

pub fn author(fence: u64) -> Author {
    Author { fence: fence.try_into().unwrap(), host: "box".into(), pid: 4242 }
}

pub fn code<T: std::fmt::Debug>(result: base::Result<T>) -> String {
    let error = result.unwrap_err();
    error.code.unwrap_or_else(|| panic!("no code: {error}")).to_string()
}

/// Stands still until it is moved.
pub struct ManualClock(Mutex<Timestamp>);

impl ManualClock {
    pub fn advance(&self, by: Duration) {
        *self.0.lock().unwrap() += by;
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Timestamp {
        *self.0.lock().unwrap()
    }

    fn uptime(&self) -> Duration {
        SystemClock.uptime()
    }

    fn random(&self) -> u128 {
        SystemClock.random()
    }
}

/// A log with no replication around it. When it is dropped, swamp must be able to read it.
pub struct Fixture {
    pub path: PathBuf,
    pub db: Connection,
    pub data: Data,
    pub clock: Arc<ManualClock>,
    pub store: SharedStore,
    is_damaged: AtomicBool,
    _dir: TempDir,
}

impl Fixture {
    pub fn at(schema: u32) -> Self {
        Self::made_by(|path| create(path, schema))
    }

    pub fn made_by(make: impl FnOnce(&Path) -> Connection) -> Self {
        let dir = TempDir::new().unwrap();
        let path = dir.path().join("commits.db");
        let clock = Arc::new(ManualClock(Mutex::new(START.parse().unwrap())));
        let store: SharedStore = Memory::new(clock.clone(), Backend::S3);
        let data = Data::new(&path, store.clone(), clock.clone()).of("", MODEL.parse().unwrap());
        let db = make(&path);
        db.pragma_update(None, "synchronous", "OFF").unwrap();
        Self { db, path, data: data.unwrap(), clock, store, is_damaged: false.into(), _dir: dir }
    }

    /// Another copy of this log as it is now.
    pub fn copy(&self) -> Self {
        let mut copy = Self::made_by(|path| {
            self.db.backup("main", path, None::<fn(_)>).unwrap();
            Connection::open(path).unwrap()
        });
        let data = Data::new(&copy.path, self.store.clone(), copy.clock.clone());
        (copy.data, copy.store) =
            (data.of("", MODEL.parse().unwrap()).unwrap(), self.store.clone());
        copy
    }

    pub async fn put(&self, name: &str, content: impl Into<Vec<u8>>) -> u64 {
        let options = PutOptions::default();
        self.data.put(&author(1), name, content.into().into(), &options).await.unwrap().get()
    }

    pub async fn append(&self, name: &str, content: impl Into<Vec<u8>>) -> u64 {
        let options = PutOptions { append: true, ..PutOptions::default() };
        self.data.put(&author(1), name, content.into().into(), &options).await.unwrap().get()
    }

    pub async fn get(&self, name: &str, version: u64) -> Vec<u8> {
        self.data.get(name, Some(version.try_into().unwrap())).await.unwrap()
    }

    pub async fn delete(&self, name: &str) {
        self.data.delete(&author(1), name, None).await.unwrap();
    }

    pub async fn compact(&self, keep: u64) -> u64 {
        self.data.compact(&author(1), keep).await.unwrap()
    }

    /// Versions of the name `filler`, a commit each.
    pub async fn fill(&self, count: usize) {
        let versions = (0..count).map(|_| ("filler".to_owned(), b"x".to_vec()));
        self.data.put_many(&author(1), versions).await.unwrap();
    }

    pub fn mark(&self) -> Mark {
        commit_log::mark::read(&self.db).unwrap()
    }

    pub fn truncate(&self, mark: &Mark) -> base::Result<u64> {
        truncate(&self.db, mark, self.clock.now())
    }

    pub fn sql(&self, sql: &str) {
        self.db.execute_batch(sql).unwrap();
    }

    pub fn query(&self, sql: &str) -> Vec<String> {
        query(&self.db, sql)
    }

    pub fn snapshot(&self) -> Value {
        serde_json::from_str(&self.query("SELECT body FROM partition_snapshots")[0]).unwrap()
    }

    pub async fn findings(&self) -> Vec<String> {
        self.data.audit(true).await.unwrap().findings.iter().map(ToString::to_string).collect()
    }

    pub async fn assert_sound(&self) {
        assert_eq!(self.findings().await, [""; 0]);
        self.read_as_swamp().unwrap();
    }

    pub fn read_as_swamp(&self) -> Verdict<Seen> {
        let objects = async {
            let mut objects = crate::swamp_checker::Objects::new();
            for entry in self.store.list("").await.unwrap() {
                let content = self.store.get(&entry.key, 0..entry.size).await.unwrap().unwrap();
                objects.insert(entry.key, content);
            }
            objects
        };
        check_log(&self.db, &objects.now_or_never().expect("a store in memory never waits"))
    }

    /// For a log that the test has damaged on purpose, and leaves so.
    #[track_caller]
    pub fn assert_swamp_objects(&self) {
        self.is_damaged.store(true, Ordering::Relaxed);
        self.read_as_swamp().unwrap_err();
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if !std::thread::panicking() && !*self.is_damaged.get_mut() {
            self.read_as_swamp().expect("swamp reads the log");
        }
    }
}
