//! What the scripts run.

#[cfg(target_os = "linux")]
mod bench;
mod chaos;
#[cfg(target_os = "linux")]
mod soak;
mod with_s3;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Job {
    /// Runs COMMAND beside an S3 emulator that has one empty bucket and a proxy in front of it.
    ///
    /// COMMAND gets TESTKIT_BUCKET, TESTKIT_ENDPOINT, TESTKIT_PROXY_ENDPOINT, AWS credentials, and
    /// TESTKIT_DIR, a folder that is removed afterwards.
    WithS3(with_s3::Args),
    /// Kills, freezes and cuts off real processes, and checks that every acknowledged commit restores.
    Chaos(chaos::Args),
    /// Measures swamp-sidecar beside Litestream, and prints a Markdown table.
    #[cfg(target_os = "linux")]
    Bench(bench::Args),
    /// Replicates for an hour, and checks that memory, descriptors and files do not grow.
    #[cfg(target_os = "linux")]
    Soak(soak::Args),
}

fn main() -> ExitCode {
    match Job::parse() {
        Job::WithS3(args) => with_s3::run(args),
        Job::Chaos(args) => chaos::run(args),
        #[cfg(target_os = "linux")]
        Job::Bench(args) => bench::run(args),
        #[cfg(target_os = "linux")]
        Job::Soak(args) => soak::run(args),
    }
}
