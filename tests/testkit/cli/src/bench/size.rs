//! A change of checkout on twenty times the database.

use std::sync::Arc;

use base::clock::SystemClock;
use commit_log::{Author, Data};
use datastore::Fence;
use store::Folder;
use testkit::{App, Backend, Kind, Sandbox, Tool};

use super::Effort;
use super::rig::{MB, check, curl, filled, interleaved};
use super::table::Unit::{Bytes, Seconds};
use super::table::{Line, median, medians};

const COPIES: [&str; 2] = ["a/app.db", "b/app.db"];
const SAME: f64 = 1.3;
/// About what one version with this much content adds to a commit log.
const VERSION_BYTES: u64 = 9000;
const CONTENT_BYTES: usize = 6000;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Plain,
    /// An application has each copy open all the while.
    Open,
    CommitLog,
}

pub fn twentyfold(effort: Effort) -> Vec<Line> {
    let (small, largest) =
        (effort.pick(MB / 10, MB, 10 * MB), effort.pick(MB / 10, 10 * MB, 100 * MB));
    [
        ("folder", Kind::Folder, Case::Plain, small),
        ("folder", Kind::Folder, Case::Plain, largest),
        ("folder, copies held open", Kind::Folder, Case::Open, small),
        ("folder, commit log", Kind::Folder, Case::CommitLog, small),
        ("S3, where the server copies the snapshot", Kind::Minio, Case::Plain, small),
    ]
    .into_iter()
    .flat_map(|(place, kind, case, bytes)| {
        let mut teams = [bytes, 20 * bytes].map(|bytes| Team::new(kind, case, bytes));
        let samples = interleaved(effort.pick(2, 8, 20), |side| teams[side].turn());
        let [first, second] = medians(&samples, |seconds| *seconds);
        let copies = (kind == Kind::Minio).then(|| teams.each_ref().map(Team::copy_snapshot));
        let [small, large] = teams.map(|team| Bytes.show(team.finish() as f64));
        let line = Line::new(format!("… at {large}"), Seconds, second).at_most(SAME * first);
        [
            Line::new(format!("A change of checkout at {small}; {place}"), Seconds, first),
            match copies {
                Some([of_small, of_large]) => line.floor(first - of_small + of_large),
                None => line,
            },
        ]
    })
    .collect()
}

struct Team {
    case: Case,
    turns: usize,
    open: Vec<App>,
    datastore: Backend,
    sandbox: Sandbox,
}

impl Team {
    fn new(kind: Kind, case: Case, bytes: u64) -> Self {
        let sandbox = Sandbox::new();
        let first = sandbox.path(COPIES[0]);
        if case == Case::CommitLog {
            // Content this short needs no store.
            let unused = Arc::new(Folder::new(sandbox.path("unused")));
            let data = Data::new(&first, unused, SystemClock::shared());
            let author =
                Author { fence: Fence::FIRST, host: "bench".into(), pid: std::process::id() };
            let version = |it| (format!("name-{}", it / 100), vec![b'x'; CONTENT_BYTES]);
            let fill = data.put_many(&author, (0..bytes / VERSION_BYTES).map(version));
            tokio::runtime::Runtime::new()
                .expect("a runtime")
                .block_on(fill)
                .expect("a filled log");
        } else {
            drop(filled(&first, bytes));
        }
        let datastore = sandbox.backend(kind);
        let mut team = Self { case, turns: 0, open: Vec::new(), datastore, sandbox };
        for _ in 0..3 {
            team.turn();
        }
        if case == Case::Open {
            team.open.extend(COPIES.map(|db| App::open(team.sandbox.path(db))));
        }
        team
    }

    fn turn(&mut self) -> f64 {
        let (db, key) = (COPIES[self.turns % 2], self.turns);
        self.turns += 1;
        let command = match self.case {
            Case::CommitLog => {
                self.sandbox.on_copy("data put name-0", db, &self.datastore).stdin("x")
            }
            _ => {
                let sql = format!("INSERT INTO records(key, body) VALUES ('{key}', '')");
                self.sandbox.write_sql(db, &self.datastore, &sql)
            }
        };
        command.ok().elapsed.as_secs_f64()
    }

    /// How long the server takes over the one copy that swamp's format asks of every new lineage.
    fn copy_snapshot(&self) -> f64 {
        let store = &self.datastore;
        let snapshots = store.sizes().into_iter().filter(|(key, _)| key.contains("/0009/"));
        let (key, _) =
            snapshots.max_by_key(|(key, size)| (*size, key.clone())).expect("a snapshot");
        let source =
            format!("-X PUT -H x-amz-copy-source:/{}/{}/{key}", store.bucket, store.prefix);
        median([(); 5].map(|()| curl(&self.sandbox, store, &source, "_copy").seconds))
    }

    /// A new checkout reads what the last writer has. Returns its size.
    fn finish(self) -> u64 {
        let (last, reader) = (COPIES[(self.turns + 1) % 2], self.sandbox.path("reader/app.db"));
        self.sandbox.on_copy("read", &reader, &self.datastore).ok();
        let bytes = reader.metadata().expect("the reader's copy").len();
        check(Tool::Ours, &self.sandbox.path(last), &reader);
        bytes
    }
}
