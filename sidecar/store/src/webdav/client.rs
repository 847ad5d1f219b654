//! WebDAV's requests. A path is relative to the base URL, and that of a collection ends in a slash.

use std::sync::Arc;

use base::{Code, Error, Result, printable};
use bytes::Bytes;
use http::{Request, Response};
use percent_encoding::utf8_percent_encode;

use super::login::Login;
use super::properties::{self, Resource};
use crate::failure;
use crate::http::{Content, Http};
use crate::names::ESCAPED;
use crate::objects::header;
use crate::tree::folders_down_to;

type Reply = Response<Bytes>;

pub struct Client {
    http: Arc<Http>,
    /// Without a slash at the end.
    base: String,
    login: Option<Login>,
}

/// The error for a reply that was not expected.
pub fn refusal(reply: &Reply) -> Error {
    let (status, said) = (reply.status().as_u16(), reply.status().canonical_reason().unwrap_or(""));
    match status {
        300..400 => {
            let target = header(reply, "location").split('?').next().unwrap_or_default();
            Error::failed(format!("the server redirects to {}", printable(target)))
                .with_hint("name the place itself; webdavs:// is for https")
        }
        // Another request has the name for a moment.
        423 => failure::of_status_meaning(503, status, said),
        507 => Error::unavailable("the server has no space left (HTTP 507)")
            .with_hint("free some space where the replica is stored"),
        _ => failure::of_status(status, said),
    }
}

impl Client {
    pub fn new(base: String, login: Option<Login>) -> Self {
        Self { http: Http::shared(false), base, login }
    }

    fn url(&self, path: &str) -> String {
        format!("{}/{}", self.base, utf8_percent_encode(path, ESCAPED))
    }

    pub async fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        content: Content,
    ) -> Result<Reply> {
        let exchange = || async {
            let request = Request::builder().method(method).uri(self.url(path));
            let request =
                headers.iter().fold(request, |it, (name, value)| it.header(*name, *value));
            let mut request = request.body(content.clone()).map_err(Error::usage)?;
            if let Some(login) = &self.login {
                login.add_to(&mut request)?;
            }
            self.http.exchange_content(request).await
        };
        let reply = exchange().await?;
        match self.login.as_ref().is_some_and(|login| login.takes_challenge(&reply)) {
            true => exchange().await,
            false => Ok(reply),
        }
    }

    pub async fn ask(&self, method: &str, path: &str, headers: &[(&str, &str)]) -> Result<Reply> {
        self.send(method, path, headers, Content::Bytes(Bytes::new())).await
    }

    /// `MOVE` or `COPY`.
    pub async fn transfer(
        &self,
        method: &str,
        from: &str,
        to: &str,
        overwrite: bool,
    ) -> Result<Reply> {
        let overwrite = if overwrite { "T" } else { "F" };
        self.ask(method, from, &[("destination", &self.url(to)), ("overwrite", overwrite)]).await
    }

    /// Makes a collection and those above it that are missing.
    pub async fn make_folder(&self, path: &str) -> Result<()> {
        let (mut above, mut missing) = (folders_down_to(path), Vec::new());
        while let Some(folder) = above.pop() {
            match self.ask("MKCOL", folder, &[]).await?.status().as_u16() {
                404 | 409 => missing.push(folder),
                // If it is not there now, the write that follows says why.
                _ => break,
            }
        }
        for folder in missing.into_iter().rev() {
            self.ask("MKCOL", folder, &[]).await?;
        }
        Ok(())
    }

    async fn find(&self, path: &str, depth: &str) -> Result<Vec<Resource>> {
        let headers = [("depth", depth), ("content-type", "application/xml; charset=utf-8")];
        let question = Content::Bytes(properties::QUESTION.into());
        let reply = self.send("PROPFIND", path, &headers, question).await?;
        match reply.status().as_u16() {
            207 => properties::parse(reply.body()),
            404 => Ok(Vec::new()),
            // A collection was named without its slash.
            301 if depth == "0" && header(&reply, "location").ends_with('/') => Ok(Vec::new()),
            200 | 405 | 501 => Err(failure::not_speaking("WebDAV", reply.status())),
            _ => Err(refusal(&reply)),
        }
    }

    /// What is in a collection. A missing one is empty.
    pub async fn members(&self, path: &str) -> Result<Vec<Resource>> {
        let mut found = self.find(path, "1").await?;
        if found.is_empty() {
            return self.check_above(path).await.map(|()| found);
        }
        // The reply has the collection too. A proxy may have changed its path, but it is the shortest.
        let top = found.iter().map(|it| it.depth).min();
        if found.iter().filter(|it| Some(it.depth) == top).count() > 1 {
            return Err(failure::not_speaking("WebDAV", "a listing lacks its collection"));
        }
        found.retain(|it| Some(it.depth) != top);
        Ok(found)
    }

    /// Any web server answers 404, so a collection is missing only if one above it is there.
    async fn check_above(&self, path: &str) -> Result<()> {
        for above in folders_down_to(path).into_iter().rev().skip(1).chain([""]) {
            if !self.find(above, "0").await?.is_empty() {
                return Ok(());
            }
        }
        let message = format!("there is no WebDAV collection at or above {}", self.url(path));
        Err(Error::of(Code::BucketNotFound, message).with_hint("check the start of the path"))
    }

    pub async fn file(&self, path: &str) -> Result<Option<Resource>> {
        Ok(self.find(path, "0").await?.into_iter().find(|it| it.size.is_some()))
    }
}
