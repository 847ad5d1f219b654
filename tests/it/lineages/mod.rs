//! One datastore, one history: roots, the lease, lineages, and what a turn costs.

mod accidents;
mod all_or_nothing;
mod checks_cost;
mod copies;
mod cost;
mod forks;
mod identity;
mod killed_writers;
mod lease;
mod queue;
#[cfg(target_os = "linux")]
mod round_trips;
mod serve;
mod shortcuts;
#[cfg(target_os = "linux")]
mod size;
mod steps;
mod swamp_fit;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::*;

/// One test for each kind of storage, in a module named after the function.
macro_rules! on_every_backend {
    ($test:ident) => {
        mod $test {
            use crate::support::Kind;

            #[test]
            fn folder() {
                super::$test(Kind::Folder);
            }

            #[test]
            fn s3() {
                super::$test(Kind::S3);
            }

            #[test]
            fn gcs() {
                super::$test(Kind::Gcs);
            }
        }
    };
}
use on_every_backend;

const LIST_SQL: &str = "SELECT group_concat(x, ' ') FROM (SELECT x FROM t ORDER BY rowid)";

fn db(checkout: &str) -> String {
    format!("{checkout}/app.db")
}

fn add_sql(word: &str) -> String {
    format!("CREATE TABLE IF NOT EXISTS t(x); INSERT INTO t VALUES('{word}')")
}

/// A write that appends `word` to the datastore's list.
fn add(sb: &Sandbox, checkout: &str, datastore: &Backend, word: &str) -> Cmd {
    sb.write_sql(db(checkout), datastore, &add_sql(word))
}

/// The list, as a read in `checkout` shows it.
#[track_caller]
fn words(sb: &Sandbox, checkout: &str, datastore: &Backend) -> String {
    sb.read_sql(db(checkout), datastore, LIST_SQL).ok().stdout.trim().into()
}

/// Runs SQL on a file, outside any turn.
#[track_caller]
fn sql(sb: &Sandbox, file: impl AsRef<Path>, sql: &str) -> String {
    let shell = sb.command("sqlite3").args(["-cmd", ".timeout 60000"]);
    shell.arg(sb.path(file)).arg(sql).ok().stdout.trim().into()
}

/// `WORDS… --replica URL`.
fn operate(sb: &Sandbox, words: &str, datastore: &Backend) -> Cmd {
    sb.sidecar(words.split(' ')).args(["--replica", &datastore.url()]).on(datastore)
}

/// A `write --stdio` that is ready, and publishes only on request.
#[track_caller]
fn hold(command: Cmd) -> Daemon {
    let mut turn = command.args(["--stdio", "--publish-interval=0s"]).spawn();
    let ready: Value = serde_json::from_str(&turn.next_line()).unwrap();
    assert_eq!(ready["ready"], true, "{ready}");
    turn
}

fn shut_down(sb: &Sandbox, checkout: &str) {
    sb.sidecar(["shutdown", "--db", &db(checkout)]).ok();
}

/// `write FLAGS… -- true`.
fn write_nothing(sb: &Sandbox, checkout: &str, datastore: &Backend, flags: &[&str]) -> Cmd {
    sb.on_copy("write", db(checkout), datastore).args(flags).args(["--", "true"])
}

/// The list in `lineage export N`.
#[track_caller]
fn exported(sb: &Sandbox, datastore: &Backend, words: &str) -> String {
    let file = sb.fresh_path(".db");
    operate(sb, &format!("lineage export {words}"), datastore).arg("-o").arg(&file).ok();
    sql(sb, file, LIST_SQL)
}

/// The names of a lineage's records.
fn records(datastore: &Backend, lineage: u64) -> Vec<String> {
    datastore.at(&format!("_control/lineage/{lineage:012}")).keys()
}

/// Every lineage that has a record or a replica file.
fn lineages(datastore: &Backend) -> Vec<u64> {
    let fence = |key: &String| {
        let rest = key.strip_prefix("_control/lineage/").or(key.strip_prefix("_litestream/"))?;
        rest[..12].parse::<u64>().ok()
    };
    BTreeSet::from_iter(datastore.keys().iter().filter_map(fence)).into_iter().collect()
}

/// On a bucket the sidecar collects, after its `write` has ended.
#[track_caller]
fn wait_for_lineages(datastore: &Backend, left: &[u64]) {
    wait_until(&format!("only the lineages {left:?}"), || lineages(datastore) == left);
}

fn record(lineage: u64, name: &str) -> String {
    format!("_control/lineage/{lineage:012}/{name}.json")
}

fn replica(datastore: &Backend, lineage: u64) -> Backend {
    datastore.at(&format!("_litestream/{lineage:012}"))
}

fn kept_copies(sb: &Sandbox, checkout: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(sb.dir().join(checkout)).unwrap().map(|entry| entry.unwrap().path());
    let is_kept = |name: &str| name.contains("app.db.kept-") && !name.ends_with(['l', 'm']);
    let mut kept: Vec<_> = paths.filter(|path| is_kept(&path.to_string_lossy())).collect();
    kept.sort();
    kept
}

/// The lists in a checkout's kept copies.
fn kept_words(sb: &Sandbox, checkout: &str) -> Vec<String> {
    kept_copies(sb, checkout).iter().map(|path| sql(sb, path, LIST_SQL)).collect()
}

/// Readers and writers both fail with `code`, say each of `texts`, and leave the datastore alone.
#[track_caller]
fn assert_refused(sb: &Sandbox, datastore: &Backend, code: &str, texts: &[&str]) {
    let before = datastore.listing();
    for verb in ["read", "write"] {
        let refused = sb.on_copy(verb, db("refused"), datastore).args(["--", "echo", "ran"]).run();
        refused.assert_code(1).assert_says(&format!("Code: {code}"));
        for text in texts {
            refused.assert_says(text);
        }
        assert_eq!(refused.stdout, "");
    }
    assert_eq!(datastore.listing(), before);
    assert_eq!(fs::read_dir(sb.dir().join("refused")).unwrap().count(), 0);
}
