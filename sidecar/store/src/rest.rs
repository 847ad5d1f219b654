//! A store on Azure or OSS, whose requests differ in their words more than in their shape.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use base::{Error, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future, stream};
use http::request::{Builder, Parts};
use http::{Method, Request, Response};
use jiff::Timestamp;
use md5::{Digest, Md5};
use percent_encoding::utf8_percent_encode;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::create_only::CreateOnly;
use crate::failure::{self, RequestError};
use crate::http::{Http, with_server_work};
use crate::names::ESCAPED;
use crate::objects::{self, CONTENT_TYPE, Listing, header, time_in};
use crate::retry::Retry;
use crate::{Backend, Chunks, Entry, Pace, Put, Store, Written};

pub const PART_BYTES: u64 = 5 << 20;
pub const PARTS_AT_ONCE: usize = 4;
/// OSS's limit. Azure's is higher.
const PARTS_MAX: u64 = 10_000;

pub type Reply = Result<Response<Bytes>, RequestError>;

/// A provider's names for headers and errors.
pub struct Words {
    pub backend: Backend,
    pub provider: &'static str,
    pub stamp_header: &'static str,
    /// The headers of a write that must not overwrite, of a whole object's write, and of a read.
    pub create_only: (&'static str, &'static str),
    pub writing: &'static [(&'static str, &'static str)],
    pub reading: &'static [(&'static str, &'static str)],
    pub no_object: &'static str,
    pub no_bucket: &'static str,
    pub taken: &'static str,
    /// The parts of an upload are gone: it was completed before, or another writer took the key.
    pub no_upload: &'static str,
    /// Errors that mean what another HTTP status does.
    pub meanings: &'static [(&'static str, u16)],
}

#[async_trait]
pub trait Api: Send + Sync {
    async fn sign(&self, request: &mut Parts) -> Result<()>;

    /// Adds the page at the listing's token to it, and returns the next token.
    async fn page(&self, at: &Rest, query: Query<'_>, to: &mut Listing) -> Result<Option<String>>;

    /// Starts an upload in parts, and returns its id.
    async fn begin(&self, at: &Rest, key: &str, how: Put) -> Result<String>;

    /// Returns what [`Self::complete`] must know of the part.
    async fn send_part(&self, upload: Upload<'_>, number: u32, part: Bytes) -> Result<String>;

    async fn complete(&self, upload: Upload<'_>, parts: &[String], how: Put) -> Reply;

    async fn abort(&self, _upload: Upload<'_>) {}

    async fn copy(&self, at: &Rest, from: &Entry, to: &str) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// With the store's root.
    pub prefix: &'a str,
    /// A slash, or empty.
    pub delimiter: &'a str,
    pub entries_max: usize,
}

#[derive(Clone, Copy)]
pub struct Upload<'a> {
    pub store: &'a Rest,
    pub key: &'a str,
    pub id: &'a str,
}

#[derive(Clone)]
pub struct Rest {
    pub api: Arc<dyn Api>,
    pub words: &'static Words,
    pub http: Arc<Http>,
    pub bucket: String,
    /// The bucket's own, without a slash at the end.
    pub url: String,
    /// What goes before every key.
    pub root: String,
    pub create_only: Arc<CreateOnly>,
    pub part_bytes: u64,
    pub parts_at_once: usize,
    pub retry: Retry,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Refusal {
    code: String,
    message: String,
}

/// Parameters with no value are left out.
pub fn query_string(parameters: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| {
        format!("{name}={}", utf8_percent_encode(value, ESCAPED)).replace('/', "%2F")
    };
    parameters.iter().filter(|it| !it.1.is_empty()).map(pair).collect::<Vec<_>>().join("&")
}

fn with_headers(request: Builder, headers: &[(&str, &str)]) -> Builder {
    headers.iter().fold(request, |request, (name, value)| request.header(*name, *value))
}

impl Rest {
    /// An object's path within the bucket, escaped.
    pub fn path(&self, key: &str) -> String {
        format!("/{}", utf8_percent_encode(&format!("{}{key}", self.root), ESCAPED))
    }

    pub fn request(&self, method: Method, key: &str, query: &str) -> Builder {
        let mark = if query.is_empty() { "" } else { "?" };
        Request::builder().method(method).uri(format!(
            "{}{}{mark}{query}",
            self.url,
            self.path(key)
        ))
    }

    pub fn stamped(&self, request: Builder, how: Put) -> Builder {
        let stamp = how.stamp.iter();
        stamp.fold(request, |request, it| request.header(self.words.stamp_header, it.to_string()))
    }

    pub fn conditional(&self, request: Builder, how: Put) -> Result<Builder> {
        let condition = self.create_only.condition(how)?.then_some(self.words.create_only);
        Ok(with_headers(request, condition.as_slice()))
    }

    pub async fn send(&self, mut request: Builder, content: Bytes) -> Reply {
        if !content.is_empty() {
            request = request
                .header("content-length", content.len())
                .header("content-md5", BASE64_STANDARD.encode(Md5::digest(&content)));
        }
        let (mut head, ()) = request.body(()).map_err(Error::usage)?.into_parts();
        self.api.sign(&mut head).await?;
        let reply = self.http.exchange_with_bucket(Request::from_parts(head, content)).await?;
        if reply.status().is_success() {
            return Ok(reply);
        }
        let Refusal { mut code, message } = self.parse(&reply).unwrap_or_default();
        if code.is_empty() {
            code = header(&reply, "x-ms-error-code").into();
        }
        let status = reply.status().as_u16();
        let meant = self.words.meanings.iter().find(|it| it.0 == code).map_or(status, |it| it.1);
        let said = format!("{code} {}", message.lines().next().unwrap_or_default());
        let error = match code == self.words.no_bucket {
            true => failure::no_bucket(&self.bucket),
            false => failure::of_status_meaning(meant, status, &said),
        };
        Err(RequestError { status, code, error })
    }

    pub fn parse<T: DeserializeOwned>(&self, reply: &Response<Bytes>) -> Result<T> {
        quick_xml::de::from_reader(&reply.body()[..])
            .map_err(|error| failure::not_speaking(self.words.provider, error))
    }

    /// `None` where the object is missing, and its bucket is not.
    pub async fn found(&self, reply: Reply) -> Result<Option<Response<Bytes>>> {
        match reply {
            Ok(reply) => Ok(Some(reply)),
            Err(failed) if failed.code == self.words.no_object => Ok(None),
            Err(failed) if failed.status != 404 || failed.code == self.words.no_bucket => {
                Err(failed.error)
            }
            Err(_) => {
                let query = Query { prefix: &self.root, delimiter: "", entries_max: 1 };
                self.api.page(self, query, &mut Listing::default()).await.map(|_| None)
            }
        }
    }

    pub async fn head(&self, key: &str) -> Result<Option<Response<Bytes>>> {
        self.found(self.send(self.request(Method::HEAD, key, ""), Bytes::new()).await).await
    }

    async fn listing(&self, prefix: &str, delimiter: &str) -> Result<Listing> {
        let (prefix, mut listing) = (&format!("{}{prefix}", self.root), Listing::default());
        loop {
            let query = Query { prefix, delimiter, entries_max: 1000 };
            let token = self.api.page(self, query, &mut listing).await?;
            if !listing.has_more(token)? {
                return Ok(listing);
            }
        }
    }

    async fn written(&self, key: &str, reply: Reply, how: Put) -> Result<Written> {
        let Err(failed) = reply else { return Ok(Written::Stored) };
        if how.create_only && (failed.code == self.words.taken || failed.status == 412) {
            return Ok(Written::Exists);
        }
        if failed.code != self.words.no_upload {
            return Err(failed.error);
        }
        match self.head(key).await? {
            Some(_) if how.create_only => Ok(Written::Exists),
            _ => Err(Error::unavailable(failed.error)),
        }
    }

    /// Each step is retried by itself, because the content cannot be had again.
    async fn send_parts(&self, upload: Upload<'_>, parts: Chunks, how: Put) -> Result<Written> {
        let mut bytes = 0;
        let sent = parts
            .try_filter(|part| future::ready(!part.is_empty()))
            .inspect_ok(|part| bytes += part.len() as u64)
            .zip(stream::iter(1..))
            .map(|(part, number)| async move {
                let part = part?;
                self.retry.run(|| self.api.send_part(upload, number, part.clone())).await
            })
            .buffered(if how.pace == Pace::Frugal { 1 } else { self.parts_at_once });
        let sent: Vec<String> = sent.try_collect().await?;
        let complete = || async {
            let reply = with_server_work(bytes, self.api.complete(upload, &sent, how)).await;
            self.written(upload.key, reply, how).await
        };
        self.retry.run(complete).await
    }

    async fn delete_one(&self, key: &str) -> Result<()> {
        let reply = self.send(self.request(Method::DELETE, key, ""), Bytes::new()).await;
        self.found(reply).await.map(drop)
    }
}

#[async_trait]
impl Store for Rest {
    fn backend(&self) -> Backend {
        self.words.backend
    }

    fn has_create_only(&self) -> bool {
        !self.create_only.is_lacking()
    }

    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        Ok(Some(self.create_only.clone()))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        Ok(self.listing(prefix, "").await?.objects(&self.root))
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.listing(prefix, "/").await?.names(&format!("{}{prefix}", self.root)))
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let request = with_headers(self.request(Method::GET, key, ""), self.words.reading);
        match self.send(request.header("range", objects::range_header(&range)), Bytes::new()).await
        {
            Err(failed) if failed.status == 416 => Ok(Some(Bytes::new())),
            reply => Ok(self.found(reply).await?.map(|reply| objects::range_in(&reply, &range))),
        }
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        Ok(self.head(key).await?.map(|reply| {
            let names = [self.words.stamp_header, "last-modified"];
            names.iter().find_map(|name| time_in(header(&reply, name))).unwrap_or_default()
        }))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        let request = self.request(Method::PUT, key, "").header("content-type", CONTENT_TYPE);
        let request = self.stamped(with_headers(request, self.words.writing), how);
        self.written(key, self.send(self.conditional(request, how)?, content).await, how).await
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let size = self.part_bytes.max(how.bytes_max.unwrap_or(0).div_ceil(PARTS_MAX)) as usize;
        let mut parts = objects::parts(content, size);
        let first = parts.try_next().await?.unwrap_or_default();
        if first.len() < size {
            return self.retry.run(|| self.put(key, first.clone(), how)).await;
        }
        let id = &self.retry.run(|| self.api.begin(self, key, how)).await?;
        let (upload, parts) =
            (Upload { store: self, key, id }, stream::iter([Ok(first)]).chain(parts));
        let outcome = self.send_parts(upload, parts.boxed(), how).await;
        if outcome != Ok(Written::Stored) {
            self.api.abort(upload).await;
        }
        outcome
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        self.api.copy(self, from, to).await
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        objects::delete_each(keys, |key| self.delete_one(key)).await
    }
}
