//! A store in a collection of a WebDAV server. It keeps no stamps.
//!
//! A file is put under a temporary name and then moved, since a server may keep the half of a `PUT`
//! that broke off. `MOVE` refuses a name that is taken, but two at the same moment can both succeed.

mod client;
mod login;
mod properties;

use std::ffi::OsString;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use base::clock::blocking;
use base::{Context, Error, Result, Secret};
use bytes::Bytes;
use futures::TryStreamExt;
use jiff::Timestamp;
use percent_encoding::percent_decode_str;
use url::Url;

use self::client::{Client, refusal};
use self::login::Login;
use crate::backend::{Capabilities, Description, Driver, Place, Variables};
use crate::create_only::{CreateOnly, Support};
use crate::http::{Content, with_server_work};
use crate::names::{check_file_key, split_host, tidy_spelling};
use crate::objects::{self, Listing};
use crate::retry::{Retry, RetryPolicy};
use crate::setting::{Scope, Setting, Slot};
use crate::tree::{self, Tree, folder_of, temp_beside};
use crate::{Backend, Chunks, Entry, Put, SharedStore, Store, Written, failure};

pub const DESCRIPTION: Description = Description {
    name: "webdav",
    swamp_name: "webdav",
    capabilities: Capabilities { may_hold_leases: false, ..Capabilities::FILES },
    variables: Variables { read: &[], routing: &[], paths: &[] },
};

/// A longer stream goes through a local file, since many servers need a request's length first.
const IN_MEMORY_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// It may hold a password.
    url: Option<Secret>,
    username: Option<String>,
    password: Option<Secret>,
}

impl Settings {
    fn url(&self) -> Result<Url> {
        let text = self
            .url
            .as_ref()
            .ok_or_else(|| Error::usage("webdav-url required for webdav replica"))?;
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https") && url.query().or(url.fragment()).is_none()
        };
        Url::parse(text.expose()).ok().filter(is_plain).ok_or_else(|| {
            Error::usage("invalid WebDAV URL: expected http or https, a host, and perhaps a path")
        })
    }

    /// Without a login, or a slash at the end.
    fn base(&self) -> String {
        let plain =
            |url: Url| url.origin().ascii_serialization() + url.path().trim_end_matches('/');
        self.url().map(plain).unwrap_or_default()
    }

    fn login(&self) -> Option<Login> {
        let url = self.url().ok()?;
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = self.username.clone().unwrap_or_else(|| decoded(url.username()));
        let in_url = || Secret::new(decoded(url.password().unwrap_or_default()));
        let password = self.password.clone().unwrap_or_else(in_url);
        (!user.is_empty() || !password.expose().is_empty()).then(|| Login::new(user, password))
    }
}

impl Driver for Settings {
    fn settings(&mut self) -> Vec<Setting<'_>> {
        let all = [
            ("webdav-url", Slot::Secret(&mut self.url)),
            ("webdav-username", Slot::Text(&mut self.username)),
            ("webdav-password", Slot::Secret(&mut self.password)),
        ];
        all.map(|(key, slot)| Setting::new(key, slot).only_in(Scope::Config)).into()
    }

    fn login_keys(&self) -> &'static [&'static str] {
        &["webdav-username", "webdav-password"]
    }

    fn split_url<'a>(&mut self, scheme: &str, text: &'a str) -> Result<(String, &'a str)> {
        let (host, path) = split_host(text);
        self.url = Some(Secret::new(format!("{}://{host}", scheme.replace("webdav", "http"))));
        Ok((String::new(), path))
    }

    fn origin(&self, _: &str) -> Option<String> {
        Some(self.base().replacen("http", "webdav", 1))
    }

    fn spellings(&self, typed: Option<&str>, below: &str) -> Vec<OsString> {
        tidy_spelling(typed, below)
    }

    fn validate(&self, _: &str) -> Result<()> {
        self.url().map(drop)
    }

    fn open(&self, Place { root, .. }: Place, policy: RetryPolicy) -> SharedStore {
        let create_only = Arc::new(CreateOnly::default());
        create_only.set(Support::Ignored);
        Arc::new(WebDav {
            client: Client::new(self.base(), self.login()),
            root: root.to_string_lossy().into(),
            create_only,
            retry: Retry::new(policy),
        })
    }
}

struct WebDav {
    client: Client,
    /// What goes before every key.
    root: String,
    create_only: Arc<CreateOnly>,
    retry: Retry,
}

impl WebDav {
    fn path(&self, key: &str) -> Result<String> {
        check_file_key(key).map(|()| format!("{}{key}", self.root))
    }

    async fn upload(&self, key: &str, content: Content, how: Put) -> Result<Written> {
        self.create_only.condition(how)?;
        let target = self.path(key)?;
        let temp = temp_beside(&target);
        let put = || self.client.send("PUT", &temp, &[], content.clone());
        let mut reply = put().await?;
        // Servers differ in how they say that the collection is missing.
        if matches!(reply.status().as_u16(), 403 | 404 | 409 | 500) {
            self.client.make_folder(folder_of(&target)).await?;
            reply = put().await?;
        }
        if !reply.status().is_success() {
            return Err(refusal(&reply));
        }
        with_server_work(content.length(), self.publish(&temp, &target, how)).await
    }

    async fn publish(&self, temp: &str, target: &str, how: Put) -> Result<Written> {
        let reply = self.client.transfer("MOVE", temp, target, !how.create_only).await?;
        let outcome = match reply.status().as_u16() {
            200 | 201 | 204 => return Ok(Written::Stored),
            412 if how.create_only => Ok(Written::Exists),
            _ => Err(refusal(&reply)),
        };
        self.client.ask("DELETE", temp, &[]).await.ok();
        outcome
    }
}

#[async_trait]
impl Tree for WebDav {
    async fn read_folder(&self, prefix: &str) -> Result<Listing> {
        let mut listing = Listing::default();
        for member in self.client.members(&self.path(prefix)?).await? {
            let key = format!("{prefix}{}", member.name);
            match member.size {
                Some(size) => listing.entries.push(Entry { key, size, time: member.time }),
                None => listing.folders.push(key + "/"),
            }
        }
        Ok(listing)
    }

    async fn remove(&self, key: &str) -> Result<()> {
        let reply = self.client.ask("DELETE", &self.path(key)?, &[]).await?;
        if matches!(reply.status().as_u16(), 200 | 204 | 404) {
            Ok(())
        } else {
            Err(refusal(&reply))
        }
    }
}

#[async_trait]
impl Store for WebDav {
    fn backend(&self) -> Backend {
        Backend::WebDav
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        tree::list(self, prefix).await
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        tree::children(self, prefix).await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let header = [("range", &*objects::range_header(&range))];
        let reply = self.client.ask("GET", &self.path(key)?, &header).await?;
        match reply.status().as_u16() {
            200 | 206 => Ok(Some(objects::range_in(&reply, &range))),
            416 => Ok(Some(Bytes::new())),
            404 => Ok(None),
            // That is how servers answer for a collection.
            301 | 403 | 405 if self.stamp(key).await?.is_none() => Ok(None),
            _ => Err(refusal(&reply)),
        }
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        Ok(self.client.file(&self.path(key)?).await?.map(|file| file.time))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        self.upload(key, Content::Bytes(content), how).await
    }

    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let mut pieces = objects::parts(content, IN_MEMORY_BYTES);
        let mut next = pieces.try_next().await?;
        if let Some(whole) = next.as_ref().filter(|first| first.len() < IN_MEMORY_BYTES) {
            return self.retry.run(|| self.put(key, whole.clone(), how)).await;
        }
        let action = || format!("cannot stage an upload in {}", std::env::temp_dir().display());
        let (file, mut length) = (Arc::new(tempfile::tempfile().during(action)?), 0);
        while let Some(piece) = next {
            length += piece.len() as u64;
            let file = file.clone();
            blocking(move || (&*file).write_all(&piece)).await.during(action)?;
            next = pieces.try_next().await?;
        }
        let (content, target) = (Content::File(file, 0..length), self.path(key)?);
        // A server that refuses a large request may hang up before its reply can be read.
        self.retry.run(|| self.client.make_folder(folder_of(&target))).await?;
        self.retry.run(|| self.upload(key, content.clone(), how)).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        let (source, target) = (self.path(&from.key)?, self.path(to)?);
        let temp = temp_beside(&target);
        let copy =
            || with_server_work(from.size, self.client.transfer("COPY", &source, &temp, true));
        let mut reply = copy().await?;
        if !reply.status().is_success() {
            self.client.file(&source).await?.ok_or_else(|| failure::no_source(&from.key))?;
            self.client.make_folder(folder_of(&target)).await?;
            reply = copy().await?;
        }
        match reply.status().as_u16() {
            200 | 201 | 204 => self.publish(&temp, &target, Put::OVERWRITE).await.map(drop),
            _ => Err(refusal(&reply)),
        }
    }

    /// Emptied collections stay, since deleting one would take a file that has just arrived with it.
    async fn delete(&self, keys: &[String]) -> Result<()> {
        tree::delete(self, keys).await.map(drop)
    }
}
