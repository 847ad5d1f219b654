//! A container of Azurite, reached with a SAS token that is made here.

use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::escape;
use super::s3::element;
use crate::http::{self, Reply};
use crate::{ACCESS_KEY, SECRET_KEY};

pub(super) struct Container {
    server: SocketAddr,
    name: String,
}

/// For the whole account. `permissions` is such as `rl`, to read and list.
pub(super) fn sas_token(permissions: &str) -> String {
    let (end, version) = ("2200-01-01T00:00:00Z", "2019-12-12");
    let statement = format!("{ACCESS_KEY}\n{permissions}\nb\nsco\n\n{end}\n\n\n{version}\n");
    let mac = Hmac::<Sha256>::new_from_slice(SECRET_KEY.as_bytes()).expect("a key of any length");
    let signature =
        escape(&BASE64_STANDARD.encode(mac.chain_update(statement).finalize().into_bytes()));
    format!("sv={version}&ss=b&srt=sco&sp={permissions}&se={}&sig={signature}", escape(end))
}

impl Container {
    pub(super) fn create(server: SocketAddr, name: String) -> Self {
        let container = Self { server, name };
        container.call("PUT", "", "restype=container&", b"").ok();
        container
    }

    fn call(&self, method: &str, key: &str, query: &str, body: &[u8]) -> Reply {
        let path = format!("/{ACCESS_KEY}/{}/{}", self.name, escape(key).replace("%2F", "/"));
        let target = format!("{}?{query}{}", path.trim_end_matches('/'), sas_token("rwdlac"));
        let kind = [("x-ms-blob-type", "BlockBlob")];
        let headers = if method == "PUT" && !key.is_empty() { &kind[..] } else { &[] };
        http::request(self.server, method, &target, headers, body).expect("a reply from Azurite")
    }
}

impl super::Store for Container {
    /// One page, which holds 5,000.
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)> {
        let query = format!("restype=container&comp=list&prefix={}&", escape(prefix));
        let page = self.call("GET", "", &query, b"").ok().text();
        let describe = |blob| {
            (element(blob, "Name"), element(blob, "Content-Length").parse().expect("a size"))
        };
        page.split("<Blob>").skip(1).map(describe).collect()
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let reply = self.call("GET", key, "", b"");
        (reply.status != 404).then(|| reply.ok().body)
    }

    fn put(&self, key: &str, content: &[u8]) {
        self.call("PUT", key, "", content).ok();
    }

    fn delete(&self, key: &str) {
        let reply = self.call("DELETE", key, "", b"");
        if reply.status != 404 {
            reply.ok();
        }
    }
}
