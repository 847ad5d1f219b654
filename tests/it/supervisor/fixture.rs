//! A copy with one table, its datastore, and the files beside it.

use std::fs::{self, File};
use std::path::PathBuf;

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::*;

pub struct Checkout<'a> {
    pub sb: &'a Sandbox,
    pub store: Backend,
    pub db: PathBuf,
}

impl<'a> Checkout<'a> {
    /// After its first write, which leaves a sidecar on lineage 1.
    pub fn new(sb: &'a Sandbox, store: &Backend) -> Self {
        let checkout = Self::at(sb, store, "a/app.db");
        checkout.sql("create table t(x)").ok();
        checkout
    }

    pub fn at(sb: &'a Sandbox, store: &Backend, db: &str) -> Self {
        Self { sb, store: store.clone(), db: sb.path(db) }
    }

    pub fn run(&self, words: &str) -> Cmd {
        self.sb.on_copy(words, &self.db, &self.store)
    }

    /// `WORDS… --db DB`.
    pub fn local(&self, words: &str) -> Cmd {
        self.sb.sidecar(words.split(' ')).arg("--db").arg(&self.db)
    }

    pub fn sql(&self, sql: &str) -> Cmd {
        self.sb.write_sql(&self.db, &self.store, sql)
    }

    pub fn insert(&self) -> Cmd {
        self.sql("insert into t values (1)")
    }

    pub fn shell(&self, script: &str) -> Cmd {
        self.run("write").args(["--", "sh", "-c", script]).env("SELF", Tool::Ours.path())
    }

    /// A commit from outside any turn, or by the caller of `--stdio`.
    pub fn commit(&self) {
        let db = rusqlite::Connection::open(&self.db).unwrap();
        db.busy_timeout(PATIENCE).unwrap();
        db.execute("insert into t values (2)", []).unwrap();
    }

    /// A `write --stdio` that is ready, and the line in which it said so.
    pub fn session(&self) -> (Daemon, Value) {
        let mut session = self.run("write --stdio --publish-interval=0s").spawn();
        let ready = next(&mut session);
        assert_eq!(ready["ready"], true, "{ready}");
        (session, ready)
    }

    /// How many rows a new checkout reads.
    pub fn published_rows(&self) -> usize {
        let reader = self.sb.fresh_path(".db");
        let count = self.sb.read_sql(reader, &self.store, "select count(*) from t").ok();
        count.stdout.trim().parse().unwrap()
    }

    pub fn shared(&self, name: &str) -> PathBuf {
        let dir = format!(".{}-replication", self.db.file_name().unwrap().display());
        self.db.with_file_name(dir).join(name)
    }

    pub fn private(&self, name: &str) -> PathBuf {
        let hash = Sha256::digest(self.db.to_str().unwrap());
        self.sb.private_root().join(hex::encode(&hash[..8])).join(name)
    }

    pub fn json(&self, name: &str) -> Option<Value> {
        serde_json::from_slice(&fs::read(self.shared(name)).ok()?).ok()
    }

    pub fn presence(&self) -> Value {
        self.json("presence.json").expect("a presence record")
    }

    pub fn set_presence(&self, presence: &Value) {
        fs::write(self.shared("presence.json"), presence.to_string()).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.sb.sidecar_pid(&self.db).expect("a sidecar")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.private("sidecar.log")).unwrap()
    }

    pub fn lock_file(&self, name: &str) -> File {
        File::open(self.shared(name)).unwrap()
    }

    pub fn is_locked(&self, name: &str) -> bool {
        self.lock_file(name).try_lock().is_err()
    }

    pub fn kill_sidecar(&self) {
        signal(self.pid(), Signal::SIGKILL);
        wait_until("the sidecar's death", || !self.is_locked("supervisor.lock"));
    }

    pub fn is_released(&self, fence: u64) -> bool {
        self.store.get(&format!("_control/writer/released-{fence:012}")).is_some()
    }
}

pub fn next(session: &mut Daemon) -> Value {
    serde_json::from_str(&session.next_line()).unwrap()
}

/// The answer to a `confirm`.
pub fn confirm(session: &mut Daemon) -> Value {
    session.send_line(r#"{"op":"confirm"}"#);
    next(session)
}

#[track_caller]
pub fn assert_confirms(session: &mut Daemon) {
    let answer = confirm(session);
    assert_eq!(answer["txid"].as_str().map(str::len), Some(16), "{answer}");
}

/// Gives every later command this hostname, and those that are running too.
pub fn rename(sb: &Sandbox, hostname: &str) {
    let file = sb.path("hostname");
    fs::rename(sb.write_file("hostname.new", hostname), &file).unwrap();
    sb.set_env("SWAMP_SIDECAR_HOSTNAME_FILE", file.to_str().unwrap());
}
