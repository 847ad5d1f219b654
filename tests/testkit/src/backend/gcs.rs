//! A bucket of fake-gcs-server, through the JSON API.

use std::net::SocketAddr;

use super::escape;
use crate::http::{self, Reply};

pub(super) struct Bucket {
    server: SocketAddr,
    name: String,
}

impl Bucket {
    pub(super) fn create(server: SocketAddr, name: String) -> Self {
        let body = serde_json::json!({ "name": name }).to_string();
        let bucket = Self { server, name };
        bucket.call("POST", "/storage/v1/b?project=test", body.as_bytes()).ok();
        bucket
    }

    fn call(&self, method: &str, target: &str, body: &[u8]) -> Reply {
        http::request(self.server, method, target, &[], body).expect("a reply from the GCS server")
    }

    fn object(&self, key: &str) -> String {
        format!("/storage/v1/b/{}/o/{}", self.name, escape(key))
    }
}

impl super::Store for Bucket {
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)> {
        // Without `maxResults` this server sends everything in one page.
        let page = self
            .call("GET", &format!("/storage/v1/b/{}/o?prefix={}", self.name, escape(prefix)), b"")
            .ok()
            .json();
        let describe = |item: &serde_json::Value| {
            let size = item["size"].as_str().map_or(0, |size| size.parse().expect("a size"));
            (item["name"].as_str().expect("a name").to_owned(), size)
        };
        page["items"].as_array().into_iter().flatten().map(describe).collect()
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let reply = self.call("GET", &format!("{}?alt=media", self.object(key)), b"");
        (reply.status != 404).then(|| reply.ok().body)
    }

    fn put(&self, key: &str, content: &[u8]) {
        let target =
            format!("/upload/storage/v1/b/{}/o?uploadType=media&name={}", self.name, escape(key));
        self.call("POST", &target, content).ok();
    }

    fn delete(&self, key: &str) {
        let reply = self.call("DELETE", &self.object(key), b"");
        if reply.status != 404 {
            reply.ok();
        }
    }
}
