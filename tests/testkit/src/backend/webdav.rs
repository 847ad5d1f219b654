//! A collection of rclone's WebDAV server. It caches listings, so changes must go through it.

use std::net::SocketAddr;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::escape;
use super::folder::Folder;
use crate::http::{self, Reply};
use crate::{ACCESS_KEY, SECRET_KEY};

pub(super) struct Collection {
    server: SocketAddr,
    name: String,
    files: Folder,
}

impl Collection {
    pub(super) fn create(server: SocketAddr, root: &Path, name: String) -> Self {
        let collection = Self { server, files: Folder::create(root.join(&name)), name };
        collection.call("MKCOL", "", b"");
        collection
    }

    fn call(&self, method: &str, key: &str, body: &[u8]) -> Reply {
        let login =
            format!("Basic {}", BASE64_STANDARD.encode(format!("{ACCESS_KEY}:{SECRET_KEY}")));
        let target = format!("/{}/{}", self.name, escape(key).replace("%2F", "/"));
        http::request(self.server, method, &target, &[("authorization", &login)], body)
            .expect("a reply from rclone")
    }
}

impl super::Store for Collection {
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)> {
        self.files.sizes(prefix)
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.files.get(key)
    }

    fn put(&self, key: &str, content: &[u8]) {
        key.match_indices('/').for_each(|(slash, _)| drop(self.call("MKCOL", &key[..slash], b"")));
        self.call("PUT", key, content).ok();
    }

    fn delete(&self, key: &str) {
        let reply = self.call("DELETE", key, b"");
        if reply.status != 404 {
            reply.ok();
        }
    }
}
