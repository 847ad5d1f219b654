//! The requests of the Blob service that are not common to buckets.

use std::time::Duration;

use async_trait::async_trait;
use base::clock::{Clock, SystemClock};
use base::{Error, Result, printable};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Request};
use serde::Deserialize;

use super::credentials::Credentials;
use crate::http::with_server_work;
use crate::objects::{Listing, header, time_in};
use crate::rest::{Api, Query, Reply, Rest, Upload, Words, query_string};
use crate::retry::Progress;
use crate::{Backend, Entry, Put, Store, failure};

const VERSION: &str = "2021-12-02";
/// As Litestream. A cooler tier bills every file for 30 days, and most are deleted within minutes.
const TIER: (&str, &str) = ("x-ms-access-tier", "Hot");
const COPY_POLL: Duration = Duration::from_millis(500);

pub const WORDS: Words = Words {
    backend: Backend::Azure,
    provider: "Azure",
    stamp_header: "x-ms-meta-litestreamtimestamp",
    create_only: ("if-none-match", "*"),
    writing: &[("x-ms-blob-type", "BlockBlob"), TIER],
    reading: &[],
    no_object: "BlobNotFound",
    no_bucket: "ContainerNotFound",
    taken: "BlobAlreadyExists",
    no_upload: "InvalidBlockList",
    meanings: &[("AuthenticationFailed", 401), ("Md5Mismatch", 408), ("PendingCopyOperation", 408)],
};

pub struct Azure(pub Credentials);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Blobs {
    blob: Vec<Blob>,
    blob_prefix: Vec<Folder>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Folder {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: String,
    properties: Properties,
    #[serde(default)]
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Properties {
    #[serde(rename = "Last-Modified")]
    modified: String,
    #[serde(rename = "Content-Length")]
    size: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    #[serde(alias = "Litestreamtimestamp")]
    litestreamtimestamp: String,
    /// An account with a hierarchical namespace lists its directories as blobs.
    hdi_isfolder: String,
}

#[async_trait]
impl Api for Azure {
    async fn sign(&self, request: &mut Parts) -> Result<()> {
        request.headers.insert("x-ms-version", HeaderValue::from_static(VERSION));
        self.0.sign(request).await
    }

    async fn page(&self, at: &Rest, query: Query<'_>, to: &mut Listing) -> Result<Option<String>> {
        let query = query_string(&[
            ("restype", "container"),
            ("comp", "list"),
            ("include", "metadata"),
            ("prefix", query.prefix),
            ("delimiter", query.delimiter),
            ("maxresults", &query.entries_max.to_string()),
            ("marker", to.token.as_deref().unwrap_or_default()),
        ]);
        let reply = at.send(Request::get(format!("{}?{query}", at.url)), Bytes::new()).await?;
        let Page { blobs, next_marker } = at.parse(&reply)?;
        let files = blobs.blob.into_iter().filter(|blob| blob.metadata.hdi_isfolder != "true");
        to.entries.extend(files.map(|Blob { name, properties, metadata }| {
            let time = time_in(&metadata.litestreamtimestamp).or(time_in(&properties.modified));
            Entry { key: name, size: properties.size, time: time.unwrap_or_default() }
        }));
        to.folders.extend(blobs.blob_prefix.into_iter().map(|folder| folder.name));
        Ok(next_marker)
    }

    /// Blocks need no request to begin, and expire if they are never committed.
    async fn begin(&self, _: &Rest, _: &str, _: Put) -> Result<String> {
        Ok(SystemClock.uuid())
    }

    async fn send_part(&self, upload: Upload<'_>, number: u32, part: Bytes) -> Result<String> {
        // All the ids of a blob must be equally long, and any that Litestream left have 64 bytes.
        let block = BASE64_STANDARD.encode(format!("{:-<54}{number:010}", upload.id));
        let query = query_string(&[("comp", "block"), ("blockid", &block)]);
        upload.store.send(upload.store.request(Method::PUT, upload.key, &query), part).await?;
        Ok(format!("<Latest>{block}</Latest>"))
    }

    async fn complete(
        &self,
        Upload { store, key, .. }: Upload<'_>,
        parts: &[String],
        how: Put,
    ) -> Reply {
        let request = store.request(Method::PUT, key, "comp=blocklist").header(TIER.0, TIER.1);
        let list = format!(
            r#"<?xml version="1.0" encoding="utf-8"?><BlockList>{}</BlockList>"#,
            parts.concat()
        );
        store.send(store.conditional(store.stamped(request, how), how)?, list.into()).await
    }

    async fn copy(&self, at: &Rest, from: &Entry, to: &str) -> Result<()> {
        // Signing adds a SAS token to the URL, which the source needs as well.
        let source = at.request(Method::GET, &from.key, "").body(()).map_err(Error::usage)?;
        let (mut source, ()) = source.into_parts();
        self.sign(&mut source).await?;
        let request = at.request(Method::PUT, to, "").header(TIER.0, TIER.1);
        let request = request.header("x-ms-copy-source", source.uri.to_string());
        let reply = with_server_work(from.size, at.send(request, Bytes::new())).await;
        let mut reply = at.found(reply).await?.ok_or_else(|| failure::no_source(&from.key))?;
        // Within an account a copy is as a rule done at once, but that is no promise.
        while header(&reply, "x-ms-copy-status") == "pending" {
            tokio::time::sleep(COPY_POLL).await;
            let now =
                at.head(to).await?.ok_or_else(|| Error::unavailable("the copy was deleted"))?;
            if header(&now, "x-ms-copy-progress") != header(&reply, "x-ms-copy-progress") {
                Progress::current().report();
            }
            reply = now;
        }
        let status = header(&reply, "x-ms-copy-status");
        // A copy that fails leaves an empty blob.
        if matches!(status, "failed" | "aborted") && from.key != to {
            at.delete(&[to.into()]).await?;
        }
        match status {
            "success" => Ok(()),
            status => Err(Error::unavailable(format!("the copy ended as {:?}", printable(status)))),
        }
    }
}
