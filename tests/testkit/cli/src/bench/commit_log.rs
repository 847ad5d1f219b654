//! The `data` commands on a large commit log.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base::clock::SystemClock;
use commit_log::{Author, Data};
use datastore::Fence;
use store::Folder;
use testkit::{Backend, Kind, Sandbox, Tool, sqlite};
use tokio::runtime::Runtime;

use super::Effort;
use super::growth::TOLERANCE;
use super::rig::{check, interleaved};
use super::table::Unit::Seconds;
use super::table::{Line, median, medians, percentile};

const DB: &str = "a/commits.db";
const VERSIONS_OF_A_NAME: usize = 100;
/// In this order each has work to do: `gc` deletes every version, and `compact` folds all of that.
const COMMANDS: [(&str, &[&str]); 3] =
    [("audit", &[]), ("gc", &["--older-than", "1ms"]), ("compact", &["--keep", "0"])];

/// A checkout whose log is published to a folder.
struct Log {
    datastore: Backend,
    sandbox: Sandbox,
}

pub fn at_scale(effort: Effort) -> Vec<Line> {
    let versions = effort.pick(1000, 20_000, 100_000);
    let runtime = Runtime::new().expect("a runtime");
    let [full, empty] = [versions, 0].map(|versions| Log::new(versions, &runtime));
    // Each command can be timed once on a log, and one short run is mostly noise.
    let tenths = [versions / 10; 5].map(|versions| Log::new(versions, &runtime));

    let puts =
        interleaved(effort.pick(2, 15, 50), |side| [&full, &empty][side].time("put", &["name-0"]));
    let [on_full, on_empty] = medians(&puts, |seconds| *seconds);
    let names = versions / VERSIONS_OF_A_NAME;
    let mut lines = vec![
        Line::new("`data put` on an empty log; folder", Seconds, on_empty),
        Line::new(format!("… with {versions} versions over {names} names"), Seconds, on_full)
            .at_most(2.0 * on_empty),
        Line::new("… the slowest of those", Seconds, percentile(puts[0].iter().copied(), 100)),
    ];

    let live = Log::new(versions, &runtime);
    let compaction = live.time("compact", &["--keep", "0"]);
    lines.push(
        Line::new(format!("`data compact` of {versions} live versions"), Seconds, compaction)
            .floor(Log::new(versions, &runtime).time_to_store_rows_of(&live))
            .at_most(3.0),
    );

    let longest = full.longest_transactions(&runtime);
    for ((command, flags), longest) in COMMANDS.into_iter().zip(longest) {
        let small = median(tenths.iter().map(|log| log.time(command, flags)));
        let large = full.time(command, flags);
        let limit = if command == "compact" { 3.0 } else { small * 10.0 * TOLERANCE };
        lines.extend([
            Line::new(format!("`data {command}` of {} versions", versions / 10), Seconds, small),
            Line::new(format!("… of {versions}"), Seconds, large).at_most(limit),
            Line::new("… its longest transaction", Seconds, longest.as_secs_f64()),
        ]);
    }
    for Log { datastore, sandbox } in tenths.into_iter().chain([full, empty]) {
        sandbox.on_copy("data audit", "reader/commits.db", &datastore).ok();
        check(Tool::Ours, &sandbox.path(DB), &sandbox.path("reader/commits.db"));
    }
    lines
}

impl Log {
    /// It is filled through the library, because a turn for each version would take most of an hour.
    fn new(versions: usize, runtime: &Runtime) -> Self {
        let sandbox = Sandbox::new();
        sandbox.set_env("SWAMP_SIDECAR_IDLE_MS", "3600000");
        let log = Self { datastore: sandbox.backend(Kind::Folder), sandbox };
        let names = versions / VERSIONS_OF_A_NAME;
        let content = move |number| {
            (format!("name-{}", number % names), format!("content {number}").into_bytes())
        };
        let data = log.data(&log.sandbox.path(DB));
        runtime
            .block_on(data.put_many(&author(1), (0..versions).map(content)))
            .expect("the log is filled");
        log.time("put", &["name-0"]);
        log
    }

    fn data(&self, db: &Path) -> Data {
        Data::new(db, Arc::new(Folder::new(self.datastore.folder())), SystemClock::shared())
    }

    /// The whole command, with its turn.
    fn time(&self, command: &str, arguments: &[&str]) -> f64 {
        let command = self.sandbox.on_copy(&format!("data {command}"), DB, &self.datastore);
        command.args(arguments).stdin("content").ok().elapsed.as_secs_f64()
    }

    /// A turn in which SQLite only stores the rows that compacting a log like this one gave, one by one
    /// and in order. It parses nothing, makes no snapshot, and leaves a log that is of no use.
    fn time_to_store_rows_of(self, compacted: &Self) -> f64 {
        let done = self.sandbox.write_file("done.db", sqlite::image(compacted.sandbox.path(DB)));
        let tables =
            "base_records base_files base_versions base_catalog compacted_txns compacted_txn_times";
        let insert = |table| format!("INSERT INTO {table} SELECT * FROM done.{table} WHERE true;");
        let sql = format!(
            "ATTACH '{}' AS done; PRAGMA cache_size = -49152; PRAGMA wal_autocheckpoint = 0; BEGIN;
             CREATE TEMP TABLE last AS SELECT * FROM commits ORDER BY cursor DESC LIMIT 1;
             DELETE FROM commits; INSERT INTO commits SELECT * FROM last; {} COMMIT",
            done.display(),
            String::from_iter(tables.split(' ').map(insert)),
        );
        self.sandbox.write_sql(DB, &self.datastore, &sql).ok().elapsed.as_secs_f64()
    }

    /// The work of `COMMANDS` on a copy, through the library, which times its transactions.
    fn longest_transactions(&self, runtime: &Runtime) -> [Duration; 3] {
        let copy = self.sandbox.write_file("copy/commits.db", sqlite::image(self.sandbox.path(DB)));
        let [audit, gc, compact] = [(); 3].map(|()| self.data(&copy));
        let author = author(1_000_000);
        let work = async {
            audit.audit(true).await?;
            gc.gc(&author, Duration::ZERO).await?;
            compact.compact(&author, 0).await
        };
        runtime.block_on(work).expect("the work on the copy");
        [audit, gc, compact].map(|data| data.longest_transaction())
    }
}

fn author(fence: u64) -> Author {
    Author {
        fence: Fence::try_from(fence).expect("a fence"),
        host: "bench".into(),
        pid: std::process::id(),
    }
}
