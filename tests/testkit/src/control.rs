//! A client of the control socket, ours or Litestream's.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::PATIENCE;
use crate::http::{self, Reply};

#[derive(Clone, Debug)]
pub struct Control {
    pub path: PathBuf,
}

impl Control {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    /// Any request. An error means that no reply came.
    pub fn request(&self, method: &str, target: &str, body: &str) -> io::Result<Reply> {
        let stream = UnixStream::connect(&self.path)?;
        stream.set_read_timeout(Some(PATIENCE * 2))?;
        let headers = [("host", "localhost"), ("content-type", "application/json")];
        http::exchange(stream, method, target, &headers, body.as_bytes())
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Reply {
        self.request("GET", target, "").expect("a reply on the control socket")
    }

    #[track_caller]
    pub fn post(&self, target: &str, body: &Value) -> Reply {
        self.request("POST", target, &body.to_string()).expect("a reply on the control socket")
    }

    pub fn answers(&self) -> bool {
        self.request("GET", "/info", "").is_ok_and(|reply| reply.status == 200)
    }

    /// `POST /sync` with `wait`: the acknowledged TXID, or why there is none.
    pub fn try_ack(&self, db: &Path, timeout_seconds: u64) -> Result<u64, String> {
        let body = json!({ "path": db, "wait": true, "timeout": timeout_seconds });
        let reply =
            self.request("POST", "/sync", &body.to_string()).map_err(|error| error.to_string())?;
        match reply.status {
            200 => Ok(reply.json()["replicated_txid"].as_u64().expect("a replicated_txid")),
            status => Err(format!("{status} {}", reply.text())),
        }
    }

    #[track_caller]
    pub fn ack(&self, db: &Path) -> u64 {
        self.try_ack(db, PATIENCE.as_secs()).expect("an acknowledgement")
    }
}
