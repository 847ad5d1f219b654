//! Restoring every database of a lost machine.

use std::time::Duration;

use testkit::{App, Kind, Sandbox, Tool};

use super::Effort;
use super::rig::{Cost, check, timed};
use super::table::Line;
use super::table::Unit::{Bytes, Count, Seconds};

const LATENCY: Duration = Duration::from_millis(50);

pub fn restore_all(effort: Effort) -> Vec<Line> {
    let count = effort.pick(5, 100, 1000);
    let sandbox = Sandbox::new();
    let replicas = sandbox.backend(Kind::Minio);
    let (proxy, distant) = replicas.proxied();
    let names: Vec<_> = (0..count).map(|number| format!("{number}.db")).collect();
    let path = |dir: &str, name: &str| sandbox.path(format!("{dir}/{name}"));
    let ours = |words: &[&str], dir: &str, url: String| {
        let entry = serde_json::json!({ "dir": dir, "pattern": "*.db", "replica": { "url": url } });
        let config = sandbox.write_file("config.yml", format!("dbs: [{entry}]"));
        let command = sandbox.sidecar(words).arg("-config").arg(config);
        Cost::of(command.deadline(Duration::from_secs(600)))
    };
    // Each has a snapshot of about 100 kB, and a commit after it.
    for rows in [72, 12] {
        names.iter().for_each(|name| App::open(path("source", name)).insert(rows));
        ours(&["replicate", "-once"], "source", replicas.url());
    }

    proxy.set_latency(LATENCY);
    let all = ours(&["restore", "-all"], "ours", distant.url());
    let requests = proxy.take_traffic().requests.len();
    // Each takes seconds, so the whole loop would take most of an hour.
    let sample = &names[..effort.pick(1, 5, 20)];
    let one_by_one = timed(|| {
        for name in sample {
            let restore = sandbox.litestream(["restore", "-o"]).arg(path("theirs", name));
            restore.arg(distant.at(name).url()).ok();
        }
    }) / sample.len() as f64;
    let theirs = proxy.take_traffic().requests.len() as f64 / sample.len() as f64;
    let each = [requests as f64 / count as f64, theirs];
    sample.iter().for_each(|it| check(Tool::Litestream, &path("source", it), &path("theirs", it)));
    names.iter().for_each(|it| check(Tool::Ours, &path("source", it), &path("ours", it)));
    let measure = format!(
        "`restore -all` of {count} small databases; S3 at 50 ms. Litestream: a loop over `restore`, scaled up from {}",
        sample.len()
    );
    vec![
        Line::pair(measure, Seconds, [all.seconds, one_by_one * count as f64]).at_most(10.0),
        Line::pair("… requests for each", Count, each),
        Line::new("… CPU", Seconds, all.cpu()),
        Line::new("… peak memory", Bytes, all.peak()),
    ]
}
