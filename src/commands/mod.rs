//! One file for each command. Its help is the doc comment of its `Args`.

mod completions;
mod data;
mod databases;
mod diff;
mod encrypt;
mod history;
mod info;
mod lease;
mod lineage;
mod list;
mod ltx;
mod man;
mod mcp;
mod query;
mod read;
mod register;
mod replicate;
mod reset;
mod restore;
mod rollback;
mod shutdown;
mod start;
mod status;
mod stop;
mod supervise;
mod sync;
mod tag;
mod unregister;
mod verify;
mod version;
mod write;

use std::process::ExitCode;

use clap::CommandFactory;

use crate::cli::{PROGRAM, with_key_flags};

/// Keeps a SQLite database in a bucket.
///
/// It replaces Litestream 0.5, with the same commands, config file and replica format, and adds
/// turns: several machines write one database, one at a time, through `write` and `read`.
#[derive(clap::Parser)]
#[command(name = PROGRAM, version, max_term_width = 100, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

const EXAMPLES: &str = "\
Examples:
  swamp-sidecar replicate app.db s3://bucket/app
  swamp-sidecar write --db app.db --replica s3://bucket/app -- sqlite3 app.db 'create table t(x)'
  swamp-sidecar help restore";

/// Every command and flag.
pub fn definition() -> clap::Command {
    Cli::command().bin_name(PROGRAM).mut_subcommands(with_key_flags)
}

/// The same, less the commands that only programs run.
fn public_definition() -> clap::Command {
    let all = definition();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    clap::Command::new(PROGRAM)
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .long_about(all.get_long_about().cloned().unwrap_or_default())
        .after_help(EXAMPLES)
        .disable_help_subcommand(true)
        .subcommands(shown)
}

#[derive(clap::Subcommand)]
pub enum Command {
    Replicate(replicate::Args),
    Restore(restore::Args),
    Ltx(ltx::Args),
    Databases(databases::Args),
    Status(status::Args),
    Reset(reset::Args),
    Info(info::Args),
    List(list::Args),
    Sync(sync::Args),
    Start(start::Args),
    Stop(stop::Args),
    Register(register::Args),
    Unregister(unregister::Args),
    Version(version::Args),
    Write(write::Args),
    Read(read::Args),
    History(history::Args),
    Query(query::Args),
    Diff(diff::Args),
    Tag(tag::Args),
    Rollback(rollback::Args),
    Encrypt(encrypt::Args),
    Lineage(lineage::Args),
    Lease(lease::Args),
    Verify(verify::Args),
    Shutdown(shutdown::Args),
    Data(data::Args),
    Mcp(mcp::Args),
    Completions(completions::Args),
    Man(man::Args),
    #[command(name = "__swamp_v3_replication_supervisor", hide = true)]
    Supervise(supervise::Args),
}

impl Command {
    /// Whether its threads allocate so much that they would queue for a single heap.
    pub fn needs_several_heaps(&self) -> bool {
        matches!(self, Self::Data(args) if args.is_compaction())
    }

    pub async fn run(self) -> base::Result<ExitCode> {
        match self {
            Self::Replicate(args) => replicate::run(args).await,
            Self::Restore(args) => restore::run(args).await,
            Self::Ltx(args) => ltx::run(args).await,
            Self::Databases(args) => databases::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Reset(args) => reset::run(args).await,
            Self::Info(args) => info::run(args).await,
            Self::List(args) => list::run(args).await,
            Self::Sync(args) => sync::run(args).await,
            Self::Start(args) => start::run(args).await,
            Self::Stop(args) => stop::run(args).await,
            Self::Register(args) => register::run(args).await,
            Self::Unregister(args) => unregister::run(args).await,
            Self::Version(args) => version::run(args).await,
            Self::Write(args) => write::run(args).await,
            Self::Read(args) => read::run(args).await,
            Self::History(args) => history::run(args).await,
            Self::Query(args) => query::run(args).await,
            Self::Diff(args) => diff::run(args).await,
            Self::Tag(args) => tag::run(args).await,
            Self::Rollback(args) => rollback::run(args).await,
            Self::Encrypt(args) => encrypt::run(args).await,
            Self::Lineage(args) => lineage::run(args).await,
            Self::Lease(args) => lease::run(args).await,
            Self::Verify(args) => verify::run(args).await,
            Self::Shutdown(args) => shutdown::run(args).await,
            Self::Data(args) => data::run(args).await,
            Self::Mcp(args) => mcp::run(args).await,
            Self::Completions(args) => completions::run(args),
            Self::Man(args) => man::run(args),
            Self::Supervise(args) => supervise::run(args).await,
        }
    }
}
