//! The loadable extension, in the system's `sqlite3` and Python.

mod following;
mod hydrating;
mod loading;

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// Keeps level 0 as it was uploaded, so that each acknowledged TXID stays a point.
const NO_COMPACTION: &str =
    "levels: [{interval: 876000h}]\nsnapshot: {interval: 876000h, retention: 876000h}";
/// It reads every page of the table, and changes with any row.
const SUM: &str = "select count(*) + sum(id * unicode(substr(body, 500 + id % 400))) from records";

/// An application and its replica, which every command finds in `LITESTREAM_REPLICA_URL`.
struct Scene {
    app: App,
    replica: Backend,
    sandbox: Sandbox,
}

impl Scene {
    fn new(kind: Kind) -> Self {
        let sandbox = Sandbox::new();
        let (mut app, replica) =
            (App::open(sandbox.path("app.db")).seeded(1), sandbox.backend(kind));
        app.insert(300);
        sandbox.set_env("LITESTREAM_REPLICA_URL", replica.url());
        sandbox.set_env("SWAMP_SIDECAR_STORE_TIMEOUT_MS", "60000");
        Self { app, replica, sandbox }
    }

    fn replicate(&self, tool: Tool) -> Replicator {
        if tool == Tool::Litestream {
            // It would otherwise write its first snapshot at any moment, and so change the plan.
            let once = self.sandbox.litestream(["replicate", "-once", "-force-snapshot"]);
            once.arg(&self.app.path).arg(self.replica.url()).ok();
        }
        self.sandbox.replicate(tool, &self.app.path, &self.replica, NO_COMPACTION)
    }

    /// Returns the TXID.
    fn upload(&self) -> String {
        let mut replicator = self.replicate(Tool::Ours);
        let txid = replicator.ack();
        replicator.stop().assert_ok();
        format!("{txid:016x}")
    }

    /// Empties the replica, and makes another database with `sql`.
    fn start_afresh(&mut self, name: &str, sql: &str) {
        self.replica.clear();
        self.app = App::open_with(self.sandbox.path(name), sql).seeded(2);
    }

    fn sum(&self) -> String {
        self.app.number(SUM).to_string()
    }

    fn shell(&self, library: &Path, lines: &[&str]) -> Cmd {
        let load = format!(".load {}", library.display());
        self.sandbox.command(peers::host("sqlite3")).args(["-bail", ":memory:", &load]).args(lines)
    }

    fn python(&self) -> Python {
        self.python_with(&peers::extension())
    }

    fn python_with(&self, library: &Path) -> Python {
        let python = self.sandbox.command(peers::host("python3"));
        Python(python.args(["-Wignore", "-c", include_str!("host.py")]).arg(library).spawn())
    }
}

/// A process that runs `host.py`.
struct Python(Daemon);

impl Python {
    fn try_eval(&mut self, expression: &str) -> Result<Value, String> {
        self.0.send_line(expression);
        let mut answer: Value = serde_json::from_str(&self.0.next_line()).unwrap();
        answer["error"].as_str().map(String::from).map_or(Ok(answer["value"].take()), Err)
    }

    #[track_caller]
    fn eval(&mut self, expression: &str) -> Value {
        self.try_eval(expression).unwrap()
    }

    fn try_open(&mut self, name: &str, parameters: &str) -> Result<Value, String> {
        self.try_eval(&format!("connect({name:?}, {:?})", uri(parameters)))
    }

    #[track_caller]
    fn open(&mut self, name: &str, parameters: &str) {
        self.try_open(name, parameters).unwrap();
    }

    fn try_run(&mut self, name: &str, sql: &str) -> Result<String, String> {
        let rows = self.try_eval(&format!("run({name:?}, {})", json!(sql)))?;
        Ok(rows.as_str().unwrap().into())
    }

    #[track_caller]
    fn run(&mut self, name: &str, sql: &str) -> String {
        self.try_run(name, sql).unwrap()
    }

    #[track_caller]
    fn wait_for(&mut self, name: &str, sql: &str, rows: &str) {
        wait_until(&format!("{rows} from {sql}"), || {
            self.try_run(name, sql).is_ok_and(|it| it == rows)
        });
    }
}

/// The name is that of the application's own database, whose WAL must play no part.
fn uri(parameters: &str) -> String {
    format!("file:app.db?vfs=litestream&{parameters}")
}

fn encoded(url: &str) -> String {
    url.bytes().map(|byte| format!("%{byte:02x}")).collect()
}
