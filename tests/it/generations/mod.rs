//! Replicas that real Litestream 0.3.13 wrote.

mod commands;
mod damage;
mod restoring;
mod upgrading;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::support::litestream03::{self, FRAMES_OF_AN_INDEX, Writer};
use crate::support::sqlite::Rows;
use crate::support::*;

/// `app.db`, its replica, and `old.yml` for both.
struct Old {
    app: App,
    replica: Backend,
    config: PathBuf,
    /// The rows after each commit, and the last segment then.
    states: Vec<(Rows, String)>,
}

impl Old {
    /// Nothing is replicated yet. `more` has further keys of the replica.
    fn new(sandbox: &Sandbox, kind: Kind, more: &str) -> Self {
        let (app, replica) = (App::open(sandbox.path("app.db")), sandbox.backend(kind));
        let config = litestream03::config(&app.path, &litestream03::replica(&replica, more));
        Self { app, replica, config: sandbox.write_file("old.yml", config), states: Vec::new() }
    }

    /// A folder with one generation of three indexes.
    fn written(sandbox: &Sandbox) -> Self {
        let mut old = Self::new(sandbox, Kind::Folder, "");
        old.write(sandbox, 2);
        old
    }

    /// One run of Litestream, in which it restarts the WAL so many times.
    fn write(&mut self, sandbox: &Sandbox, restarts: usize) {
        let Self { app, replica, config, states } = self;
        let writer = Writer::start(sandbox, config, app);
        let mut note =
            |app: &App| states.push((sqlite::rows(&app.path), segments(replica).pop().unwrap()));
        for _ in 0..restarts {
            writer.after(app, App::step);
            note(app);
            writer.end_index(app, replica, |app| app.insert(FRAMES_OF_AN_INDEX * 5));
        }
        writer.after(app, App::step);
        note(app);
        writer.stop();
    }

    /// `WORDS… -config old.yml`.
    fn command(&self, sandbox: &Sandbox, words: &str) -> Cmd {
        sandbox.sidecar(words.split(' ')).arg("-config").arg(&self.config)
    }

    fn upgrade(&self, sandbox: &Sandbox) -> Output {
        self.command(sandbox, "replicate -once").run()
    }

    /// Closing the last connection removes the WAL, so Litestream's next run begins a generation.
    fn reopen(&mut self) {
        let path = self.app.path.clone();
        self.app.connection = rusqlite::Connection::open_in_memory().unwrap();
        self.app = App::open(path);
    }
}

fn segments(replica: &Backend) -> Vec<String> {
    litestream03::segments(replica).into_values().flatten().collect()
}

fn generation_of(key: &str) -> &str {
    key.split('/').nth(1).unwrap()
}

fn restore(sandbox: &Sandbox, replica: &Backend, flags: &[&str]) -> (Output, PathBuf) {
    let output = sandbox.fresh_path(".db");
    let restore = sandbox.sidecar(["restore"]).args(flags).arg("-o").arg(&output);
    (restore.arg(replica.url()).on(replica).run(), output)
}

#[track_caller]
fn assert_gives(sandbox: &Sandbox, replica: &Backend, flags: &[&str], rows: &Rows) {
    sqlite::assert_rows(rows, sandbox.restore(Tool::Ours, replica, flags));
}

#[track_caller]
fn assert_fails(sandbox: &Sandbox, replica: &Backend, flags: &[&str], words: &str) {
    let (run, output) = restore(sandbox, replica, flags);
    run.assert_code(1).assert_says(words);
    assert!(!output.exists());
}

fn copy_of(sandbox: &Sandbox, replica: &Backend, kind: Kind) -> Backend {
    let copy = sandbox.backend(kind);
    replica.keys().iter().for_each(|key| copy.put(key, replica.get(key).unwrap()));
    copy
}

fn compressed(content: &[u8]) -> Vec<u8> {
    let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

fn set_time(replica: &Backend, key: &str, time: SystemTime) {
    File::open(replica.folder().join(key)).unwrap().set_modified(time).unwrap();
}

/// Makes the files of 0.3 whose keys have `part` look newer than all else.
fn touch(replica: &Backend, part: &str) {
    let later = SystemTime::now() + Duration::from_secs(60);
    let keys = replica.keys().into_iter().filter(|key| key.ends_with(".lz4") && key.contains(part));
    keys.for_each(|key| set_time(replica, &key, later));
}
