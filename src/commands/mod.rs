//! One file for each command. Its help is the doc comment of its `Args`.

mod completions;
mod data;
mod databases;
mod info;
mod lease;
mod lineage;
mod list;
mod ltx;
mod man;
mod read;
mod register;
mod replicate;
mod reset;
mod restore;
mod shutdown;
mod start;
mod status;
mod status_table;
mod stop;
mod supervise;
mod sync;
mod unregister;
mod verify;
mod version;
mod write;

use std::process::ExitCode;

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
    Lineage(lineage::Args),
    Lease(lease::Args),
    Verify(verify::Args),
    Shutdown(shutdown::Args),
    Data(data::Args),
    Completions(completions::Args),
    Man(man::Args),
    #[command(name = "__swamp_v3_replication_supervisor", hide = true)]
    Supervise(supervise::Args),
}

impl Command {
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
            Self::Lineage(args) => lineage::run(args).await,
            Self::Lease(args) => lease::run(args).await,
            Self::Verify(args) => verify::run(args).await,
            Self::Shutdown(args) => shutdown::run(args).await,
            Self::Data(args) => data::run(args).await,
            Self::Completions(args) => completions::run(args),
            Self::Man(args) => man::run(args),
            Self::Supervise(args) => supervise::run(args).await,
        }
    }
}
