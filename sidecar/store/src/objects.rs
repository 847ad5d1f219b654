//! What the buckets have in common: timestamps, ranges, parts and paged listings.

use std::collections::HashMap;
use std::ops::Range;

use base::{Error, Result};
use bytes::{Bytes, BytesMut};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode};
use jiff::Timestamp;

use crate::{Chunks, Entry, clip};

pub const CONTENT_TYPE: &str = "application/octet-stream";
/// How many single deletions run at once.
pub const DELETIONS_AT_ONCE: usize = 16;
const STAMP_NAME: &str = "litestream-timestamp";

pub type Metadata = HashMap<String, String>;

pub fn metadata(stamp: Option<Timestamp>) -> Option<Metadata> {
    stamp.map(|stamp| Metadata::from([(STAMP_NAME.into(), stamp.to_string())]))
}

pub fn stamp_in(metadata: Option<&Metadata>) -> Option<Timestamp> {
    metadata?.get(STAMP_NAME)?.parse().ok()
}

/// The first and last byte to ask for. HTTP has no empty range, and servers count in `i64`.
pub fn byte_range(range: &Range<u64>) -> (u64, Option<u64>) {
    let largest = i64::MAX as u64 - 1;
    let first = range.start.min(largest);
    (first, (range.end <= largest).then(|| range.end.saturating_sub(1).max(first)))
}

/// The value of a `Range` header.
pub fn range_header(range: &Range<u64>) -> String {
    let (first, last) = byte_range(range);
    format!("bytes={first}-{}", last.map(|last| last.to_string()).unwrap_or_default())
}

/// What was asked for with [`range_header`]. A server may ignore the range, and send everything.
pub fn range_in(reply: &Response<Bytes>, range: &Range<u64>) -> Bytes {
    match reply.status() {
        StatusCode::PARTIAL_CONTENT => {
            clip(reply.body(), &(0..range.end.saturating_sub(range.start)))
        }
        _ => clip(reply.body(), range),
    }
}

/// Empty if it is missing or is not text.
pub fn header<'a>(reply: &'a Response<Bytes>, name: &str) -> &'a str {
    reply.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// A time as HTTP writes it, or as RFC 3339 does.
pub fn time_in(text: &str) -> Option<Timestamp> {
    let http = || jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text.trim()).ok();
    text.parse().ok().or_else(http)
}

/// Where there is no request that deletes many.
pub fn delete_each<'a, F>(
    keys: &'a [String],
    delete: impl Fn(&'a str) -> F + Send + 'a,
) -> BoxFuture<'a, Result<()>>
where
    F: Future<Output = Result<()>> + Send + 'a,
{
    let keys = stream::iter(keys).map(Ok);
    Box::pin(keys.try_for_each_concurrent(DELETIONS_AT_ONCE, move |key| delete(key)))
}

/// Cuts content into parts of `size`, and one last part that is shorter and may be empty.
pub fn parts(content: Chunks, size: usize) -> Chunks {
    stream::try_unfold(Some((content, Bytes::new())), move |state| async move {
        let Some((mut content, mut rest)) = state else { return Ok(None) };
        let mut part = BytesMut::new();
        while part.len() + rest.len() < size {
            // Growing by doubling would leave as much again behind in the allocator.
            if part.len() + rest.len() > size / 16 {
                part.reserve(size - part.len());
            }
            part.extend_from_slice(&rest);
            match content.try_next().await? {
                Some(chunk) => rest = chunk,
                None => return Ok(Some((part.freeze(), None))),
            }
        }
        part.extend_from_slice(&rest.split_to(size - part.len()));
        Ok(Some((part.freeze(), Some((content, rest)))))
    })
    .boxed()
}

/// The pages of one listing, gathered.
#[derive(Default)]
pub struct Listing {
    pub entries: Vec<Entry>,
    /// The common prefixes of a listing with a delimiter.
    pub folders: Vec<String>,
    pub token: Option<String>,
}

impl Listing {
    /// Notes where the next page starts, and says whether there is one.
    pub fn has_more(&mut self, token: Option<String>) -> Result<bool> {
        let token = token.filter(|token| !token.is_empty());
        if token.is_some() && token == self.token {
            return Err(Error::failed("the provider's listing repeats a page for ever"));
        }
        self.token = token;
        Ok(self.token.is_some())
    }

    /// The objects, with keys relative to `root`, without the placeholders that consoles make for folders.
    pub fn objects(self, root: &str) -> Vec<Entry> {
        let mut entries: Vec<Entry> = self
            .entries
            .into_iter()
            .filter(|entry| !entry.key.ends_with('/'))
            .filter_map(|entry| Some(Entry { key: entry.key.strip_prefix(root)?.into(), ..entry }))
            .collect();
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        entries
    }

    /// The names of the objects and folders directly under `prefix`, sorted.
    pub fn names(self, prefix: &str) -> Vec<String> {
        let keys = self.entries.into_iter().map(|entry| entry.key).chain(self.folders);
        let mut names: Vec<String> =
            keys.filter_map(|key| key.strip_prefix(prefix).map(String::from)).collect();
        names.retain(|name| !name.is_empty());
        names.sort();
        names.dedup();
        names
    }
}
