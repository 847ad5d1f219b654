//! Seeded runs of the product on real SQLite, with the store, the clock and the processes injected.
//!
//! A seed's remainder by 3 picks its scenario: `replicate`, or `turns` on plain SQL or on a commit
//! log. The seeds from a million on run `failover`. A judge compares the bucket with the model in `history` after every change to it.
//! `scripts/simulate` runs other seeds, or prints the trace of one.

mod bucket;
mod failover;
mod history;
mod litestream;
mod network;
mod process;
mod replicate;
mod runner;
mod turns;
mod workload;
mod world;

use std::ops::Range;

use self::runner::{run_seed, run_seeds};
use self::world::Trace;
use crate::support::{Kind, Sandbox, Tool};

const SEEDS: Range<u64> = 0..300;

/// The limits that the manual states. Each may be met in one seed of 200.
const EXCUSED: [&str; 4] = [
    replicate::FALSE_ALARM,
    replicate::TAGGED_BURIAL,
    replicate::LATE_UPLOAD,
    turns::OLDER_AFTER_KILL,
];

/// What the seeds must reach between them, besides a crash at every named point that they pass.
const MUST_REACH: &[&str] = &[
    "a turn is acknowledged",
    "a sync is acknowledged",
    "a read",
    "a restore",
    "a request is lost",
    "a reply is lost",
    "a request hangs",
    "a request arrives late",
    "a request outlives its sender",
    "a request meets an outage",
    "a process pauses",
    "a clock jumps",
    "a host is renamed",
    "an endpoint is spelled anew",
    "a lease is taken over",
    "a failed turn goes back",
    "a writer queues",
    "a waiter is passed over",
    "a writer is fenced",
    "a writer moves to the next fence",
    "a sidecar is killed",
    "a sidecar exits idle",
    "a superseded sidecar exits",
    "a sidecar stops for another writer",
    "a database is refused",
    "a database is caught up",
    "commits survive only in a kept copy",
    "an older file is put back",
    "the database is deleted",
    "the folder is copied",
    "a listed point is read",
    "a tag outlives its point",
    "a tag is deleted",
    "a rollback beside a sidecar",
    "a rollback on its own",
    "a file is written to level 1",
    "a file is written to level 2",
    "a file is written to level 3",
    "a file is written to level 9",
    "a file goes between its listing and its download",
    "a replica that lost files is mended",
    "a lineage is collected",
    "a sidecar takes over a collection",
    "reached \"turn: next fence created beside the look\"",
    "reached \"turn: fence created beside the second look\"",
    "reached \"turn: the first look stands\"",
    "reached \"turn: released beside the check\"",
    "reached \"seed: stored, not yet recorded\"",
    "reached \"restore: installed, not yet recorded\"",
    "a crash during a seeding copy",
    "a seeding copy loses its parent",
    "a copy catches up",
    "a copy is restored in full",
    "a copy is altered behind our back",
    "a copy is deleted",
    "a copy is replaced by its backup",
    "a log is wound back in place",
    "a copy is wound back in place",
    "a replica is mistyped",
    "local changes are refused",
    "a write is told to Publish local changes",
    "a write is told to Discard local changes",
    "a long turn publishes as it goes",
    "a lineage is kept for its uploads",
    "a copy with unpublished commits is kept",
    "a restore runs under an open connection",
    "a restore drops commits past the mark",
    "a point is restored",
    "a point is tagged",
    "a tag outlives its point",
    "a database is rolled back",
    "a rollback restates a version",
    "a file of the history is deleted",
    "a version is deleted",
    "a version expires",
    "a commit log is compacted",
    "swamp reads a version",
    "swamp sweeps a chunk",
    "the application runs VACUUM",
    "the application runs PRAGMA wal_checkpoint(TRUNCATE)",
];

/// `SIMULATION_SEEDS=FIRST..END` replaces the seeds. A single seed prints its trace.
#[test]
fn the_promises_hold_in_every_seed() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(SEEDS, |text| {
        let (first, end) = text.split_once("..").expect("SIMULATION_SEEDS is FIRST..END");
        first.parse().expect("a first seed")..end.parse().expect("an end")
    });
    let count = seeds.clone().count();
    if count == 1 {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        log.without_time().with_target(false).with_test_writer().init();
    }
    let (reached, failures) =
        run_seeds(seeds.clone(), if count == 1 { || Trace::Printed } else { || Trace::Off });
    for (what, times) in reached.iter().filter(|_| count > 1) {
        println!("{times:>9}  {what}");
    }
    println!("{} of {count} seeds failed", failures.len());
    assert!(failures.is_empty(), "`scripts/simulate --seed {}` shows how", failures[0]);

    if count >= SEEDS.count() {
        for excused in EXCUSED {
            let times = reached.get(excused).copied().unwrap_or(0);
            assert!(times <= count as u64 / 200, "{times} times in {count} seeds, {excused}");
        }
        let is_failover = seeds.start >= failover::FIRST_SEED;
        let points = reached.keys().filter_map(|what| what.strip_prefix("reached "));
        let crashes = points.map(|point| format!("a crash at {point}"));
        let events = if is_failover { failover::MUST_REACH } else { MUST_REACH };
        let wanted = events.iter().map(|&what| what.to_owned()).chain(crashes);
        let missed: Vec<_> = wanted.filter(|what| !reached.contains_key(what)).collect();
        assert!(missed.is_empty(), "the seeds {seeds:?} never reach {missed:#?}");
    }
}

#[test]
fn one_instance_at_a_time_acknowledges_in_every_seed() {
    let (reached, failures) = run_seeds(failover::SEEDS, || Trace::Off);
    assert!(failures.is_empty(), "`scripts/simulate --seed {}` shows how", failures[0]);
    let missed: Vec<_> =
        failover::MUST_REACH.iter().filter(|&&it| !reached.contains_key(it)).collect();
    assert!(missed.is_empty(), "the seeds never reach {missed:#?}");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in (0..18).chain(failover::SEEDS.take(2)) {
        let [first, second] = [(); 2].map(|()| run_seed(seed, Trace::Kept(Vec::new())).trace);
        assert!(first.len() > 100, "seed {seed} did next to nothing: {first:#?}");
        let difference = first.iter().zip(&second).find(|(first, second)| first != second);
        assert_eq!(difference, None, "seed {seed}");
        assert_eq!(first.len(), second.len(), "seed {seed}");
    }
}

/// It also shows that the simulation's own reading of a replica is Litestream's.
#[test]
fn litestream_restores_what_a_seed_leaves() {
    let sandbox = Sandbox::new();
    for seed in 0..9 {
        let files = run_seed(seed, Trace::Off).end.unwrap();
        let replica = sandbox.backend(Kind::Folder).at(&seed.to_string());
        files.0.iter().for_each(|(name, file)| replica.put(&name.in_folder(), &file.bytes));
        let restored = std::fs::read(sandbox.restore(Tool::Litestream, &replica, &[])).unwrap();
        assert!(restored == files.restore(files.newest()).unwrap().concat(), "seed {seed}");
    }
}

/// They reach what the first seeds do not, such as a head that expires while it is being installed.
#[test]
fn the_promises_hold_in_rare_seeds() {
    for seed in [
        606, 693, 801, 837, 1226, 1602, 1764, 2397, 2799, 2931, 2999, 3258, 3681, 4034, 4203, 4314,
        5479, 5485, 8010, 8281, 29213, 31325, 32850, 34391, 41649, 43467, 44784, 71400, 81789,
        88410, 94715, 1001162, 1001172, 1002334, 1073798, 1108956, 1111679, 1122243, 1160023,
        1181600,
    ] {
        assert_eq!(run_seeds(seed..seed + 1, || Trace::Off).1, [0; 0]);
    }
}
