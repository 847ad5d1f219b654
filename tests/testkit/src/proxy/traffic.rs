//! What went through a proxy.

use std::fmt;
use std::time::{Duration, Instant};

use crate::http::Head;

#[derive(Clone)]
pub struct Request {
    pub method: String,
    /// The path and query, with percent escapes decoded. GCS's key is added if it is in the body.
    pub target: String,
    /// The first line and the headers.
    pub head: String,
    pub arrived: Instant,
    /// For its connection to open, before it arrived.
    pub waited: Duration,
    /// The server's answer, once it has given one.
    pub status: Option<u16>,
    pub body_bytes: u64,
}

impl Request {
    pub(super) fn new(head: &Head, body: &[u8], arrived: Instant, waited: Duration) -> Self {
        let mut target =
            percent_encoding::percent_decode_str(head.word(1)).decode_utf8_lossy().into_owned();
        if target.contains("uploadType=multipart") {
            let start = String::from_utf8_lossy(&body[..body.len().min(4096)]);
            let name = start.split_once(r#""name":""#).and_then(|(_, rest)| rest.split('"').next());
            target.extend(name.map(|name| format!("&name={name}")));
        }
        let body_bytes = body.len() as u64;
        let (method, head) = (head.word(0).to_owned(), head.0.clone());
        Self { method, target, head, arrived, waited, status: None, body_bytes }
    }

    pub fn header(&self, name: &str) -> Option<String> {
        Head(self.head.clone()).header(name).map(str::to_owned)
    }

    /// A listing of keys.
    pub fn is_list(&self) -> bool {
        let (path, query) = self.target.split_once('?').unwrap_or((&self.target, ""));
        let on_gcs = path.starts_with("/storage/v1/b/") && path.ends_with("/o");
        let in_query = ["list-type=", "prefix=", "comp=list"].iter().any(|it| query.contains(it));
        self.method == "PROPFIND" || (self.method == "GET" && (on_gcs || in_query))
    }

    pub fn is_download(&self) -> bool {
        self.method == "GET" && !self.is_list()
    }

    /// About the throwaway object with which the product tests a store. That is neither an upload nor
    /// a deletion of the replica's files, but it is a write.
    pub fn is_probe(&self) -> bool {
        self.target.contains(".swamp-sidecar-probe-")
    }

    /// One key, or a batch of them.
    pub fn is_delete(&self) -> bool {
        let is_batch = self.method == "POST" && self.target.contains("?delete");
        (self.method == "DELETE" || is_batch) && !self.is_probe()
    }

    /// A whole object, or any step of an upload in parts.
    pub fn is_upload(&self) -> bool {
        self.is_write() && !self.is_delete() && !self.is_probe()
    }

    /// Anything that could change the bucket.
    pub fn is_write(&self) -> bool {
        !matches!(self.method.as_str(), "GET" | "HEAD" | "PROPFIND" | "OPTIONS")
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.status.map_or("unanswered".into(), |status| status.to_string());
        write!(f, "{} {} ({} bytes): {status}", self.method, self.target, self.body_bytes)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    /// In order of arrival.
    pub requests: Vec<Request>,
    pub connections: usize,
    /// Bytes of bodies, from the client.
    pub bytes_up: u64,
    /// Bytes of bodies, to the client.
    pub bytes_down: u64,
    /// Bytes of first lines and headers, both ways.
    pub bytes_of_heads: u64,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.bytes_up + self.bytes_down + self.bytes_of_heads
    }

    /// The longest chain of requests of which each may have waited for the answer to the one before,
    /// in round trips of the proxy's `latency`. Waiting for a connection counts, and other time does not.
    pub fn round_trips(&self, latency: Duration) -> usize {
        let mut chains: Vec<(Instant, Duration)> = Vec::new();
        for Request { arrived, waited, .. } in &self.requests {
            let earlier = chains.iter().filter(|(answered, _)| *answered <= *arrived - *waited);
            let before = earlier.map(|&(_, length)| length).max().unwrap_or_default();
            chains.push((*arrived + latency, before + *waited + latency));
        }
        let longest = chains.into_iter().map(|(_, length)| length).max().unwrap_or_default();
        longest.div_duration_f64(latency).round() as usize
    }

    /// Without what was sent after a lease's release had been answered, which is the sidecar's work.
    pub fn until_released(mut self, latency: Duration) -> Self {
        let release = self.requests.iter().find(|it| it.target.contains("released-"));
        if let Some(end) = release.map(|it| it.arrived + latency) {
            self.requests.retain(|it| it.arrived - it.waited < end);
        }
        self
    }

    /// For example `count(Request::is_list)`.
    pub fn count(&self, test: impl Fn(&Request) -> bool) -> usize {
        self.requests.iter().filter(|request| test(request)).count()
    }
}
