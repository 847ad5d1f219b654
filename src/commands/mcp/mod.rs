//! `mcp`, and the server of `mcp-addr`.

#[cfg(feature = "mcp")]
mod catalog;
#[cfg(feature = "mcp")]
mod http;
#[cfg(feature = "mcp")]
mod scope;
#[cfg(feature = "mcp")]
mod server;
#[cfg(feature = "mcp")]
mod tools;

use std::path::PathBuf;
use std::process::ExitCode;

use base::Result;
use daemon::config::Config;

use crate::cli::ConfigArgs;

/// Serve tools to an AI assistant, by the Model Context Protocol on standard input and output
///
/// The tools are Litestream's, with history, query and verify. They reach only the replicas of the
/// config, or the one of --replica, and none overwrites or removes anything. `mcp-addr` in a config
/// makes `replicate` serve them over HTTP.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  swamp-sidecar mcp --config litestream.yml
  swamp-sidecar mcp --replica s3://bucket/app")]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,

    /// One replica or datastore, in place of a config
    #[arg(long, value_name = "URL", conflicts_with = "config")]
    replica: Option<String>,
}

#[cfg(feature = "mcp")]
pub async fn run(args: Args) -> Result<ExitCode> {
    let scope = match &args.replica {
        Some(url) => scope::Scope::of_url(url)?,
        None => scope::Scope::of_config(args.config.load()?, args.config.path()),
    };
    server::Server::new(scope)?.serve_stdio().await.map(|()| ExitCode::SUCCESS)
}

/// Serves HTTP for as long as the process runs. It must be called before SQLite is first used.
#[cfg(feature = "mcp")]
pub fn serve_beside(config: &Config, config_path: PathBuf, addr: &str) -> Result<()> {
    let server = server::Server::new(scope::Scope::of_config(config.clone(), config_path))?;
    http::start(server, addr, config.mcp_token.clone())
}

#[cfg(not(feature = "mcp"))]
pub async fn run(_: Args) -> Result<ExitCode> {
    Err(left_out())
}

#[cfg(not(feature = "mcp"))]
pub fn serve_beside(_: &Config, _: PathBuf, _: &str) -> Result<()> {
    Err(left_out())
}

#[cfg(not(feature = "mcp"))]
fn left_out() -> base::Error {
    base::Error::usage("this build has no MCP server")
        .with_hint("build it with the cargo feature `mcp`")
}
