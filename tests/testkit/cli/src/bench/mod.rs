//! The benchmark. Each row is a function that runs its workload and returns lines of the table.
//!
//! The two programs take turns within a row, each on a database and a replica of its own, and every
//! run ends with a restore that is compared with its source.

mod application;
mod commands;
mod commit_log;
mod content;
mod crowd;
mod encryption;
mod failover;
mod generations;
mod growth;
mod history;
mod machine;
mod many;
mod other_stores;
mod queries;
mod replicas;
mod rig;
mod size;
mod start;
mod syncs;
mod table;
mod transfers;
mod turns;

use std::panic::catch_unwind;
use std::process::ExitCode;
use std::time::Instant;

use clap::builder::PossibleValuesParser;
use table::Line;

type Row = (&'static str, fn(Effort) -> Vec<Line>);

const ROWS: &[Row] = &[
    ("sync-folder", syncs::on_a_folder),
    ("sync-s3", syncs::on_s3),
    ("replicas", replicas::two_beside_one),
    ("idle", syncs::idle_then_one),
    ("unforced", syncs::unforced),
    ("start", start::to_first_acknowledgement),
    ("restore-small", transfers::small_restore),
    ("restore-files", transfers::restore_of_many_files),
    ("azure", other_stores::azure),
    ("sftp", other_stores::sftp),
    ("webdav", other_stores::webdav),
    ("nats", other_stores::nats),
    ("oss", other_stores::oss),
    ("restore-all", machine::restore_all),
    ("restore-0.3", generations::restore),
    ("large", transfers::large_upload_and_restore),
    ("encrypted-sync", encryption::acknowledgement),
    ("encrypted-large", encryption::large_upload_and_restore),
    ("query", queries::by_key_and_by_scan),
    ("query-vfs", queries::beside_litestreams_vfs),
    ("query-memory", queries::memory),
    ("extension", queries::extension),
    ("restart", transfers::restart),
    ("memory", application::memory_under_load),
    ("application", application::commit_latency_and_lock_errors),
    ("databases", many::databases),
    ("growth", growth::tenfold),
    ("hand-over", failover::hand_over),
    ("failover", failover::after_a_failure),
    ("lease-idle", failover::idle_requests),
    ("turn-bytes", turns::bytes),
    ("turn-trips", turns::round_trips),
    ("turn-folder", turns::overhead_on_a_folder),
    ("turn-size", size::twentyfold),
    ("turn-queue", crowd::sixteen_writers),
    ("history", history::storage),
    ("commit-log", commit_log::at_scale),
    ("content", content::put_and_get),
    ("commands", commands::on_every_store),
];

#[derive(clap::Args)]
pub struct Args {
    /// The rows to run; all of them by default.
    #[arg(value_parser = PossibleValuesParser::new(ROWS.iter().map(|(name, _)| name)))]
    rows: Vec<String>,
    /// Fewer repetitions, shorter waits, and none of the largest sizes.
    #[arg(long)]
    quick: bool,
    /// Tiny sizes, only to see that each row runs.
    #[arg(long, conflicts_with = "quick")]
    smoke: bool,
}

#[derive(Clone, Copy)]
enum Effort {
    Smoke,
    Quick,
    Full,
}

impl Effort {
    fn pick<T>(self, smoke: T, quick: T, full: T) -> T {
        match self {
            Self::Smoke => smoke,
            Self::Quick => quick,
            Self::Full => full,
        }
    }
}

/// A missed target is a result. Only a row that breaks, as on a wrong restore, fails the run.
pub fn run(Args { rows, quick, smoke }: Args) -> ExitCode {
    let effort = match (smoke, quick) {
        (true, _) => Effort::Smoke,
        (_, true) => Effort::Quick,
        _ => Effort::Full,
    };
    let mut status = ExitCode::SUCCESS;
    println!("{}\n\n{}", machine(), table::HEADER);
    for (name, row) in
        ROWS.iter().filter(|(name, _)| rows.is_empty() || rows.iter().any(|row| row == name))
    {
        let start = Instant::now();
        match catch_unwind(|| row(effort)) {
            Ok(lines) => lines.iter().for_each(|line| println!("{line}")),
            Err(_) => {
                println!("| `{name}` broke; see above | | | | | | **no** |");
                status = ExitCode::FAILURE;
            }
        }
        eprintln!("{name} took {} s", start.elapsed().as_secs());
    }
    status
}

fn machine() -> String {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let cores = std::thread::available_parallelism().expect("a number of cores");
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = load.split(' ').next().unwrap_or_default();
    format!(
        "{cores} cores of {}; load average {load} at the start.",
        model.map_or("an unknown CPU", |(_, model)| model)
    )
}
