//! The command line: arguments, output and exit statuses.

mod allocator;
mod checkout;
mod cli;
mod commands;
mod interruption;
mod logging;
mod output;
mod progress;
mod signals;

use std::process::ExitCode;

/// Enough for every core to hash and for slow disks to overlap, however many databases there are.
const BLOCKING_THREADS_MAX: usize = 24;

fn main() -> ExitCode {
    allocator::tune();
    let (command, dialect) = match cli::parse(std::env::args_os().skip(1).collect()) {
        Ok(parsed) => parsed,
        Err(status) => return status,
    };
    logging::install(dialect);
    run(command).unwrap_or_else(|error| cli::report(&error, dialect))
}

fn run(command: commands::Command) -> base::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(BLOCKING_THREADS_MAX)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command.run());
    // A thread that still waits for standard input must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
