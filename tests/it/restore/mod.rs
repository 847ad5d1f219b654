//! Restoring, following and verifying, with real Litestream as the other party.

mod accidents;
mod command_line;
mod cost;
mod failures;
mod follow;
mod litestream;
mod machine;
mod operators;
mod unusual;
mod verify;

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

/// Nothing is compacted or expired while a test runs.
const NO_MAINTENANCE: &str = "levels:\n  - interval: 100000h\nsnapshot:\n  interval: 100000h\n  \
                         retention: 200000h\nl0-retention: 100000h";

/// Level 0 is merged and deleted within moments.
const HASTY_MAINTENANCE: &str =
    "levels:\n  - interval: 1s\nl0-retention: 1s\nl0-retention-check-interval: 200ms";

fn hex(txid: u64) -> String {
    format!("{txid:016x}")
}

/// Uploads what the database has now, as one run of `replicate`.
fn replicate_once(sandbox: &Sandbox, tool: Tool, app: &App, replica: &Backend, flags: &[&str]) {
    sandbox.tool(tool, ["replicate", "-once"]).args(flags).arg(&app.path).arg(replica.url()).ok();
}

/// `app.db` with a few rows, and a replica that has them.
fn replicated(sandbox: &Sandbox, kind: Kind) -> (App, Backend) {
    let (mut app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(kind));
    app.step();
    replicate_once(sandbox, Tool::Ours, &app, &replica, &[]);
    (app, replica)
}

/// `app.db`, with the empty tables `a` and `b`.
fn two_tables_replicated_by_litestream(sandbox: &Sandbox, replica: &Backend) -> App {
    let mut app = App::open_with(sandbox.path("app.db"), "PRAGMA wal_autocheckpoint = 0");
    app.execute("CREATE TABLE a (x); CREATE TABLE b (x)");
    app.insert(50);
    replicate_once(sandbox, Tool::Litestream, &app, replica, &[]);
    app
}

/// Leaves a replica that has the row of table `b` and lacks that of `a`. Litestream does not notice
/// a WAL that restarted while it was stopped.
fn lose_a_row_to_litestream(sandbox: &Sandbox, app: &App, replica: &Backend) {
    app.execute("INSERT INTO a VALUES ('lost')");
    assert!(app.checkpoint("PASSIVE"));
    app.execute("INSERT INTO b VALUES ('shipped')");
    replicate_once(sandbox, Tool::Litestream, app, replica, &[]);
}

/// `restore FLAGS… -o OUTPUT URL`.
fn restore(sandbox: &Sandbox, replica: &Backend, output: &Path, flags: &[&str]) -> Cmd {
    sandbox.sidecar(["restore"]).args(flags).arg("-o").arg(output).arg(replica.url()).on(replica)
}

fn flip_bit(replica: &Backend, key: &str) {
    let mut file = replica.get(key).unwrap();
    // In the checksum, since a bit of a compressed page can be one that changes nothing.
    *file.last_mut().unwrap() ^= 4;
    replica.put(key, file);
}

fn kept_copies(db: &Path) -> Vec<PathBuf> {
    let names = beside(db).into_iter().filter(|name| name.contains(".kept-"));
    names.map(|name| db.with_file_name(name)).collect()
}

/// The names in the folder of `path`, sorted.
fn beside(path: &Path) -> Vec<String> {
    let entries = fs::read_dir(path.parent().unwrap()).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
