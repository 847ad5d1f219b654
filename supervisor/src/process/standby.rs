//! A process that connects to the bucket and loads the page table while its turn gets the copy ready,
//! and only then becomes the sidecar.

use base::sys::process;
use base::{Error, Result};
use tokio::io::{AsyncBufReadExt, BufReader};

/// The config that the sidecar will have, and the sign to start.
pub struct Standby(tokio::io::Lines<BufReader<tokio::fs::File>>);

impl Standby {
    pub async fn read() -> Result<(Self, String)> {
        let mut lines = BufReader::new(tokio::fs::File::from(process::take_stdin()?)).lines();
        let line = lines.next_line().await?.unwrap_or_default();
        Ok((Self(lines), serde_json::from_str(&line).map_err(Error::usage)?))
    }

    /// False if the turn has ended, or needs another sidecar.
    pub async fn wait_for_call(mut self) -> bool {
        matches!(self.0.next_line().await, Ok(Some(_)))
    }
}
