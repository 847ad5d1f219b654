//! `data put` and `data get` of large content, beside a plain copy of the same bytes.

use std::fs::{self, File};
use std::hint::black_box;
use std::{io, thread};

use commit_log::format::Sha256;
use testkit::{Backend, Cmd, Kind, Sandbox, Tool};

use super::Effort;
use super::rig::{Cost, MB, curl, interleaved, timed};
use super::table::Unit::{Bytes, Seconds};
use super::table::{Line, median};

/// The floor hashes from memory, takes no turn, and hands over bytes before it has checked them.
const NEAR_THE_FLOOR: f64 = 1.25;

pub fn put_and_get(effort: Effort) -> Vec<Line> {
    let size = effort.pick(1, 100, 400) * MB;
    let mut content = vec![0; size as usize];
    fastrand::Rng::with_seed(1).fill(&mut content);
    let mut lines = Vec::new();
    for (kind, place) in [(Kind::Folder, "folder"), (Kind::Minio, "S3 on loopback")] {
        let sandbox = Sandbox::new();
        sandbox.write_file("in", &content);
        let mut hashed = Vec::new();
        let [ours, plain] = interleaved(effort.pick(1, 2, 3), |side| {
            if side == 1 {
                let store = sandbox.backend(kind);
                hashed.push([0, 1].map(|step| {
                    beside_both_hashes(&content, || plain_step(&sandbox, &store, step))
                }));
                fs::remove_file(sandbox.path("out")).expect("the output");
                store.clear();
            }
            let store = sandbox.backend(kind);
            let costs = [through_the_log, plain_copy][side](&sandbox, &store);
            assert!(fs::read(sandbox.path("out")).expect("the output") == content, "wrong content");
            fs::remove_file(sandbox.path("out")).expect("the output");
            store.clear();
            costs
        });
        for (step, command) in ["put", "get"].into_iter().enumerate() {
            let floor = median(plain.iter().map(|costs| costs[step].seconds));
            let figure = |of: fn(&Cost) -> f64| median(ours.iter().map(|costs| of(&costs[step])));
            let measure = format!("`data {command}` of {}; {place}", Bytes.show(size as f64));
            let seconds = figure(|cost| cost.seconds);
            let hashing = median(hashed.iter().map(|seconds| seconds[step]));
            lines.extend([
                Line::new(measure, Seconds, seconds).floor(floor).at_most(1.5 * floor),
                Line::new("… beside that copy with the format's two hashes", Seconds, seconds)
                    .floor(hashing)
                    .at_most(NEAR_THE_FLOOR * hashing),
                Line::new("… CPU", Seconds, figure(Cost::cpu)),
                Line::new("… peak memory", Bytes, figure(Cost::peak)).at_most(100e6),
            ]);
        }
    }
    lines
}

fn shell(sandbox: &Sandbox, script: &str) -> Cmd {
    sandbox.command("sh").args(["-c", script]).arg(Tool::Ours.path())
}

fn through_the_log(sandbox: &Sandbox, store: &Backend) -> [Cost; 2] {
    let db = sandbox.fresh_path(".db");
    let data = |words: &str| {
        let command = shell(sandbox, &format!(r#"exec "$0" data {words}"#)).on(store);
        Cost::of(command.env("SWAMP_SIDECAR_DB", &db).env("SWAMP_SIDECAR_REPLICA", store.url()))
    };
    data("put first < /dev/null");
    let costs = [data("put large < in"), data("get large > out")];
    sandbox.sidecar(["shutdown", "--db"]).arg(&db).ok();
    costs
}

fn plain_copy(sandbox: &Sandbox, store: &Backend) -> [Cost; 2] {
    [0, 1].map(|step| plain_step(sandbox, store, step))
}

/// Step 0 is the way up, and 1 the way down. On a folder, a copy that is flushed to disk and one back
/// that is not, as with `put` and `get`. On S3, one object by `curl`.
fn plain_step(sandbox: &Sandbox, store: &Backend, step: usize) -> Cost {
    if store.kind != Kind::Folder {
        return curl(sandbox, store, ["-T in", "-o out"][step], "plain");
    }
    let stored = store.folder().join("plain");
    fs::create_dir_all(store.folder()).expect("the folder");
    let copy = |from, to| -> io::Result<File> {
        let mut to = File::create(to)?;
        io::copy(&mut File::open(from)?, &mut to).map(|_| to)
    };
    let seconds = timed(|| match step {
        0 => copy(sandbox.path("in"), stored).and_then(|file| file.sync_all()).expect("a copy"),
        _ => copy(stored, sandbox.path("out")).map(drop).expect("a copy"),
    });
    Cost { seconds, usage: Default::default(), traffic: Default::default(), stdout: String::new() }
}

/// swamp's format has a digest of each chunk and one of the whole. Each gets a thread.
fn beside_both_hashes(content: &[u8], copy: impl FnOnce() -> Cost) -> f64 {
    timed(|| {
        thread::scope(|scope| {
            for size in [16 << 20, content.len()] {
                scope
                    .spawn(move || black_box(Vec::from_iter(content.chunks(size).map(Sha256::of))));
            }
            copy()
        })
    })
}
