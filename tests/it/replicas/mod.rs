//! Several replicas for one database.

mod admitting;
mod outages;
mod restoring;
mod seeds;
mod showing;

use std::path::PathBuf;

use serde_json::json;

use crate::support::*;

const DB: &str = "a/app.db";
/// The same database on another machine.
const OTHER: &str = "b/app.db";
/// It gets the first upload, and then none unless it is asked.
const LAZY: &str = "wait: false, sync-interval: 1000h";

struct Story {
    sandbox: Sandbox,
    near: Backend,
    far: Backend,
}

struct Running {
    daemon: Daemon,
    control: Control,
    db: PathBuf,
}

impl Running {
    fn ack(&self) -> u64 {
        self.control.ack(&self.db)
    }

    #[track_caller]
    fn ack_of(&self, replica: &str) {
        let request = json!({ "path": self.db, "wait": true, "replica": replica, "timeout": 120 });
        let reply = self.control.post("/sync", &request);
        assert_eq!(reply.status, 200, "{}", reply.text());
    }
}

impl Story {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        let [near, far] = ["near", "far"].map(|name| sandbox.backend(Kind::Folder).at(name));
        Self { sandbox, near, far }
    }

    /// `far` is a bucket behind the proxy.
    fn with_a_bucket() -> (Self, Proxy) {
        let story = Self::new();
        let (proxy, far) = story.sandbox.backend(Kind::S3).proxied();
        (Self { far, ..story }, proxy)
    }

    /// A config for each of the two machines. Each replica is its name, its place and further keys.
    fn configure_as(&self, replicas: &[(&str, &Backend, &str)]) {
        let item = |(name, place, keys): &(&str, &Backend, &str)| {
            format!("      - {{name: {name}, url: {:?}, {keys}}}\n", place.url())
        };
        let replicas: String = replicas.iter().map(item).collect();
        for db in [DB, OTHER] {
            let (path, socket) = (self.sandbox.path(db), self.socket(db));
            let top = format!("socket: {{enabled: true, path: {socket:?}}}\naddr: 127.0.0.1:0\n");
            let text = format!("{top}dbs:\n  - path: {path:?}\n    replicas:\n{replicas}");
            self.sandbox.write_file(format!("{db}.yml"), text);
        }
    }

    fn configure(&self, keys_of_far: &str) {
        self.configure_as(&[("near", &self.near, ""), ("far", &self.far, keys_of_far)]);
    }

    fn socket(&self, db: &str) -> PathBuf {
        self.sandbox.path(format!("{}.sock", &db[..1]))
    }

    fn command(&self, db: &str, words: &str) -> Cmd {
        let (name, flags) = words.split_once(' ').unwrap_or((words, ""));
        let command = self.sandbox.sidecar([name, "--config", &format!("{db}.yml")]);
        command.args(flags.split_whitespace()).on(&self.far)
    }

    fn once(&self, db: &str) -> Output {
        self.command(db, "replicate -once").run()
    }

    fn start(&self, db: &str) -> Running {
        let (mut daemon, control) =
            (self.command(db, "replicate").spawn(), Control::new(self.socket(db)));
        wait_until("the control socket", || {
            assert!(daemon.is_running(), "replicate exited");
            control.answers()
        });
        Running { daemon, control, db: self.sandbox.path(db) }
    }

    fn restore(&self, db: &str, flags: &str) -> Output {
        self.command(db, &format!("restore {flags}")).arg(db).run()
    }

    fn sql(&self, db: &str, sql: &str) {
        App::open(self.sandbox.path(db)).execute(sql);
    }

    fn commit(&self, db: &str) {
        App::open(self.sandbox.path(db)).seeded(fastrand::u64(..)).commit();
    }

    fn rows(&self, db: &str) -> sqlite::Rows {
        sqlite::rows(self.sandbox.path(db))
    }

    /// `near` gets what `changes` commits, and `far` does not, because the sidecar is killed.
    fn leave_far_behind(&self, changes: impl FnOnce(&Running)) {
        self.configure(LAZY);
        self.commit(DB);
        let mut running = self.start(DB);
        running.ack();
        running.ack_of("far");
        changes(&running);
        running.ack();
        running.daemon.kill();
    }

    #[track_caller]
    fn assert_both_have(&self, db: &str) {
        self.sandbox.assert_restores(db, &self.near);
        self.sandbox.assert_restores(db, &self.far);
    }

    /// A start leaves the database as it is, and gives it to both replicas.
    #[track_caller]
    fn assert_admitted(&self, db: &str) -> Output {
        let rows = self.rows(db);
        let output = self.once(db);
        output.assert_ok();
        assert!(self.rows(db) == rows, "the database was changed: {output}");
        self.assert_both_have(db);
        output
    }

    #[track_caller]
    fn assert_refused(&self, db: &str, words: &str) {
        let before = (self.near.listing(), self.far.listing(), self.rows(db));
        for _ in 0..2 {
            self.once(db).assert_code(1).assert_says(words).assert_says("-allow-bury");
        }
        assert!((self.near.listing(), self.far.listing(), self.rows(db)) == before);
    }

    /// A restore that names no replica gives the rows of `db`.
    #[track_caller]
    fn assert_newest_is(&self, db: &str) -> Output {
        let path = self.sandbox.fresh_path(".db");
        let output = self.command(db, "restore -o").arg(&path).arg(db).ok();
        assert_same_rows(self.sandbox.path(db), path);
        output
    }
}

#[track_caller]
fn assert_no_replica_was_read(output: &Output) {
    assert!(!output.stdout.contains("reading the replica"), "{output}");
}
