//! What the commands that talk to a running `replicate` share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base::{Code, Error, Result, printable};
use daemon::config::{DEFAULT_SOCKET, expand_path};
use daemon::control::Client;
use daemon::control::wire::{Outcome, Request};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::missing_argument;
use crate::output;

/// `SECONDS` is the default of `-timeout`.
#[derive(clap::Args)]
pub struct SocketArgs<const SECONDS: i64> {
    /// The control socket of a running `replicate`
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,

    /// How long to wait for the answer
    // Each instance of a generic function would share the one static behind `default_value_t`.
    #[arg(long, value_name = "SECONDS", default_value = SECONDS.to_string())]
    pub timeout: i64,

    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl<const SECONDS: i64> SocketArgs<SECONDS> {
    fn client(&self) -> Result<Client> {
        match u64::try_from(self.timeout) {
            Ok(seconds @ 1..) => Ok(Client::new(&self.socket, Duration::from_secs(seconds))),
            _ => Err(Error::usage("timeout must be greater than 0")),
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, command: &str) -> Result<T> {
        self.client()?.get(&format!("/{command}")).await.map_err(|error| failed(command, error))
    }

    pub async fn post(&self, command: &str, request: Request) -> Result<Outcome> {
        let outcome = self.client()?.act(&format!("/{command}"), request).await;
        outcome.map_err(|error| failed(command, error))
    }

    /// Prints an object as JSON, or as a `name: value` line for each field.
    pub fn print(&self, fields: &Value) -> Result<()> {
        if self.json {
            return output::json(fields);
        }
        fields.as_object().into_iter().flatten().try_for_each(|(name, value)| match value {
            Value::String(text) => output::line(format!("{name}: {}", printable(text))),
            other => output::line(format!("{name}: {other}")),
        })
    }

    pub fn shown(&self) -> String {
        self.socket.display().to_string()
    }
}

fn failed(command: &str, error: Error) -> Error {
    if error.has_code(Code::SidecarNotListening) {
        error.with_hint("`replicate` has a socket when its config sets `socket: {enabled: true}`; under -lease, only the holder has")
    } else {
        error.during(format!("{command} failed"))
    }
}

/// The `DB_PATH` argument, made absolute here because the daemon works in another directory.
pub fn database_path(argument: Option<&Path>, command: &str) -> Result<PathBuf> {
    let missing = || missing_argument("database path required", &format!("{command} /path/to/db"));
    expand_path(argument.ok_or_else(missing)?)
}
