//! The command line: arguments, output and exit statuses.

mod checkout;
mod cli;
mod commands;
mod datastore_history;
mod interruption;
mod logging;
mod output;
mod parse;
mod progress;
mod rows;
mod timeline;

use std::process::ExitCode;

/// Enough for every core to hash and for slow disks to overlap, however many databases there are.
const BLOCKING_THREADS_MAX: usize = 24;

fn main() -> ExitCode {
    let (command, dialect) = match parse::parse(std::env::args_os().skip(1).collect()) {
        Ok(parsed) => parsed,
        Err(status) => return status,
    };
    if !command.needs_several_heaps() {
        base::sys::platform::tune_allocator();
    }
    logging::install();
    if dialect == cli::Dialect::Litestream {
        logging::as_litestream();
    }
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
