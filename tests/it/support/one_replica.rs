//! One application with one replica, and the commands that act on them.

use std::path::PathBuf;

use serde_json::Value;
use testkit::*;

/// Keeps level 0 as it was uploaded, so that each acknowledged TXID stays a point.
pub const NO_COMPACTION: &str = "levels: [{interval: 876000h}]";

/// An application and its replica.
pub struct Scene {
    pub app: App,
    pub replica: Backend,
    pub sandbox: Sandbox,
}

impl Scene {
    pub fn new(kind: Kind) -> Self {
        Self::within(Sandbox::new(), kind)
    }

    pub fn within(sandbox: Sandbox, kind: Kind) -> Self {
        let (app, replica) = (App::open(sandbox.path("app.db")).seeded(1), sandbox.backend(kind));
        Self { app, replica, sandbox }
    }

    pub fn replicate(&self, tool: Tool, settings: &str) -> Replicator {
        self.sandbox.replicate(tool, &self.app.path, &self.replica, settings)
    }

    /// Commits, uploads, and returns the id of the point.
    pub fn upload(&self, sql: &str) -> String {
        self.app.execute(sql);
        let mut replicator = self.replicate(Tool::Ours, NO_COMPACTION);
        let txid = replicator.ack();
        replicator.stop().assert_ok();
        id(txid)
    }

    /// `replicate -once FLAGS… app.db URL`.
    pub fn once(&self, flags: &[&str]) -> Cmd {
        let replicate = self.sandbox.sidecar(["replicate", "-once"]).args(flags);
        replicate.args(["app.db", &self.replica.url()])
    }

    /// `WORDS… --replica URL ARGS…`, with `words` split at spaces.
    pub fn command(&self, words: &str, args: &[&str]) -> Cmd {
        self.sandbox.sidecar(words.split(' ')).args(["--replica", &self.replica.url()]).args(args)
    }

    pub fn rollback(&self, to: &str) -> Cmd {
        self.command("rollback", &["--db", "app.db", "--to", to])
    }

    pub fn points(&self, args: &[&str]) -> Vec<Value> {
        let listed = self.command("history", args).arg("--json").ok().json();
        listed["points"].as_array().expect("a list of points").clone()
    }

    pub fn restore(&self, keys: &[&str], flags: &[&str]) -> PathBuf {
        self.sandbox.restore(Tool::Ours, &self.replica, &[keys, flags].concat())
    }

    pub fn restore_at(&self, point: &str) -> PathBuf {
        self.restore(&[], &["--at", point])
    }

    pub fn rows(&self) -> sqlite::Rows {
        sqlite::rows(&self.app.path)
    }
}

pub fn id(txid: u64) -> String {
    format!("{txid:016x}")
}
