//! A store in a folder of an SFTP server. A key is a path, and a stamp is an mtime in whole seconds.

mod host_key;
mod login;
mod session;
mod settings;
mod upload;

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use base::{Context, Result, printable};
use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::join_all;
use jiff::Timestamp;

use self::session::{Sftp, mtime};
pub use self::settings::Settings;
use self::upload::Upload;
use crate::backend::{Capabilities, Description, Driver, Place, Variables};
use crate::cache::WeakCache;
use crate::create_only::CreateOnly;
use crate::link::Link;
use crate::names::{check_file_key, clean, key_prefix, split_host};
use crate::objects::{self, Listing};
use crate::retry::{Retry, RetryPolicy};
use crate::setting::Setting;
use crate::tree::{self, Tree, folders_down_to};
use crate::{Backend, Chunks, Entry, Put, SharedStore, Store, Written, copy};

pub const DESCRIPTION: Description = Description {
    name: "sftp",
    swamp_name: "sftp",
    capabilities: Capabilities::FILES,
    variables: Variables { read: &[host_key::STATE_HOME], routing: &[], paths: &[] },
};

/// How a URL's path starts at the login directory, as with curl.
const HOME: &str = "~/";
/// As much as an SSH channel has in flight.
const PIECE_BYTES: usize = 2 << 20;

impl Driver for Settings {
    fn settings(&mut self) -> Vec<Setting<'_>> {
        self.all()
    }

    fn login_keys(&self) -> &'static [&'static str] {
        &["user", "password"]
    }

    /// The host is no bucket: like an endpoint, it is only how the files are reached.
    fn split_url<'a>(&mut self, _: &str, text: &'a str) -> Result<(String, &'a str)> {
        let (host, path) = split_host(text);
        self.host = Some(host.into());
        Ok((String::new(), if path.is_empty() { HOME } else { path }))
    }

    fn origin(&self, _: &str) -> Option<String> {
        Some(format!("sftp://{}", self.host.as_deref().unwrap_or_default()))
    }

    fn configured_path(&self, path: &str) -> String {
        if path.starts_with('/') { path.into() } else { format!("{HOME}{path}") }
    }

    /// A `..` is left to the server, which knows where the login directory is.
    fn spellings(&self, typed: Option<&str>, below: &str) -> Vec<OsString> {
        let path = format!("{}/{}", typed.unwrap_or_default(), clean(below));
        let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        vec![key_prefix(&parts.join("/"))]
    }

    fn validate(&self, _: &str) -> Result<()> {
        self.check()
    }

    fn open(&self, Place { root, like, .. }: Place, policy: RetryPolicy) -> SharedStore {
        static LINKS: WeakCache<Settings, Link<Sftp>> = WeakCache::new();
        static KNOWN: WeakCache<(Settings, String), CreateOnly> = WeakCache::new();
        let root = root.to_string_lossy();
        let root =
            root.strip_prefix(HOME).map_or_else(|| format!("/{root}"), |it| format!("./{it}"));
        Arc::new(Files {
            link: LINKS.get(self.clone(), |settings| Link::new(settings.clone())),
            create_only: KNOWN.get((self.clone(), root.clone()), |_| CreateOnly::default()),
            root,
            like: like.map(Into::into),
            retry: Retry::new(policy),
        })
    }
}

#[derive(Clone)]
struct Files {
    link: Arc<Link<Sftp>>,
    create_only: Arc<CreateOnly>,
    /// What goes before every key.
    root: String,
    /// New files get the mode of this local one, as far as the server's umask allows.
    like: Option<PathBuf>,
    retry: Retry,
}

impl Files {
    fn path(&self, key: &str) -> Result<String> {
        check_file_key(key).map(|()| format!("{}{key}", self.root))
    }

    /// Runs `work` on the path of `key`.
    async fn at<T, F>(
        &self,
        verb: &str,
        key: &str,
        work: impl FnOnce(Arc<Sftp>, String) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (path, connection) = (self.path(key)?, self.link.connection().await?);
        let outcome = connection.watch(work(connection.session.clone(), path.clone())).await;
        outcome.during(|| format!("cannot {verb} {}", printable(&path)))
    }

    fn mode(&self) -> Option<u32> {
        let model = std::fs::metadata(self.like.as_ref()?).ok()?;
        Some(model.permissions().mode() & 0o666 | 0o600)
    }

    /// Removes an emptied folder, and those above it that become empty.
    async fn prune(&self, sftp: &Sftp, folder: &str) {
        for folder in folders_down_to(folder).into_iter().rev() {
            if !sftp.remove_empty_folder(&format!("{}{folder}", self.root)).await {
                break;
            }
        }
    }
}

#[async_trait]
impl Tree for Files {
    async fn read_folder(&self, prefix: &str) -> Result<Listing> {
        let read = |sftp: Arc<Sftp>, path: String| async move { sftp.read_folder(&path).await };
        let mut listing = Listing::default();
        for (name, about) in self.at("list", prefix, read).await? {
            let key = format!("{prefix}{name}");
            if about.file_type().is_dir() {
                listing.folders.push(key + "/");
            } else if session::is_file(&about) {
                listing.entries.push(Entry { key, size: about.len(), time: mtime(&about) });
            }
        }
        Ok(listing)
    }

    async fn remove(&self, key: &str) -> Result<()> {
        self.at("delete", key, |sftp, path| async move { sftp.remove(&path).await }).await
    }
}

#[async_trait]
impl Store for Files {
    fn backend(&self) -> Backend {
        Backend::Sftp
    }

    async fn create_only(&self) -> Result<Option<Arc<CreateOnly>>> {
        Ok(Some(self.create_only.clone()))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        tree::list(self, prefix).await
    }

    async fn children(&self, prefix: &str) -> Result<Vec<String>> {
        tree::children(self, prefix).await
    }

    async fn get(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        self.at("read", key, |sftp, path| async move { sftp.read(&path, range).await }).await
    }

    async fn stamp(&self, key: &str) -> Result<Option<Timestamp>> {
        let about = self.at("read", key, |sftp, path| async move { sftp.stat(&path).await });
        Ok(about.await?.filter(session::is_file).as_ref().map(mtime))
    }

    async fn put(&self, key: &str, content: Bytes, how: Put) -> Result<Written> {
        let write = |sftp, path| async move {
            let mut upload = Upload::begin(sftp, path, self.mode()).await?;
            upload.append(content).await?;
            upload.publish(how, &self.create_only).await
        };
        self.at("write", key, write).await
    }

    /// It fails with its connection: a server that restarted may have lost what it had been sent.
    async fn put_chunks(&self, key: &str, content: Chunks, how: Put) -> Result<Written> {
        let mut pieces = objects::parts(content, PIECE_BYTES);
        let mut next = pieces.try_next().await?;
        if let Some(whole) = next.as_ref().filter(|first| first.len() < PIECE_BYTES) {
            return self.retry.run(|| self.put(key, whole.clone(), how)).await;
        }
        let begin = || async {
            let connection = self.link.connection().await?;
            let upload = Upload::begin(connection.session.clone(), self.path(key)?, self.mode());
            Ok((connection.watch(upload).await?, connection))
        };
        let (mut upload, connection) = self.retry.run(begin).await?;
        while let Some(piece) = next {
            let write = self.retry.once(connection.watch(upload.append(piece)));
            ((), next) = futures::try_join!(write, pieces.try_next())?;
        }
        self.retry.once(connection.watch(upload.publish(how, &self.create_only))).await
    }

    async fn copy(&self, from: &Entry, to: &str) -> Result<()> {
        let source = self.path(&from.key)?;
        let link = |sftp, path| upload::link(sftp, source, path);
        match self.at("write", to, link).await? {
            true => Ok(()),
            false => copy::through_us(self.clone(), &self.retry, from, to).await,
        }
    }

    async fn delete(&self, keys: &[String]) -> Result<()> {
        let emptied = tree::delete(self, keys).await?;
        let prune = |sftp: Arc<Sftp>| async move {
            join_all(emptied.iter().map(|folder| self.prune(&sftp, folder))).await;
            Ok(())
        };
        self.link.run(prune).await
    }
}
