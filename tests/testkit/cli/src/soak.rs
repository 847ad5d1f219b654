//! One `replicate` under a steady writer, with a day's compaction and retention in each half minute.
//!
//! The database keeps its size, so whatever else grows is a leak.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{App, Backend, Kind, Sandbox, Tool, Usage, Writer, assert_same_bytes, sqlite};
use walkdir::WalkDir;

#[derive(clap::Args)]
pub struct Args {
    /// How long to run.
    #[arg(default_value_t = 60, value_parser = clap::value_parser!(u64).range(3..))]
    minutes: u64,
    /// Lets the replica grow, to show that the check can fail.
    #[arg(long)]
    without_retention: bool,
}

const SETTINGS: &str = "levels: [{interval: 3s}, {interval: 6s}, {interval: 12s}]
l0-retention: 10s
l0-retention-check-interval: 3s
snapshot: {interval: 15s, retention: 30s}";
const LEVELS: [u8; 5] = [0, 1, 2, 3, 9];

const RECORDS: usize = 2000;
const COMMIT_PACE: Duration = Duration::from_millis(50);
/// It shares no factor with the intervals above, so the samples fall on all parts of their cycles.
const SAMPLE_PACE: Duration = Duration::from_millis(2300);
/// By then retention has begun.
const WARM_UP_MIN: Duration = Duration::from_secs(60);

const KIB: f64 = 1024.0;
const MIB: f64 = KIB * KIB;

struct Sample {
    at: Duration,
    usage: Usage,
    wal_bytes: u64,
    state: Files,
    replica: Files,
}

struct Files {
    count: usize,
    bytes: u64,
}

impl FromIterator<u64> for Files {
    fn from_iter<Sizes: IntoIterator<Item = u64>>(sizes: Sizes) -> Self {
        let sizes = Vec::from_iter(sizes);
        Self { count: sizes.len(), bytes: sizes.iter().sum() }
    }
}

/// A quantity is flat if its late mean is at most a tenth above its early mean, plus `slack`.
struct Gauge {
    name: &'static str,
    slack: f64,
    read: fn(&Sample) -> f64,
}

const GAUGES: [Gauge; 8] = [
    Gauge { name: "Memory, MiB", slack: 1.0, read: |it| it.usage.resident_bytes as f64 / MIB },
    Gauge { name: "Descriptors", slack: 2.0, read: |it| it.usage.descriptors as f64 },
    Gauge { name: "Threads", slack: 2.0, read: |it| it.usage.threads as f64 },
    Gauge { name: "WAL, MiB", slack: 2.0, read: |it| it.wal_bytes as f64 / MIB },
    // Its two logs start afresh at 256 and 32 KiB, which takes longer than a short run.
    Gauge { name: "State folder, KiB", slack: 150.0, read: |it| it.state.bytes as f64 / KIB },
    Gauge { name: "State folder, files", slack: 1.0, read: |it| it.state.count as f64 },
    Gauge { name: "Replica, MiB", slack: 1.0, read: |it| it.replica.bytes as f64 / MIB },
    Gauge { name: "Replica, files", slack: 3.0, read: |it| it.replica.count as f64 },
];

pub fn run(Args { minutes, without_retention }: Args) -> ExitCode {
    let sandbox = Sandbox::new();
    let (db, replica) = (sandbox.path("app.db"), sandbox.backend(Kind::S3));
    let mut app = App::open(&db);
    app.insert(RECORDS);
    let settings = format!("{SETTINGS}\nretention: {{enabled: {}}}", !without_retention);
    let mut replicator = sandbox.replicate(Tool::Ours, &db, &replica, &settings);
    let mut writer = Writer::start(COMMIT_PACE, move || {
        app.update(2);
        true
    });

    let (start, length) = (Instant::now(), Duration::from_secs(minutes * 60));
    let (mut samples, mut seen) = (Vec::new(), BTreeSet::new());
    while start.elapsed() < length {
        sleep(SAMPLE_PACE);
        replicator.ack();
        let objects = replica.sizes();
        samples.push(Sample {
            at: start.elapsed(),
            usage: Usage::of(replicator.pid()).expect("the sidecar is running"),
            wal_bytes: files_in(&sqlite::companion(&db, "-wal")).bytes,
            state: files_in(&sandbox.path(".app.db-litestream")),
            replica: objects.values().copied().collect(),
        });
        seen.extend(objects.into_keys());
    }
    let commits = writer.stop().len();
    replicator.ack();
    replicator.stop().assert_ok();
    for tool in [Tool::Ours, Tool::Litestream] {
        assert_same_bytes(&db, sandbox.restore(tool, &replica, &[]));
    }

    let cpu = samples.last().expect("a sample").usage.cpu.as_secs_f64();
    println!("{commits} commits in {minutes} minutes, for {cpu:.1} s of the sidecar's CPU.");
    println!("Our restore and Litestream's have the database's bytes.");
    let has_cycled = report_cycles(&seen, &replica);
    samples.retain(|sample| sample.at > WARM_UP_MIN.max(length / 12));
    if report_growth(&samples) && has_cycled {
        println!("Everything stayed flat.");
        return ExitCode::SUCCESS;
    }
    println!("FAILED");
    ExitCode::FAILURE
}

/// Only asks for sizes: opening a file of the database would drop the application's locks.
fn files_in(path: &Path) -> Files {
    let entries = WalkDir::new(path).into_iter().flatten().flat_map(|entry| entry.metadata());
    entries.filter(|entry| entry.is_file()).map(|file| file.len()).collect()
}

/// Whether files of every level came and went. A run in which they did not proves nothing.
fn report_cycles(seen: &BTreeSet<String>, replica: &Backend) -> bool {
    let left = BTreeSet::from_iter(replica.keys());
    let expired = LEVELS.map(|level| {
        let folder = format!("{level:04x}/");
        seen.difference(&left).filter(|key| key.starts_with(&folder)).count()
    });
    println!("Files that came and went in levels {LEVELS:?}: {expired:?}\n");
    !expired.contains(&0)
}

/// Compares the first third of the samples with the last, and returns whether all is flat.
fn report_growth(samples: &[Sample]) -> bool {
    let third = samples.len() / 3;
    let (first, last) = (&samples[..third], &samples[samples.len() - third..]);
    println!("| | Early mean | Late mean | Limit | Peak | |\n|---|---|---|---|---|---|");
    let mut is_all_flat = true;
    for Gauge { name, slack, read } in GAUGES {
        let [early, late] =
            [first, last].map(|part| part.iter().map(read).sum::<f64>() / third as f64);
        let (limit, peak) = (early * 1.1 + slack, samples.iter().map(read).fold(0.0, f64::max));
        let verdict = match late <= limit {
            _ if peak == 0.0 => "NOT FOUND",
            true => "flat",
            false => "GROWS",
        };
        is_all_flat &= verdict == "flat";
        println!("| {name} | {early:.1} | {late:.1} | {limit:.1} | {peak:.1} | {verdict} |");
    }
    println!();
    is_all_flat
}
