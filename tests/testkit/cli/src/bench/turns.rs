//! What a turn on a shared datastore costs.

use std::time::Duration;

use testkit::{Backend, Kind, Sandbox, sqlite};

use super::Effort;
use super::rig::{MB, check, filled, interleaved};
use super::table::Unit::{Bytes, Count, Seconds};
use super::table::{Line, median, medians, percentile};

const A: &str = "a/commits.db";
const B: &str = "b/commits.db";

fn one_row() -> String {
    let mut random = fastrand::Rng::new();
    format!(
        "INSERT INTO records(key, body) VALUES ('{}', '{}')",
        random.u64(..),
        sqlite::row(&mut random)
    )
}

/// Checkout A publishes a database of `size`.
fn publish(sandbox: &Sandbox, datastore: &Backend, size: u64) {
    drop(filled(&sandbox.path(A), size));
    sandbox.write_sql(A, datastore, &one_row()).ok();
}

/// A new checkout reads what `db` has.
fn finish(sandbox: &Sandbox, datastore: &Backend, db: &str) {
    sandbox.on_copy("read", "reader/commits.db", datastore).ok();
    check(testkit::Tool::Ours, &sandbox.path(db), &sandbox.path("reader/commits.db"));
}

pub fn bytes(effort: Effort) -> Vec<Line> {
    let lines = |&megabytes: &u64| {
        let sandbox = Sandbox::new();
        let (proxy, datastore) = sandbox.backend(Kind::Minio).proxied();
        publish(&sandbox, &datastore, megabytes * MB);
        sandbox.on_copy("read", B, &datastore).ok();
        let turn = |db| {
            proxy.take_traffic();
            let seconds = sandbox.write_sql(db, &datastore, &one_row()).ok().elapsed.as_secs_f64();
            (seconds, proxy.traffic())
        };
        let turns: Vec<_> = [B, A].repeat(effort.pick(1, 3, 10)).into_iter().map(turn).collect();
        finish(&sandbox, &datastore, A);
        let bytes = turns.iter().map(|(_, traffic)| traffic.bytes() as f64);
        let measure =
            format!("Two checkouts alternating one-row writes on {megabytes} MB: bytes a turn, S3");
        [
            Line::new(measure, Bytes, median(bytes.clone())).at_most(400e3),
            Line::new("… in the costliest turn", Bytes, percentile(bytes, 100)).at_most(400e3),
            Line::new(
                "… requests",
                Count,
                median(turns.iter().map(|(_, traffic)| traffic.requests.len() as f64)),
            ),
            Line::new("… time", Seconds, median(turns.iter().map(|(seconds, _)| *seconds))),
        ]
    };
    effort.pick(&[1][..], &[20], &[20, 200]).iter().flat_map(lines).collect()
}

/// All of the wall time counts as round trips, the work in between too.
pub fn round_trips(effort: Effort) -> Vec<Line> {
    const LATENCY: Duration = Duration::from_millis(100);
    let sandbox = Sandbox::new();
    let (proxy, datastore) = sandbox.backend(Kind::Minio).proxied();
    publish(&sandbox, &datastore, MB);
    proxy.set_latency(LATENCY);
    let samples = interleaved(effort.pick(1, 3, 7), |side| {
        proxy.take_traffic();
        let command = match side {
            0 => sandbox.write_sql(A, &datastore, &one_row()),
            _ => sandbox.on_copy("read", A, &datastore),
        };
        (command.ok().elapsed.div_duration_f64(LATENCY), proxy.traffic().requests.len() as f64)
    });
    finish(&sandbox, &datastore, A);
    let (trips, requests) =
        (medians(&samples, |sample| sample.0), medians(&samples, |sample| sample.1));
    vec![
        Line::new("A warm `write`: wall time in round trips, S3 at 100 ms", Count, trips[0])
            .at_most(12.0),
        Line::new("… requests", Count, requests[0]),
        Line::new(
            "`read` of a current copy: wall time in round trips, S3 at 100 ms",
            Count,
            trips[1],
        )
        .at_most(5.0),
        Line::new("… requests", Count, requests[1]),
    ]
}

pub fn overhead_on_a_folder(effort: Effort) -> Vec<Line> {
    let sandbox = Sandbox::new();
    let datastore = sandbox.backend(Kind::Folder);
    publish(&sandbox, &datastore, MB);
    // Its connection stays open, as the sidecar's does, so that the shell's exit is no checkpoint.
    let plain = filled(&sandbox.path("plain.db"), MB);
    // A program that must be looked up is started by `fork`, which is slow once we are large.
    let shell = sandbox.command("sh").args(["-c", "command -v sqlite3"]).ok().stdout;
    let samples = interleaved(effort.pick(2, 30, 200), |side| {
        let command = match side {
            0 => sandbox.write_sql(A, &datastore, &one_row()),
            _ => sandbox.command(shell.trim_end()).arg(&plain.path).arg(one_row()),
        };
        command.ok().elapsed.as_secs_f64()
    });
    finish(&sandbox, &datastore, A);
    let [within, alone] = medians(&samples, |seconds| *seconds);
    vec![
        Line::new(
            "A warm `write` on a folder, over the command's own time",
            Seconds,
            within - alone,
        )
        .at_most(0.030),
        Line::new("… p99", Seconds, percentile(samples[0].iter().copied(), 99) - alone),
    ]
}
