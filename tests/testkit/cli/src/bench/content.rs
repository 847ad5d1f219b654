//! `data put` and `data get` of large content, beside a plain copy of the same bytes.

use std::fs::{self, File};
use std::io;

use testkit::{Backend, Cmd, Kind, Sandbox, Tool};

use super::Effort;
use super::rig::{Cost, MB, interleaved, timed};
use super::table::Unit::{Bytes, Seconds};
use super::table::{Line, median};

pub fn put_and_get(effort: Effort) -> Vec<Line> {
    let size = effort.pick(1, 100, 400) * MB;
    let mut content = vec![0; size as usize];
    fastrand::Rng::with_seed(1).fill(&mut content);
    let mut lines = Vec::new();
    for (kind, place) in [(Kind::Folder, "folder"), (Kind::Minio, "S3 on loopback")] {
        let sandbox = Sandbox::new();
        sandbox.write_file("in", &content);
        let [ours, plain] = interleaved(effort.pick(1, 2, 3), |side| {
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
            lines.extend([
                Line::new(measure, Seconds, figure(|cost| cost.seconds))
                    .floor(floor)
                    .at_most(1.5 * floor),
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

/// On a folder, a copy that is flushed to disk and one back that is not. On S3, one object by `curl`.
fn plain_copy(sandbox: &Sandbox, store: &Backend) -> [Cost; 2] {
    if store.kind != Kind::Folder {
        let url = format!("{}/{}/{}/plain", store.endpoint(), store.bucket, store.prefix);
        let curl = r#"exec curl -fsS --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 \
            -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" -H x-amz-content-sha256:UNSIGNED-PAYLOAD"#;
        return ["-T in", "-o out"]
            .map(|way| Cost::of(shell(sandbox, &format!("{curl} {way} {url}")).on(store)));
    }
    let stored = store.folder().join("plain");
    fs::create_dir_all(store.folder()).expect("the folder");
    let copy = |from, to| -> io::Result<File> {
        let mut to = File::create(to)?;
        io::copy(&mut File::open(from)?, &mut to).map(|_| to)
    };
    let up = timed(|| {
        copy(sandbox.path("in"), stored.clone()).and_then(|file| file.sync_all()).expect("a copy")
    });
    let down = timed(|| copy(stored.clone(), sandbox.path("out")).expect("a copy"));
    [up, down].map(|seconds| Cost {
        seconds,
        usage: Default::default(),
        traffic: Default::default(),
        stdout: String::new(),
    })
}
