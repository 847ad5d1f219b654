//! A bucket of an S3 server. The requests are signed here, so that the tests' view of a bucket
//! shares no code with the product's and needs no async runtime.

use std::net::SocketAddr;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::{escape, variables};
use crate::http::{self, Reply};
use crate::{ACCESS_KEY, REGION, SECRET_KEY};

/// A server, with the key id and the secret that it takes.
type Account = (SocketAddr, [&'static str; 2]);

pub(super) struct Bucket {
    server: Account,
    name: String,
}

impl Bucket {
    pub(super) fn create(server: SocketAddr, keys: [&'static str; 2], name: String) -> Self {
        let server = (server, keys);
        signed(server, "s3", "PUT", &format!("/{name}"), b"").ok();
        Self { server, name }
    }

    fn call(&self, method: &str, key: &str, body: &[u8]) -> Reply {
        signed(
            self.server,
            "s3",
            method,
            &format!("/{}/{}", self.name, escape(key).replace("%2F", "/")),
            body,
        )
    }
}

impl super::Store for Bucket {
    fn sizes(&self, prefix: &str) -> Vec<(String, u64)> {
        let mut found: Vec<(String, u64)> = Vec::new();
        loop {
            let after = found
                .last()
                .map(|(key, _)| format!("&start-after={}", escape(key)))
                .unwrap_or_default();
            let target = format!("/{}?list-type=2&prefix={}{after}", self.name, escape(prefix));
            let page = signed(self.server, "s3", "GET", &target, b"").ok().text();
            let entries = page.split("<Contents>").skip(1);
            found.extend(entries.map(|entry| {
                (element(entry, "Key"), element(entry, "Size").parse().expect("a size"))
            }));
            if element(&page, "IsTruncated") != "true" {
                return found;
            }
        }
    }

    fn get(&self, key: &str) -> Option<Vec<u8>> {
        let reply = self.call("GET", key, b"");
        (reply.status != 404).then(|| reply.ok().body)
    }

    fn put(&self, key: &str, content: &[u8]) {
        self.call("PUT", key, content).ok();
    }

    fn delete(&self, key: &str) {
        self.call("DELETE", key, b"").ok();
    }
}

/// Temporary credentials from MinIO's token service, as environment variables.
pub(super) fn read_only_credentials(server: SocketAddr) -> Vec<(String, String)> {
    let policy = serde_json::json!({
        "Version": "2012-10-17",
        "Statement": [{
            "Effect": "Allow",
            "Action": ["s3:GetObject", "s3:ListBucket", "s3:GetBucketLocation"],
            "Resource": ["arn:aws:s3:::*"],
        }],
    });
    let form =
        format!("Action=AssumeRole&Version=2011-06-15&Policy={}", escape(&policy.to_string()));
    let reply =
        signed((server, [ACCESS_KEY, SECRET_KEY]), "sts", "POST", "/", form.as_bytes()).ok().text();
    variables([
        ("AWS_ACCESS_KEY_ID", &element(&reply, "AccessKeyId")),
        ("AWS_SECRET_ACCESS_KEY", &element(&reply, "SecretAccessKey")),
        ("AWS_SESSION_TOKEN", &element(&reply, "SessionToken")),
    ])
}

/// Signature version 4. `target` is already escaped, with its parameters in order.
fn signed(account: Account, service: &str, method: &str, target: &str, body: &[u8]) -> Reply {
    let (server, [id, secret]) = account;
    const SIGNED: &str = "host;x-amz-content-sha256;x-amz-date";
    let sha256 = |bytes: &[u8]| hex::encode(Sha256::digest(bytes));
    let mac = |key: Vec<u8>, text: &str| {
        let mac = Hmac::<Sha256>::new_from_slice(&key).expect("a key of any length");
        mac.chain_update(text).finalize().into_bytes().to_vec()
    };

    let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ").to_string();
    let scope = format!("{}/{REGION}/{service}/aws4_request", &time[..8]);
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let payload = sha256(body);
    let headers = format!("host:{server}\nx-amz-content-sha256:{payload}\nx-amz-date:{time}\n");
    let canonical = [method, path, query, &headers, SIGNED, &payload].join("\n");
    let statement = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical.as_bytes()));
    let key = scope.split('/').fold(format!("AWS4{secret}").into_bytes(), mac);
    let signature = hex::encode(mac(key, &statement));
    let authorization = format!(
        "AWS4-HMAC-SHA256 Credential={id}/{scope}, SignedHeaders={SIGNED}, Signature={signature}"
    );

    let content_type = if service == "sts" {
        "application/x-www-form-urlencoded"
    } else {
        "application/octet-stream"
    };
    let headers = [
        ("authorization", authorization.as_str()),
        ("content-type", content_type),
        ("x-amz-content-sha256", &payload),
        ("x-amz-date", &time),
    ];
    http::request(server, method, target, &headers, body).expect("a reply from the S3 server")
}

/// The text of the first element called `name`.
pub(super) fn element(xml: &str, name: &str) -> String {
    let text = xml.split_once(&format!("<{name}>")).and_then(|(_, rest)| rest.split('<').next());
    let entities = [("&lt;", "<"), ("&gt;", ">"), ("&#34;", "\""), ("&#39;", "'"), ("&amp;", "&")];
    let text = text.unwrap_or_else(|| panic!("no {name} in {xml}")).to_owned();
    entities.iter().fold(text, |text, (entity, character)| text.replace(entity, character))
}
