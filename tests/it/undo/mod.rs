//! Finding, reading and bringing back the earlier states of a plain replica or a datastore.

mod comparing;
mod datastore_history;
mod datastore_rollback;
mod finding;
mod querying;
mod rolling_back;
mod tagging;

use std::path::PathBuf;

use serde_json::Value;

use crate::support::*;

/// Keeps level 0 as it was uploaded, so that each acknowledged TXID stays a point.
const NO_COMPACTION: &str = "levels: [{interval: 876000h}]";

/// An application and its replica.
struct Scene {
    app: App,
    replica: Backend,
    sandbox: Sandbox,
}

impl Scene {
    fn new(kind: Kind) -> Self {
        let sandbox = Sandbox::new();
        let (app, replica) = (App::open(sandbox.path("app.db")).seeded(1), sandbox.backend(kind));
        Self { app, replica, sandbox }
    }

    fn replicate(&self, tool: Tool, settings: &str) -> Replicator {
        self.sandbox.replicate(tool, &self.app.path, &self.replica, settings)
    }

    /// Commits, uploads, and returns the id of the point.
    fn upload(&self, sql: &str) -> String {
        self.app.execute(sql);
        let mut replicator = self.replicate(Tool::Ours, NO_COMPACTION);
        let txid = replicator.ack();
        replicator.stop().assert_ok();
        id(txid)
    }

    /// `COMMAND --replica URL ARGS…`.
    fn command(&self, command: &str, args: &[&str]) -> Cmd {
        self.sandbox.sidecar([command, "--replica", &self.replica.url()]).args(args)
    }

    fn rollback(&self, to: &str) -> Cmd {
        self.command("rollback", &["--db", "app.db", "--to", to])
    }

    fn points(&self, args: &[&str]) -> Vec<Value> {
        let listed = self.command("history", args).arg("--json").ok().json();
        listed["points"].as_array().expect("a list of points").clone()
    }

    fn restore_at(&self, point: &str) -> PathBuf {
        self.sandbox.restore(Tool::Ours, &self.replica, &["--at", point])
    }

    fn rows(&self) -> sqlite::Rows {
        sqlite::rows(&self.app.path)
    }
}

fn id(txid: u64) -> String {
    format!("{txid:016x}")
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}
