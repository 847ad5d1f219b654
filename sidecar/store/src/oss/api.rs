//! The requests of OSS that are not common to buckets, and their signature.

use std::time::Duration;

use async_trait::async_trait;
use base::{Error, Result, Secret};
use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request};
use percent_encoding::percent_decode_str;
use reqsign_aliyun_oss::{Credential, RequestSigner, SigningVersion};
use reqsign_core::{Context, SignRequest};
use serde::Deserialize;

use crate::http::with_server_work;
use crate::objects::{CONTENT_TYPE, Listing, header, time_in};
use crate::rest::{Api, Query, Reply, Rest, Upload, Words, query_string};
use crate::{Backend, Entry, Put, copy, failure, variable};

/// The largest object that one request copies.
const COPY_BYTES_MAX: u64 = 1 << 30;
/// How long to wait for an abort. The outage that failed the upload may still last.
const ABORT_LIMIT: Duration = Duration::from_secs(1);

pub const WORDS: Words = Words {
    backend: Backend::Oss,
    provider: "OSS",
    stamp_header: "x-oss-meta-litestream-timestamp",
    create_only: ("x-oss-forbid-overwrite", "true"),
    writing: &[],
    // Otherwise a range that passes the end gets the whole object.
    reading: &[("x-oss-range-behavior", "standard")],
    no_object: "NoSuchKey",
    no_bucket: "NoSuchBucket",
    taken: "FileAlreadyExists",
    no_upload: "NoSuchUpload",
    meanings: &[
        ("InvalidAccessKeyId", 401),
        ("SignatureDoesNotMatch", 401),
        ("SecurityTokenExpired", 401),
        ("InvalidSecurityToken", 401),
        ("RequestTimeout", 408),
        ("InvalidDigest", 408),
    ],
};

pub struct Oss {
    signer: RequestSigner,
    credential: Option<Secret<Credential>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    is_truncated: bool,
    next_continuation_token: Option<String>,
    #[serde(default)]
    contents: Vec<Object>,
    #[serde(default)]
    common_prefixes: Vec<Folder>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
    size: u64,
    last_modified: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Folder {
    prefix: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Begun {
    upload_id: String,
}

impl Oss {
    pub fn new(bucket: &str, region: &str, keys: Option<(String, Secret)>) -> Self {
        let given = keys.map(|(id, secret)| (id, secret.expose().clone(), None));
        let of_process = || {
            let (id, secret) =
                variable("OSS_ACCESS_KEY_ID").zip(variable("OSS_ACCESS_KEY_SECRET"))?;
            Some((id, secret, variable("OSS_SESSION_TOKEN")))
        };
        let credential = |(access_key_id, access_key_secret, security_token)| {
            Secret::new(Credential {
                access_key_id,
                access_key_secret,
                security_token,
                expires_in: None,
            })
        };
        let signer = RequestSigner::new(bucket).with_region(region);
        let signer = signer.with_signing_version(SigningVersion::V4);
        Self { signer, credential: given.or_else(of_process).map(credential) }
    }
}

/// With `encoding-type=url`, a listing escapes names as a form does.
fn unescape(text: &str) -> String {
    percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into()
}

fn about(Upload { store, key, id }: Upload, method: Method, part: &str) -> http::request::Builder {
    store.request(method, key, &query_string(&[("partNumber", part), ("uploadId", id)]))
}

#[async_trait]
impl Api for Oss {
    async fn sign(&self, request: &mut Parts) -> Result<()> {
        let credential = self.credential.as_ref().ok_or_else(|| {
            failure::credentials("there are no credentials for OSS")
                .with_hint("set OSS_ACCESS_KEY_ID and OSS_ACCESS_KEY_SECRET")
        })?;
        // The signer always writes `AdditionalHeaders`, which the documentation never shows empty.
        let host = request.uri.authority().map_or("", |it| it.as_str()).parse();
        request.headers.insert("host", host.map_err(Error::usage)?);
        let context = Context::new();
        let signed = self.signer.sign_request(&context, request, Some(credential.expose()), None);
        signed.await.map_err(failure::credentials)
    }

    async fn page(&self, at: &Rest, query: Query<'_>, to: &mut Listing) -> Result<Option<String>> {
        let query = query_string(&[
            ("list-type", "2"),
            ("encoding-type", "url"),
            ("prefix", query.prefix),
            ("delimiter", query.delimiter),
            ("max-keys", &query.entries_max.to_string()),
            ("continuation-token", to.token.as_deref().unwrap_or_default()),
        ]);
        let reply = at.send(Request::get(format!("{}/?{query}", at.url)), Bytes::new()).await?;
        let page: Page = at.parse(&reply)?;
        to.entries.extend(page.contents.iter().map(|object| Entry {
            key: unescape(&object.key),
            size: object.size,
            time: time_in(&object.last_modified).unwrap_or_default(),
        }));
        to.folders.extend(page.common_prefixes.iter().map(|folder| unescape(&folder.prefix)));
        match page.next_continuation_token.filter(|token| !token.is_empty()) {
            None if page.is_truncated => Err(failure::not_speaking("OSS", "a page has no token")),
            token => Ok(token.filter(|_| page.is_truncated).as_deref().map(unescape)),
        }
    }

    async fn begin(&self, at: &Rest, key: &str, how: Put) -> Result<String> {
        let request = at.request(Method::POST, key, "uploads").header("content-type", CONTENT_TYPE);
        let reply = at.send(at.stamped(request, how), Bytes::new()).await?;
        Ok(at.parse::<Begun>(&reply)?.upload_id)
    }

    async fn send_part(&self, upload: Upload<'_>, number: u32, part: Bytes) -> Result<String> {
        let reply =
            upload.store.send(about(upload, Method::PUT, &number.to_string()), part).await?;
        let tag = quick_xml::escape::escape(header(&reply, "etag"));
        Ok(format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>"))
    }

    async fn complete(&self, upload: Upload<'_>, parts: &[String], how: Put) -> Reply {
        let list = format!("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", parts.concat());
        let request = upload.store.conditional(about(upload, Method::POST, ""), how)?;
        upload.store.send(request, list.into()).await
    }

    async fn abort(&self, upload: Upload<'_>) {
        let abort = upload.store.send(about(upload, Method::DELETE, ""), Bytes::new());
        tokio::time::timeout(ABORT_LIMIT, abort).await.ok();
    }

    async fn copy(&self, at: &Rest, from: &Entry, to: &str) -> Result<()> {
        if from.size > COPY_BYTES_MAX {
            return copy::through_us(at.clone(), &at.retry, from, to).await;
        }
        let source = format!("/{}{}", at.bucket, at.path(&from.key));
        let request = at.request(Method::PUT, to, "").header("x-oss-copy-source", source);
        let reply = with_server_work(from.size, at.send(request, Bytes::new())).await;
        at.found(reply).await?.map(drop).ok_or_else(|| failure::no_source(&from.key))
    }
}
